"""`zyxc tune`, and how its records reach later processes."""

import contextlib
import dataclasses
import functools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

import zyxc
from tests.cli.running import outcome_of, strict_outcome_of
from zyxc import Tape, Tensor, ZyxcWarning, settings
from zyxc.autotune_db import Search, Store, Trial, Verdict
from zyxc.backends import cache
from zyxc.cli.targets import freezes_of
from zyxc.cli.tune import _share_of_first

PRODUCT = """
import sys
from zyxc import Tape, Tensor

x, weight = Tensor.ones(int(sys.argv[1]), 70), Tensor.ones(70, 45).realize()
with Tape(x) as tape:
    step = tape.freeze([(x @ weight).relu().sum(1)])
assert set(step.replay([x])[0].tolist()) == {70 * 45}
print(step.plan.trials, sorted({"_egglog", "optuna"} & sys.modules.keys()))
print([(kernel.source, kernel.seconds) for kernel in step.plan.kernels], step.plan.seconds)
"""
# It has so few schedules that its search ends long before any budget does.
SMALL = """
import sys, zyxc
zyxc.jit(lambda x: x * 2)(zyxc.Tensor.ones(int(sys.argv[1])))
"""
TUNE = [sys.executable, "-m", "zyxc", "tune"]


@pytest.fixture
def run(capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    return functools.partial(strict_outcome_of, capfd)


@pytest.fixture
def script(tmp_path):
    def script(text):
        (tmp_path / "script.py").write_text(text)
        return tmp_path / "script.py"

    return script


def records(kind=Trial):
    with contextlib.closing(Store(settings.current().cache)) as store:
        return [record for record in store.everything() if isinstance(record, kind)]


def doubling(size, **options):
    x = Tensor.ones(size)
    with Tape(x) as tape:
        return tape.freeze([x * 2], **options)


def test_shipped_records_give_the_tuned_plan_with_no_trials(
    run, script, empty_cache, tmp_path, monkeypatch, capfd
):
    def new_process():
        return subprocess.check_output([sys.executable, target, "37"], text=True).splitlines()

    target = script(PRODUCT)
    monkeypatch.delenv("ZYXC_TUNE")
    status, output, errors = outcome_of(capfd, "tune", target, "37", "--budget", 3)
    assert len(errors.splitlines()) == 2  # what the script prints
    assert status == 0 and "script.py:7: tuning" in output and "gain in all" in output
    summary, plan = new_process()
    assert summary == "0 []"
    assert run("db", "export", tmp_path / "records.jsonl")[0] == 0
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "empty"))
    assert run("db", "merge", tmp_path / "records.jsonl")[0] == 0
    assert new_process() == ["0 ['_egglog']", plan]
    assert new_process() == ["0 []", plan]


def test_a_saved_tape_is_tuned_and_a_second_run_resumes(run, empty_cache, tmp_path):
    doubling(300).save(path := tmp_path / "step.zyxc")
    (untuned,) = zyxc.load(path).plan.kernels
    assert not untuned.measured
    first, second = (run("tune", path, "--budget", 600)[1] for _ in range(2))
    count = int(re.search(r"After (\d+) trials", first)[1])
    assert count > 1 and "After 0 trials" in second and f" {count}+0 " in second
    plan = zyxc.load(path).plan
    fastest = min(records(), key=lambda each: each.seconds)
    # The untuned schedule stays unless the race of whole plans shows a gain.
    assert plan.measured and plan.kernels[0].schedule in (fastest.schedule, untuned.schedule)
    assert plan.kernels[0].seconds in [each.seconds for each in records()]
    assert [round(search.effort, -1) for search in records(Search)] == [0, 600, 1200]


def test_a_stored_plan_gives_way_to_better_records_only(empty_cache, monkeypatch):
    def add(trial, **changes):
        with contextlib.closing(Store(empty_cache)) as store:
            store.add([dataclasses.replace(trial, identity=str(len(records())), **changes)])

    def is_stored():
        with monkeypatch.context() as patch, contextlib.suppress(InterruptedError):
            patch.setattr("zyxc.plan.planner.search", mock.Mock(side_effect=InterruptedError))
            return bool(doubling(301))

    tuned = doubling(301, tune=600).plan.kernels[0]
    other = next(trial for trial in records() if trial.schedule != tuned.schedule)
    fastest = min(trial.seconds for trial in records())
    add(other, seconds=2 * tuned.seconds)
    add(other, seconds=1e-12, device=dataclasses.replace(other.device, fingerprint="another chip"))
    assert is_stored()
    add(other, seconds=fastest / 2)
    assert not is_stored()
    plan = doubling(301).plan
    assert (plan.trials, plan.kernels[0].schedule) == (0, other.schedule) and is_stored()
    add(other, seconds=None, verdict=Verdict.WRONG)
    assert doubling(301).plan.kernels[0].schedule == tuned.schedule and is_stored()
    add(other, seconds=1e-12, schedule=dict.fromkeys(other.schedule, -7))
    assert doubling(301).plan.kernels[0].schedule == tuned.schedule and is_stored()


def test_a_read_only_cache_lends_its_binaries_to_the_worker(tmp_path, monkeypatch):
    def refuse(root):
        raise PermissionError(13, "Permission denied")

    def contents(root):
        return {entry.path.name for entry in cache.entries(root)}

    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "first"))
    doubling(302, tune=600)
    shipped = tmp_path / "shipped"
    shutil.copytree(tmp_path / "first" / "binaries", shipped / "binaries")
    before = contents(shipped)
    monkeypatch.setenv("ZYXC_CACHE", str(shipped))
    monkeypatch.setattr(cache, "_claim", refuse)  # Permissions do not bind the superuser.
    with pytest.warns(ZyxcWarning, match="last only for this process"):
        assert doubling(302, tune=600).plan.trials > 1
    assert contents(shipped) == before
    # This search may try schedules that the first did not, but it compiles none of those again.
    made = contents(cache.writable_root(shipped))
    assert before.isdisjoint(made) and any(name.endswith(".plan") for name in made)


@pytest.mark.parametrize("signals", [[signal.SIGKILL] * 3, [signal.SIGINT]], ids=["kill", "ctrl-c"])
def test_an_interruption_loses_no_finished_trial(signals, script, empty_cache, tmp_path):
    environment = os.environ | {"ZYXC_DEBUG": "2", "TMPDIR": str(tmp_path)}
    command, reported = [*TUNE, script(PRODUCT), "38", "--budget", "600"], 0
    for number in signals:
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=environment,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            first = next(line for line in process.stdout if "}: " in line)
            time.sleep(random.uniform(0, 0.5))
            os.killpg(process.pid, number)  # as a terminal does, compilers and all
            output = first + process.stdout.read()
        reported += output.count("}: ")
        assert len(records()) >= reported
    tried = [
        str(trial.schedule) + trial.kernel.key for trial in records() if trial.origin != "retiming"
    ]
    assert len(set(tried)) == len(tried) and not list(empty_cache.glob("*damaged*"))
    assert {trial.verdict for trial in records()} == {Verdict.OK}
    if signals == [signal.SIGINT]:
        assert process.returncode == 130 and "resumes" in output and "Traceback" not in output


def test_eight_processes_tune_into_one_new_cache(script, empty_cache):
    target = script(SMALL)
    processes = [
        subprocess.Popen(
            [*TUNE, target, str(9 + number % 2), "--budget", "600"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in range(8)
    ]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert set(errors) == {""} and {process.returncode for process in processes} == {0}
    made = sum(int(re.search(r"After (\d+) trials", output)[1]) for output in outputs)
    assert 0 < made == sum(trial.origin != "retiming" for trial in records())
    assert len(records(Search)) == 8


EVERY_KIND = """
import sys, zyxc
from zyxc import Tape, Tensor

assert __name__ == "__main__" and sys.argv[1:] == ["--size", "3"]
(Tensor.ones(2100, 2100) + 1).sum().item()
x = Tensor.ones(3)
for _ in range(2):
    with Tape(x) as tape:
        tape.freeze([x + 1])
zyxc.jit(lambda x: x + 2)(x)
with zyxc.register_rule("twice", lambda a: a + a, lambda a: a * 2, example=[x]), Tape(x) as tape:
    tape.realize([x + x.exp()])
raise ValueError("two\\nlines")
"""


def test_freezes_of_every_kind_are_collected_with_their_rules(run, script):
    target = script(EVERY_KIND)
    found = freezes_of(target, ["--size", "3"], limit=3)
    assert [freeze.place for freeze in found] == [f"script.py:{line}" for line in (10, 11, 13)]
    with found[2].rules.restored():
        doubling(3, disable=["twice"])
    with pytest.raises(zyxc.SettingError):
        doubling(3, disable=["twice"])
    status, _, errors = run("tune", target, "--budget", 1, "--", "--size", "3")
    assert status == 1 and "script.py:14 raised ValueError: two lines" in errors


@pytest.mark.parametrize(
    ("text", "budget", "complaint"),
    [
        ("", 1, "froze nothing"),
        ("raise SystemExit(3)", 1, "exited with 3"),
        ("def (", 1, "SyntaxError"),
        (SMALL.replace("x * 2", "x, device='reference'"), 1, "no kernels to tune"),
        (SMALL, "nan", "not a positive number"),
    ],
    ids=["empty", "exit", "syntax", "reference", "budget"],
)
def test_a_bad_target_is_one_clear_line(run, script, text, budget, complaint):
    status, _, errors = run("tune", script(text), "3", "--budget", budget)
    assert status and complaint in errors and errors.count("\n") == 1


def test_time_goes_where_the_plans_spend_it():
    assert _share_of_first([1e-6, 1.0]) == pytest.approx(0.1, abs=1e-3)
    assert _share_of_first([0.0, 0.0]) == 0.5 and _share_of_first([3.0]) == 1
