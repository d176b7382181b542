"""Kinds of fault that tensor compilers are known for, each with its right value."""

import math
import platform
import shutil

import numpy as np
import pytest

from tests import devices, processes
from zyxc import Tape, Tensor, optim
from zyxc.plan.tiering import Tiers
from zyxc.tensor import eager

NAN, INF = math.nan, math.inf


class Mode:
    """`compile(function, *examples)` gives a function of tensors that returns a list of them."""

    def __init__(self, is_frozen):
        self._is_frozen = is_frozen

    def compile(self, function, *examples):
        def listed(*inputs):
            result = function(*inputs)
            return [result] if isinstance(result, Tensor) else list(result or ())

        if not self._is_frozen:
            return listed
        with Tape() as tape:
            frozen = tape.freeze(listed(*examples), inputs=examples)
        return lambda *inputs: frozen.replay(inputs)

    def __call__(self, function, *data):
        inputs = [each if isinstance(each, Tensor) else Tensor(each) for each in data]
        outputs = self.compile(function, *map(Tensor.ones_like, inputs))(*inputs)
        return outputs[0] if len(outputs) == 1 else outputs


_SIMULATED = (devices.ONEAPI, "emulated-hip", "tenstorrent")


@pytest.fixture(
    params=[
        *("reference", "c", *devices.GPUS),
        *(pytest.param(name, marks=pytest.mark.slow) for name in _SIMULATED),
    ]
)
def backend(request, monkeypatch):
    if request.param == "emulated-hip":
        request.getfixturevalue("emulated_hip")
        return "hip"
    return devices.use(request.param, monkeypatch)


@pytest.fixture(params=["eager", "compiled eager", "frozen"])
def mode(request, backend, monkeypatch):
    if request.param == "compiled eager":  # Small graphs otherwise run on NumPy.
        monkeypatch.setattr(eager, "_MIN_OPS_TO_COMPILE", 0)
        monkeypatch.setattr(Tiers, "should_compile", lambda *_: True)
    return Mode(request.param == "frozen")


def assert_exactly(tensor, expected):
    found, expected = tensor.numpy(), np.array(expected, tensor.dtype.numpy)
    np.testing.assert_array_equal(found, expected, strict=True)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def descent(mode, optimizer, w):
    def step():
        with Tape() as tape:
            optimizer.update([w], tape.gradient(w.sum(), [w]))

    return mode.compile(step)


def test_output_overwritten(mode):
    double = mode.compile(lambda x: 2 * x, Tensor(0.0))
    outputs = [double(Tensor(x))[0] for x in (1.0, 5.0, 9.0)]
    assert [each.item() for each in outputs] == [2, 10, 18]


def test_setting_baked_in(mode):
    w, optimizer = Tensor([1.0]), optim.SGD(learning_rate=1)
    step = descent(mode, optimizer, w)
    for rate in (0.5, 0.25, 0.125):
        optimizer.learning_rate = rate
        step()
        assert w.item() == rate


def test_step_count_frozen(mode):
    w = Tensor([1.0])
    step = descent(mode, optim.Adam(learning_rate=0.1), w)
    for expected in (0.9, 0.8, 0.7):
        step()
        assert w.item() == pytest.approx(expected, abs=1e-6)


def test_random_draw_frozen(mode):
    def dropped(x):
        with Tape() as tape:
            y = x.dropout(0.5)
            return [y, *tape.gradient(y, [x])]

    step = mode.compile(dropped, Tensor.ones(100))
    results = [step(Tensor.ones(100)) for _ in range(4)]
    assert len({tuple(y.tolist()) for y, _ in results}) == 4
    for y, slope in results:
        assert y.tolist() == slope.tolist()
        assert set(y.tolist()) == {0, 2}


def test_stale_weights(mode):
    w = Tensor(2.0)
    scale = mode.compile(lambda x: w * x, Tensor(0.0))
    assert scale(Tensor(3.0))[0].item() == 6
    w.assign(7)
    assert scale(Tensor(3.0))[0].item() == 21


def test_update_reads_its_own_output(mode):
    w = Tensor([[1.0, 2.0], [3.0, 4.0]])
    mode.compile(lambda: w.assign(w + w.T))()
    assert w.tolist() == [[2, 5], [5, 8]]


def test_host_array_shared(mode):
    array = np.ones(3, np.float32)
    y = mode(lambda x: x + 1, array)
    array[:] = 9
    assert y.tolist() == [2, 2, 2]


def test_nan_rewritten_away(mode):
    assert_exactly(mode(lambda x: x * 0, [2, NAN, -INF, -3]), [0, NAN, NAN, -0.0])


def test_cancellation(mode):
    found = mode(lambda x: x.layer_norm((3,)), [30000.0, 30002.0, 30004.0])
    assert found.tolist() == pytest.approx([-1.224743, 0, 1.224743], abs=1e-6)


def test_recomputed_with_other_rounding(mode):
    assert_exactly(mode(lambda s: (Tensor([7.0, 1.0]) * s).softmax(0), 1.1e10), [1, 0])


@pytest.mark.parametrize("repeats", [1, 64])
def test_masked_block(mode, repeats):
    masked, low = (
        np.repeat(np.float32([-INF, -INF, 0, 0]), repeats),
        np.full(2 * repeats, -7e4, "f4"),
    )
    found = mode(lambda a, b: [a.softmax(0) * repeats, b.softmax(0) * repeats], masked, low)
    assert_exactly(found[0], np.repeat([0, 0, 0.5, 0.5], repeats))
    assert_exactly(found[1], np.repeat([0.5, 0.5], repeats))


def test_long_sum_stalls(mode):
    assert mode(Tensor.sum, np.ones(2**24 + 8, np.float32)).item() == 16777224


def test_padding_moved(mode):
    assert_exactly(mode(lambda x: (1 / x).pad((1, 1)), [2.0, 4.0]), [0, 0.5, 0.25, 0])


def test_division_rounding(mode):
    quotient, remainder = mode(lambda x: [x // 4, x % 4], [-9, 9])
    assert (quotient.tolist(), remainder.tolist()) == ([-3, 2], [3, 1])


def test_empty(mode):
    product, total, mean = mode(
        lambda a, b: [a @ b, a.sum(), a.mean()], Tensor.ones(2, 0), Tensor.ones(0, 3)
    )
    assert_exactly(product, np.zeros((2, 3)))
    assert_exactly(total, 0)
    assert_exactly(mean, NAN)


@pytest.mark.parametrize(("axis", "scale"), [(-1, 0.25), (-2, 0.25), (-1, 0.9)])
def test_pattern_ignores_an_attribute(mode, axis, scale):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 16, 16), np.float32)
    powers = np.exp(q @ k.mT * scale)
    found = mode(lambda q, k, v: (q @ k.transpose(-1, -2) * scale).softmax(axis) @ v, q, k, v)
    np.testing.assert_allclose(found, powers / powers.sum(axis, keepdims=True) @ v, atol=1e-5)


def test_fused_away_output(mode):
    def both(x, b):
        return [(y := x + b).relu(), y]

    assert [each.tolist() for each in mode(both, [1.0, -5.0], 2.0)] == [[3, 0], [3, -3]]


def test_tuning_touches_live_data(backend, empty_cache):
    w = Tensor.full((1000,), 100.0)
    with Tape() as tape:
        w.assign(w - 1)
        step = tape.freeze([], tune=1)
    step.replay([])
    assert set(w.tolist()) == {99}


def test_egraph_blow_up(mode):
    def doubled(y):
        for _ in range(70):
            y = y + y
        return y

    assert mode(lambda *terms: sum(terms), *map(float, range(1, 41))).item() == 820
    assert mode(doubled, 1.0).item() == 2**70


def test_deep_graph(mode):
    def deep(x):
        with Tape() as tape:
            y = x
            for _ in range(5000):
                y = y + 1
            return [y, *tape.gradient(y, [x])]

    assert [each.item() for each in mode(deep, 0.0)] == [5000, 1]


def test_deep_graph_off_the_tape(backend):
    x = Tensor(0.0)
    for _ in range(5000):
        x = x + 1
    assert x.item() == 5000


def binaries_after_a_freeze(cache):
    x = Tensor.arange(100).float()
    with Tape(x) as tape:
        (y,) = tape.freeze([x * x + 1], device="c").replay([x])
    assert y.tolist() == [n * n + 1 for n in range(100)]
    return set(cache.rglob("*.so"))


@pytest.mark.parametrize("change", ["compiler", "features"])
def test_stale_binary(change, empty_cache, tmp_path):
    if change == "features" and platform.machine() != "x86_64":
        pytest.skip("the flags are those of x86")
    # The command stays the same, as it does when a compiler is upgraded or a disk is moved.
    compiler = tmp_path / "compiler"
    compiler.touch(0o700)
    script = f"""
        import json, pathlib
        from tests.test_cases import binaries_after_a_freeze
        print(json.dumps(sorted(map(str, binaries_after_a_freeze(pathlib.Path("{empty_cache}"))))))
    """
    other = "-mno-sse4.2" if change == "features" else "-U__VERSION__ -D__VERSION__='\"99\"' -w"
    log, compiled = tmp_path / "log", []
    for flags in ("", other, ""):
        log.write_text("")
        compiler.write_text(
            f'#!/bin/sh\necho "$@" >> {log}\nexec {shutil.which("cc")} "$@" {flags}'
        )
        assert processes.run(script, CC=str(compiler))
        compiled.append(" -o " in log.read_text())
    assert compiled == [True, True, False]


_PRODUCT = """
    import json, os
    from zyxc import Tape, Tensor

    a = Tensor.ones(256, 256)
    with Tape(a) as tape:
        step = tape.freeze([(a @ a).relu()], device="c")

    def product():
        return sorted(set(step.replay([a])[0].numpy().ravel().tolist()))
"""


@pytest.mark.slow
def test_torn_cache(empty_cache):
    script = _PRODUCT + "\n    print(json.dumps(product()))"
    started = [processes.start(script, ZYXC_TUNE="0.05" if n < 2 else "0") for n in range(8)]
    assert list(map(processes.result_of, started)) == [[256]] * 8
    for kept in (0.5, 0):
        files = [path for path in empty_cache.rglob("*") if path.is_file()]
        assert files
        for path in files:
            path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
        assert processes.run(script) == [256]


def test_fork():
    script = """
    assert step.plan.kernels[-1].schedule["threads"] == 2
    assert product() == [256]
    if not (child := os.fork()):
        os._exit(product() != [256] or (a @ a @ a).max().item() != 256**2)
    print(json.dumps([os.waitpid(child, 0)[1], product()]))
    """
    assert processes.run(_PRODUCT + script, ZYXC_THREADS="2") == [0, [256]]
