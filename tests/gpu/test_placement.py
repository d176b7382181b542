"""`device="auto"`: the costs decide where each kernel runs, and the values are right anywhere."""

import random
import threading

import numpy as np
import pytest

import zyxc
from tests.gpu import sizes
from tests.gpu.gate import frozen_gate, registered
from tests.gpu.training import training_step
from tests.patterns.harness import normal, patterns_in
from zyxc import Tape, Tensor
from zyxc.backends import multi_device
from zyxc.backends.c.runtime.runner import CRunner
from zyxc.cli import main
from zyxc.graph.ops import LEAVES, VIEWS, Op
from zyxc.plan.placement import copies
from zyxc.tune.tunable import Generated


@pytest.fixture(autouse=True)
def no_other_gpu(monkeypatch):
    """A machine's real GPUs would compete with the one under test."""
    monkeypatch.setattr("zyxc.backends.gpu.platforms.real_gpus", list)


@pytest.fixture
def costs(gpu, empty_cache, monkeypatch):
    """Sets the seconds of a kernel, from its device and its ops, and those of any copy."""

    def set_costs(of_kernel, of_copy=1e-6):
        def estimate(kernel, schedule):
            ops = {step.op for step in kernel.fused_op.program.instructions}
            return of_kernel(kernel._backend.device, ops, kernel.key)

        monkeypatch.setattr(Generated, "estimate", estimate)
        monkeypatch.setattr(copies, "copy_seconds", lambda a, b, _: of_copy * (a != b))

    return set_costs


def products_suit_the_gpu(device, ops, _):
    suits = {"c": Op.CONTRACT not in ops}.get(device, Op.TANH not in ops)
    return 1e-5 if suits else 1e-2


def layers(device="auto"):
    x, w = map(Tensor, normal((8, 16), (16, 16)))
    with Tape() as tape:
        frozen = tape.freeze([((x @ w.exp()).tanh() @ w).tanh()], inputs=[x], device=device)
    return frozen, x, w


def assert_right(frozen, x, w):
    expected = np.tanh(np.tanh(x.numpy() @ np.exp(w.numpy())) @ w.numpy())
    np.testing.assert_allclose(frozen.replay([x])[0], expected, atol=1e-4)


def test_a_plan_spans_two_devices_if_the_costs_favour_it(gpu, costs, tmp_path):
    costs(products_suit_the_gpu)
    frozen, x, w = layers()
    assert frozen.plan.device == f"c+{gpu}"
    placed = [(kernel.ops[-1], kernel.device) for kernel in frozen.plan.kernels]
    assert placed == [("copy", gpu), ("contract", gpu), ("copy", "c"), ("tanh", "c")] * 2
    assert f"Placement: c+{gpu}" in frozen.explain()
    assert_right(frozen, x, w)
    w.assign(w * 0.5)
    assert_right(frozen, x.to(gpu) + 1, w)
    frozen.save(tmp_path / "step.zyxc")
    loaded = zyxc.load(tmp_path / "step.zyxc")
    assert loaded.plan.device == frozen.plan.device
    assert_right(loaded, x, w)


@pytest.mark.parametrize("winner", ["c", "gpu"])
def test_dear_copies_keep_it_on_one(gpu, costs, winner):
    costs(lambda *facts: products_suit_the_gpu(*facts) * (1 if facts[0] != "c" else 1e3), 1.0)
    if winner == "c":
        costs(products_suit_the_gpu, 1.0)
    frozen, x, w = layers()
    assert frozen.plan.device == {"c": "c", "gpu": gpu}[winner]
    assert_right(frozen, x, w)


@pytest.mark.parametrize("seed", range(3))
def test_training_under_any_placement(gpu, costs, seed):
    def cheap_on_one(device, ops, _):
        """Each kind of op suits one of the two."""
        work = sorted(op.name for op in ops - VIEWS - LEAVES)
        return 1e-5 + 1e-3 * sum(
            random.Random(f"{seed}{x}").choice(["c", gpu]) != device for x in work
        )

    costs(cheap_on_one)
    step, model, (x, y) = training_step(None, device="auto")
    expected, twin, _ = training_step(None, device="reference")
    assert step.plan.device == f"c+{gpu}"
    for _ in range(3):
        assert step.replay([x, y])[0].item() == pytest.approx(expected.replay([x, y])[0].item())
        with pytest.raises(IndexError, match="9 is out of range"):
            step.replay([x, np.full(16, 9)])
    for own, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        np.testing.assert_allclose(own.numpy(), theirs.numpy(), atol=1e-5)


def test_outputs_that_are_inputs_state_or_empty(gpu, costs):
    costs(products_suit_the_gpu)
    data, start = normal((4, 4), (4, 4))
    x, state, held = Tensor(data), Tensor(start), Tensor(start)
    with Tape() as tape:
        outputs = [x, state.clone(), held, held.exp(), x[:0], (x @ state).tanh().reshape(-1)]
        state.assign(state @ state)
        frozen = tape.freeze(outputs, inputs=[x], device="auto")
    assert frozen.plan.device == f"c+{gpu}"
    found = frozen.replay([given := data.copy()])
    given[:] = 0
    expected = data, start, start, np.exp(start), data[:0], np.tanh(data @ start).ravel()
    for own, wanted in zip((*found, state), (*expected, start @ start), strict=True):
        np.testing.assert_allclose(own.numpy(), wanted, atol=1e-5)


def test_an_independent_copy_overlaps_with_kernels(gpu, costs, monkeypatch):
    """The upload ends only once the host's kernel has begun, and that waits for it to begin."""
    costs(products_suit_the_gpu)
    a, b = map(Tensor, normal((4, 4), (4, 4)))
    with Tape(a, b) as tape:
        frozen = tape.freeze([a.tanh() @ b], device="auto")
    meeting, move, run, met = (
        threading.Barrier(2, timeout=60),
        multi_device.copy_to_gpu,
        CRunner.run,
        [],
    )

    def slow_move(contents, device):
        if np.array_equal(contents, b.numpy()):
            met.append(meeting.wait())
        return move(contents, device)

    monkeypatch.setattr(multi_device, "copy_to_gpu", slow_move)
    monkeypatch.setattr(CRunner, "run", lambda self: (met.append(meeting.wait()), run(self))[1])
    np.testing.assert_allclose(frozen.replay([a, b])[0], np.tanh(a.numpy()) @ b.numpy(), atol=1e-5)
    assert sorted(met) == [0, 1]


def test_a_forced_pattern_is_used_although_other_plans_are_cheaper(gpu, costs):
    costs(lambda device, *_: 1e-6 if device == "c" else 1.0)
    with registered(gpu):
        frozen = frozen_gate(device="auto")
    assert (frozen.plan.device, patterns_in(frozen)) == (gpu, ["gated"])
    assert "a pattern is forced" in frozen.explain()


def test_with_measured_costs(gpu):
    x = Tensor(*normal((8, 16)))
    with Tape(x) as tape:
        frozen = tape.freeze([x.sum(0)], device="auto", tune=1)
    assert f", {gpu} " in frozen.plan.notes[0]
    assert copies.copy_seconds("c", gpu, 1 << 20) > 0
    np.testing.assert_allclose(frozen.replay([x])[0], x.numpy().sum(0), atol=1e-5)


def test_without_a_real_gpu_it_says_so():
    frozen, x, w = layers()
    assert frozen.plan.notes[0] == "Placement: all on c, since there is no real GPU."
    assert_right(frozen, x, w)


def test_without_a_c_compiler_it_takes_the_gpu(gpu, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    frozen, x, w = layers()
    assert frozen.plan.notes[0] == f"Placement: all on {gpu}, since there is no C compiler."
    assert_right(frozen, x, w)


def test_a_saved_tape_brings_its_records(empty_cache, monkeypatch, tmp_path):
    x = Tensor.ones(8)
    with Tape(x) as tape:
        tape.freeze([x * 2], device="auto", tune=30).save(tmp_path / "step.zyxc")
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "another"))
    plan = zyxc.load(tmp_path / "step.zyxc", tune=30).plan
    assert (plan.trials, plan.measured) == (0, True)


def test_zyxc_tune_takes_a_plan_that_spans_devices(gpu, costs, tmp_path, capsys):
    costs(products_suit_the_gpu)
    layers()[0].save(tmp_path / "step.zyxc")
    with pytest.raises(SystemExit) as stop:
        main(["tune", str(tmp_path / "step.zyxc"), "--budget", "0.001"])
    assert stop.value.code == 0 and "step.zyxc: tuning" in capsys.readouterr().out


def test_a_plan_whose_sizes_vary_spans_two_devices(gpu, costs):
    def function(x, w):
        return [((x @ w).tanh().mT @ x).tanh().mean(0)]

    costs(products_suit_the_gpu)
    step = sizes.frozen(function, shapes := [("B", "T", 16), (16, 16)], device="auto")
    assert step.plan.device == f"c+{gpu}"
    sizes.assert_like_eager(step, function, shapes)
