import numpy as np
import pytest
import torch

from bench import __main__ as command
from bench import report
from bench.contenders import RELEASE, Entry, framework_of
from bench.race import Outcome, Timing, Worker, disagreements, race
from bench.workloads import WORKLOADS, Problem
from zyxc.plan.tiering import Tiers


def first_results(contender, problem):
    """In this process, which spares importing PyTorch and filling an empty cache each time."""
    entry = Entry(contender, problem.name, problem.scale, torch.get_num_threads(), tune=0)
    prepare = framework_of(contender).prepare
    with torch.enable_grad():  # On leaving, it undoes what `prepare` sets.
        step, batches = prepare(entry, problem, problem.sketch()[0], problem.batches())
        return np.array([np.array(step(batches[at])) for at in (0, 0, 1)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "name"),
    [
        *(("zyxc", name) for name in ("cnn", "gpt", "resnet50")),
        *((f"zyxc:{name}", "mlp") for name in ("torch.compile", "fast", "flat", "no-rules")),
    ],
)
def test_zyxc_and_pytorch_run_the_same_model(ours, name):
    results = {each: first_results(each, Problem(name, "tiny")) for each in (ours, "torch")}
    assert disagreements(results) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "name"),
    [
        *(("zyxc", name) for name in ("lstm", "lm", "ode", "mobilenet", "mobilenet-training")),
        ("zyxc:unrolled", "lstm"),
    ],
)
def test_the_same_without_compiling(ours, name, monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "reference")
    test_zyxc_and_pytorch_run_the_same_model(ours, name)


@pytest.mark.slow
def test_tracing_every_step_leaves_numpy_before_the_timing_starts(monkeypatch):
    problem = Problem("mlp", "tiny")
    first_results("zyxc:realize", problem)
    monkeypatch.setattr(Tiers, "should_compile", lambda *_: pytest.fail("it has no plan yet"))
    first_results("zyxc:realize", problem)


def test_a_long_loop_is_not_unrolled(monkeypatch):
    started = []
    monkeypatch.setattr("bench.race.compete", lambda _, __, names, *___: started.extend(names))
    outcome = race(Entry("zyxc", "ode", "standard", 1), ["torch", "torch.compile", "jax"], 1, 0)
    assert started == ["zyxc", "torch", "jax"]
    assert "skipped ode, torch.compile: it would unroll" in report.table([outcome], peak_flops=1)


def test_the_release_is_imported_from_its_own_folder(tmp_path):
    (tmp_path / "zyxc").mkdir()
    (tmp_path / "zyxc/__init__.py").write_text("raise SystemExit('the other checkout')")
    outcome = race(Entry(RELEASE, "mlp", "tiny", 1, release=str(tmp_path)), [], 1, 0)
    assert outcome.failures == {RELEASE: "the other checkout"}


def test_a_release_needs_a_package(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["bench", "--release", str(tmp_path)])
    with pytest.raises(SystemExit):
        command._parse()
    assert "no zyxc package" in capsys.readouterr().err


@pytest.mark.slow
def test_contenders_agree_and_take_turns_in_one_order(monkeypatch):
    turns, time = [], Worker.time
    monkeypatch.setattr(Worker, "time", lambda *given: turns.append(given[0]) or time(*given))
    outcome = race(Entry("zyxc", "mlp", "tiny", threads=1, tune=0), ["torch"], 2, 0)
    assert outcome.failures == {}
    rounds = {name: len(timing.rounds) for name, timing in outcome.timings.items()}
    assert rounds == {"zyxc": 2, "torch": 2}
    assert turns[:2] == turns[2:]


def test_a_contender_that_fails_is_reported():
    outcome = race(Entry("zyxc", "matmul", "tiny", threads=1, tune=-1), [], 1, 0)
    assert outcome.timings == {}
    assert "tune" in outcome.failures["zyxc"]
    assert "FAILED matmul, zyxc" in report.table([outcome], peak_flops=1)


@pytest.mark.parametrize("wrong", [[1, 2, 3.01], [1, 2, np.nan], [1, 2]])
def test_wrong_results_are_noticed(wrong):
    right = np.array([1.0, 2, 3])
    results = {"zyxc": np.array(wrong), "torch": right, "jax": right + 1e-6}
    assert list(disagreements(results)) == ["zyxc"]


@pytest.mark.slow
def test_low_precision_is_checked_against_full_and_timed():
    variants = ["zyxc:bf16", "zyxc:int8"]
    outcome = race(Entry("zyxc", "bert", "tiny", threads=1, tune=0), variants, 1, 0)
    assert outcome.failures == {}
    assert [line.split()[1] for line in report.low_precision([outcome])] == variants


def test_each_precision_has_its_own_tolerance():
    right = np.array([1.0, 2, 3])
    results = {"zyxc": right} | dict.fromkeys(["zyxc:bf16", "zyxc:int8"], right * 1.05)
    assert list(disagreements(results)) == ["zyxc:bf16"]


def test_a_workload_after_the_gpu_option_is_no_device(monkeypatch):
    monkeypatch.setattr("sys.argv", ["bench", "--gpu", "mlp", "gpt"])
    monkeypatch.setattr(command, "real_gpus", lambda: ["cuda"])
    monkeypatch.setattr(command, "canonical_device", str)
    options = command._parse()
    assert (options.device, options.workloads) == ("cuda", ["mlp", "gpt"])


@pytest.mark.parametrize("variants", [["zyxc:warm"], ["zyxc:warm", "zyxc:default"]])
def test_a_cold_start_cannot_pass_for_a_warm_one(variants, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["bench", "--variants", *variants])
    with pytest.raises(SystemExit):
        command._parse()
    assert "name that before it" in capsys.readouterr().err


def test_speed_is_against_the_fastest_peer():
    timings = {"zyxc": Timing(1, 0.002), "torch": Timing(1, 0.008), "jax": Timing(1, 0.004)}
    outcome = Outcome("mlp", "standard", 1_000_000, timings)
    row = report.table([outcome], peak_flops=1e9).splitlines()[2]
    assert row.replace("|", "").split()[:5] == ["mlp", "zyxc", "2", "2.00x", "50%"]
    assert "geometric mean 2.00x" in report.summary([outcome])


@pytest.mark.parametrize(
    ("name", "gigaflops"),
    [
        ("mlp", 0.0262),
        ("cnn", 1.46),
        ("lstm", 0.537),
        ("gpt", 5.84),
        ("resnet50", 8.18),
        ("mobilenet", 0.602),
    ],
)
def test_work_is_counted(name, gigaflops):
    assert Problem(name, "standard").sketch()[1] == pytest.approx(gigaflops * 1e9, rel=0.005)


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "dispatch"])
def test_odd_sizes_are_odd(name):
    sizes = vars(Problem(name, "odd").size)
    assert all(np.all(np.mod(size, 2)) for key, size in sizes.items() if "depth" not in key)
