"""Loops and branches on every backend, in saved tapes, in exported C and in mixed precision."""

import functools
import signal

import numpy as np
import pytest

import zyxc
from tests.export.programs import STRICT, assert_same_bits, build, exported, run_on
from tests.transforms import programs
from tests.transforms.programs import XS, ZYXC, W, applied, arrays_in, assert_close
from zyxc import Tape, TapeError, Tensor

MIXED = applied(ZYXC, programs.gradient, programs.branches_in_a_scan)
CASES = [
    *(pytest.param(x, programs.gradient, marks=pytest.mark.slow) for x in programs.REVERSIBLE),
    pytest.param(programs.scan_in_a_branch, programs.vmap_of_grad, marks=pytest.mark.slow),
    pytest.param(programs.halving, programs.jvp_of_vmap, marks=pytest.mark.slow),
    (programs.rnn, programs.over_batch),
    (programs.while_in_a_branch, programs.over_batch),
]


def frozen(function, *arrays, **options):
    inputs = list(map(Tensor, arrays))
    with Tape(*inputs) as tape:
        return tape.freeze(arrays_in(function(*inputs)), inputs=inputs, **options)


def assert_replays(step, function, tolerance=2e-4):
    """Eager work this small runs on NumPy."""
    for inputs in ([Tensor(W), Tensor(XS)], [Tensor(W.T), Tensor(-XS)]):
        assert_close(step.replay(inputs), function(*inputs), tolerance)


def every_kind(w, xs):
    return MIXED(w, xs), programs.halving(ZYXC, w, xs)


@pytest.mark.parametrize(("program", "transform"), CASES)
def test_kernels_match_the_interpreter(program, transform, compiled):
    function = applied(ZYXC, transform, program)
    assert_replays(frozen(function, W, XS), function)


@pytest.mark.slow
@pytest.mark.unsampled
def test_stacked_residuals_outlive_the_temporaries_of_a_body(gpu):
    assert_replays(frozen(MIXED, W, XS), MIXED)


def test_auto_keeps_a_loop_on_one_device(monkeypatch):
    monkeypatch.setattr("zyxc.plan.devices.devices_for_auto", lambda: ["c", "opencl"])
    function = functools.partial(programs.while_in_a_branch, ZYXC)
    assert_replays(step := frozen(function, W, XS, device="auto"), function)
    assert "it has a loop or a branch" in step.explain()


@pytest.mark.slow
def test_a_search_ends_and_keeps_the_values():
    assert_replays(frozen(every_kind, W, XS, tune=1), every_kind)


def test_a_saved_tape(tmp_path):
    frozen(every_kind, W, XS, device="reference").save(tmp_path / "step.zyxc")
    step = zyxc.load(tmp_path / "step.zyxc", device="reference")
    assert_replays(step, every_kind)

    def total(replay):
        return zyxc.scan(lambda w, s: (w * s, replay(w, Tensor(XS))), Tensor(W), Tensor([0.5, 2.0]))

    assert_close(total(lambda *inputs: step.replay(inputs)), total(every_kind))
    with pytest.raises(TapeError, match="load"):
        zyxc.grad(lambda w: step.replay([w, XS])[0])(Tensor(W))
    with pytest.raises(TapeError, match="load"):
        zyxc.jvp(lambda w: step.replay([w, XS])[0], (W,), (W,))


def test_a_frozen_tape_under_transforms():
    step = frozen(lambda w, xs: programs.rnn(ZYXC, w, xs), W, XS, device="reference")
    found = programs.vmap_of_grad(ZYXC, lambda *x: step.replay(x)[0], Tensor(W), Tensor(XS))
    assert_close(found, applied(ZYXC, programs.vmap_of_grad, programs.rnn)(Tensor(W), Tensor(XS)))


@pytest.mark.slow
def test_exported_c(tmp_path):
    def function(w, xs, at):
        return every_kind(w, xs), zyxc.scan(lambda c, i: (c + w[i], c), w[0], at)

    step = frozen(function, W, XS, [0, 2], device="c")
    build(folder := exported(step, tmp_path / "out"), *STRICT)
    for inputs in ([W, XS, np.array([0, 2])], [W, -XS, np.array([1, 1])]):
        assert_same_bits(folder, inputs, outputs := step.replay(inputs))
    result, _ = run_on(folder, [W, XS, np.array([1, 7])], len(outputs))
    assert "index 7 is out of range" in result.stderr


@pytest.mark.parametrize("precision", ["bf16", "f16"])
@pytest.mark.parametrize("device", ["reference", pytest.param("c", marks=pytest.mark.slow)])
def test_mixed_precision_rounds_products_in_bodies(precision, device):
    def function(w, xs):
        return MIXED(w, xs), applied(ZYXC, programs.gradient, programs.nested_scans)(w, xs)

    step = frozen(function, W, XS, precision=precision, device=device)
    assert_replays(step, function, tolerance=0.1)
    exact = MIXED(Tensor(W), Tensor(XS))[0].item()
    assert step.replay([W, XS])[0].item() != pytest.approx(exact, rel=1e-6)


def test_only_the_chosen_branch_assigns_and_checks(backend):
    table, hits, misses = Tensor([10.0, 20.0]), Tensor(0), Tensor(0)

    def hit(at):
        hits.assign(hits + 1)
        return table[at]

    def miss(at):
        misses.assign(misses + 1)
        return -1

    step = zyxc.jit(lambda at: zyxc.cond(at < 2, hit, miss, at))
    assert [step(Tensor(at)).item() for at in (1, 5, 0)] == [20, -1, 10]
    with pytest.raises(IndexError, match="index -9"):
        step(Tensor(-9))
    assert (hits.item(), misses.item()) == (2, 1)


def test_a_check_that_fails_in_a_late_iteration_changes_no_state(backend):
    table, total, calls = Tensor([10.0, 20.0]), Tensor(0.0), Tensor(0)

    def add(_, at):
        total.assign(total + table[at])
        return None, None

    @zyxc.jit
    def step(indices):
        calls.assign(calls + 1)
        zyxc.scan(add, None, indices)

    step(Tensor([0, 1, 1]))
    with pytest.raises(IndexError, match="index 4"):
        step(Tensor([0, 4, 9]))
    step(Tensor([0, 0, 0]))
    assert (total.item(), calls.item()) == (80, 2)


def test_weights_that_a_body_reads_may_be_assigned_between_replays(backend):
    w = Tensor(W)

    def function(h):
        return zyxc.scan(lambda h, _: ((h @ w.exp()).sin(), h), h, length=3)

    step = frozen(function, XS)
    for _ in range(2):
        assert_close(step.replay([XS]), function(Tensor(XS)))
        w.assign(w * 0.5)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 1)])
def test_empty_and_narrow_sequences(shape, backend):
    def function(xs):
        return zyxc.scan(lambda c, x: (c + x, (c, x > 0, x.sum())), xs.sum(0), xs, reverse=True)

    xs = np.ones(shape, np.float32)
    assert_close(frozen(function, xs).replay([xs]), function(Tensor(xs)))


def test_an_endless_loop_is_interrupted_with_state_unchanged(backend):
    calls, turns = Tensor(0), Tensor(0)

    def body(x):
        turns.assign(turns + 1)
        return x * 2

    @zyxc.jit
    def step(x):
        calls.assign(calls + 1)
        return zyxc.while_loop(lambda x: x < 8, body, x)

    assert step(Tensor(1.0)).item() == 8
    # Ctrl-C's handler, on a signal that a timer can send while native code runs.
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            step(Tensor(0.0)).item()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert step(Tensor(2.0)).item() == 8
    assert (calls.item(), turns.item()) == (2, 5)
