"""`zyxc tune --storage`. The kernels have so few schedules that no search meets its budget."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

import zyxc
from tests.farm.server import eventually
from zyxc import Tape, Tensor
from zyxc.autotune_db import Store, Trial
from zyxc.tune.farm.member import Member
from zyxc.tune.measure.trials import TrialRunner

pytestmark = pytest.mark.xdist_group("farm")

# The victim stalls with a trial claimed, and the others begin once it has.
WORKER = """
import json, os, sys, time, zyxc
from pathlib import Path
from zyxc.tune.farm import coordinator
from zyxc.tune.measure import trials

stalled, attempt = Path(__file__).with_name("stalled"), trials.TrialRunner.record

def stall(self, proposal, *results):
    if self.count < 2:
        return attempt(self, proposal, *results)
    note = [coordinator.current().name, proposal.kernel.key, proposal.schedule]
    stalled.with_suffix(".new").write_text(json.dumps(note))
    os.rename(stalled.with_suffix(".new"), stalled)
    time.sleep(3600)

zyxc.load(Path(__file__).with_name("step.zyxc"))
if sys.argv[1] == "victim":
    trials.TrialRunner.record = stall
else:
    while not stalled.exists():
        time.sleep(0.05)
"""


def save_tape(path, *sizes):
    inputs = [Tensor.ones(size) for size in sizes]
    with Tape(inputs) as tape:
        tape.freeze([x * 2 for x in inputs]).save(path)
    return path


def records_in(cache):
    with contextlib.closing(Store(cache)) as store:
        return store.everything()


def trials_in(cache):
    trials = (each for each in records_in(cache) if isinstance(each, Trial))
    return [(t.kernel.key, sorted(t.schedule.items())) for t in trials if t.origin != "retiming"]


def test_three_workers_tune_one_tape_and_one_is_killed(server, database, tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_THREADS", "2")  # The number of schedules depends on it.
    tape = save_tape(tmp_path / "step.zyxc", 300, 500, 700, 900)
    (tmp_path / "worker.py").write_text(WORKER)
    options = ["--storage", server.url(database), "--study", "nightly", "--timeout", "600"]
    with contextlib.ExitStack() as stack:

        def start(name):
            command = [sys.executable, "-m", "zyxc", "tune", tmp_path / "worker.py", name]
            process = subprocess.Popen(
                [*command, "--budget", "3600", *options],
                env=os.environ | {"ZYXC_CACHE": str(tmp_path / name)},
                stdout=stack.enter_context((tmp_path / f"{name}.txt").open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def output(name):
            return (tmp_path / f"{name}.txt").read_text()

        victim, *survivors = map(start, ["victim", "first", "second"])
        eventually(lambda: all("Before." in output(name) for name in ("first", "second")))
        worker, key, schedule = json.loads((tmp_path / "stalled").read_text())
        victim.kill()
        victim.wait()
        server.backdate_heartbeat(database, worker)
        assert [each.wait(600) for each in survivors] == [0, 0], output("first") + output("second")

    assert records_in(tmp_path / "first") == records_in(tmp_path / "second")
    on_record, victims = trials_in(tmp_path / "first"), trials_in(tmp_path / "victim")
    assert len(victims) == 2 and all(trial in on_record for trial in victims)
    assert (key, sorted(schedule.items())) in on_record
    made = [int(re.search(r"After (\d+) trials", output(name))[1]) for name in ("first", "second")]
    repeated = 1 + len(on_record) - len(set(map(repr, on_record)))  # with the one that was cut off
    assert sum(made) + len(victims) <= len(on_record) and repeated < 0.1 * len(on_record)
    assert "[I " not in output("first") + output("second")  # Optuna's own log

    monkeypatch.delenv("ZYXC_TUNE")
    plans = []
    for name in ("first", "second"):
        monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / name))
        plans.append(zyxc.load(tape).plan)
        assert plans[-1].trials == 0 and all(kernel.measured for kernel in plans[-1].kernels)
    assert plans[0].kernels == plans[1].kernels


def test_a_finished_study_gives_a_new_machine_its_plan(
    server, database, tune, tmp_path, monkeypatch
):
    tape = save_tape(tmp_path / "step.zyxc", 310)
    command = tape, "--storage", server.url(database), "--study", "a'; DROP TABLE trials; --"
    outputs = []
    for name in ("first", "second", "second"):
        monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / name))
        status, output = tune(*command, "--budget", 3600, "--timeout", 600)
        assert status == 0, output
        outputs.append(output)
    assert ["After 0 trials" in output for output in outputs] == [False, True, True]
    assert trials_in(tmp_path / "first") == trials_in(tmp_path / "second")


def test_finished_trials_outlast_the_server(server, database, tune, tmp_path, monkeypatch):
    def attempt_and_crash(self, *arguments, attempt=TrialRunner.record):
        attempt(self, *arguments)
        server.stop()

    def hurried(self, outage, give_up=Member._give_up_if_due):
        give_up(self, outage._replace(since=outage.since - 600))

    tape = save_tape(tmp_path / "step.zyxc", 320)
    options = "--study", "nightly", "--budget", 3600, "--timeout", 600
    command = tape, "--storage", server.url(database), *options
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "first"))
    with monkeypatch.context() as patch:
        patch.setattr(TrialRunner, "record", attempt_and_crash)
        patch.setattr(Member, "_give_up_if_due", hurried)
        status, output = tune(*command)
    assert status == 1 and "warning: lost the storage server" in output
    assert "error: the storage server went away" in output and "local database" in output
    kept = records_in(tmp_path / "first")
    assert len(trials_in(tmp_path / "first")) == int(re.search(r"After (\d+)", output)[1]) > 1

    status, output = tune(*command)
    assert status == 1 and output.startswith("zyxc: error: cannot join") and output.count("\n") == 1

    server.start()
    server.backdate_heartbeat(database)
    assert tune(*command)[0] == 0
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "second"))
    assert "After 0 trials" in tune(*command)[1]
    assert all(record in records_in(tmp_path / "second") for record in kept)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--study", "nightly"], "go together"),
        (["--storage", "farm.db"], "go together"),
        (["--storage", "farm.db", "--study", ""], "printable characters"),
        (["--storage", "farm.db", "--study", "a\x1b[2J"], "printable characters"),
        (["--storage", "sqlite:///farm.db", "--study", "nightly"], "postgresql://USER@HOST"),
    ],
)
def test_bad_options_are_one_clear_line(tune, options, complaint):
    status, output = tune("step.zyxc", *options)
    assert status and complaint in output and output.count("\n") == 1


def test_a_missing_driver_names_the_extra(tune, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    for name in ("member", "address"):
        monkeypatch.delitem(sys.modules, f"zyxc.tune.farm.{name}")
    status, output = tune("step.zyxc", "--storage", "farm.db", "--study", "nightly")
    assert status == 1 and '".[farm]"' in output
