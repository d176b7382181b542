"""Dims as their user meets them: eagerly, in replays, within other tapes, and in errors."""

import numpy as np
import pytest

import zyxc
from tests.ops.harness import floats
from zyxc import Dim, ShapeError, Tape, Tensor


def dynamic(*shape, **bounds):
    dims = (Dim(name, max=bound) for name, bound in bounds.items())
    return Tensor(floats(*shape)).dynamic(dict(enumerate(dims)))


def frozen(function, *inputs, device="reference"):
    with Tape() as tape:
        return tape.freeze([function(*inputs)], inputs, device=device)


def assert_close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-5, 1e-5, strict=True)


def test_a_dynamic_tensor_works_eagerly():
    x, plain = dynamic(3, 4, batch=8), Tensor(floats(3, 4))
    y = (x.softmax(0) / x.shape[0]).realize()
    assert str(y.shape) == "(batch, 4)" and len(y) == 3 and y.shape == (3, 4)
    assert_close(y + x, plain.softmax(0) / 3 + plain)
    assert x.equal(plain) and x[2:, 0].item() == plain[2, 0].item()
    assert_close(Tensor.stack(list(x)), plain)
    assert y.assign(2.0).tolist() == [[2.0] * 4] * 3


def test_a_realized_tape_keeps_the_dims():
    x = dynamic(3, 4, batch=8)
    with Tape(x) as tape:
        (slope,) = tape.realize(tape.gradient((x * x).sum(), [x]))
    assert_close(slope - x, x)


def test_one_plan_serves_every_size(backend):
    def function(x):
        batch, length, _ = x.shape
        return x.view(batch * length, -1).cumsum(0) / length

    step = frozen(function, dynamic(3, 4, 2, batch=5, length=9), device=backend)
    for x in (floats(5, 9, 2), floats(1, 1, 2), Tensor(floats(2, 7, 2)), dynamic(4, 2, 2, n=4)):
        assert_close(step.replay([x])[0], function(Tensor(Tensor(x).numpy())))


def test_state_may_have_a_dim(backend):
    x = dynamic(3, 2, batch=8)
    total = x.zeros_like().realize()
    with Tape() as tape:
        total.assign(total + x)
        step = tape.freeze([], [x])
    step.replay([x])
    step.replay([x])
    assert_close(total, x * 2)


def _model(x):
    pooled = x[None].max_pool1d(3, 2, 1)[0].layer_norm(x.shape[1] - x.shape[1] // 2)
    carry, _ = zyxc.scan(lambda h, e: ((h + e).softmax(0), None), pooled[0], pooled)
    return zyxc.cond(carry[0] > 0, lambda: carry / x.shape[0], lambda: carry) * x.var()


def _with_slope(function, x):
    y = function(x)
    return Tensor.cat([y, zyxc.grad(lambda x: function(x).sin().sum())(x).flatten()])


@pytest.mark.parametrize("shape", [(2, 7), (5, 3)])
def test_a_replay_within_a_tape_takes_that_tape_s_sizes(shape):
    inner, x = frozen(_model, dynamic(3, 5, batch=6, length=9)), Tensor(floats(*shape))
    expected = _with_slope(_model, x)
    for example in (x, dynamic(4, 6, rows=6, columns=8)):
        outer = frozen(lambda x: _with_slope(lambda x: inner.replay([x])[0], x), example)
        assert_close(outer.replay([x])[0], expected)


def test_a_replay_within_a_tape_brings_its_range_and_guards():
    inner = frozen(lambda x: x * 2 if x.shape[0] > 2 else x, dynamic(3, n=6))
    outer = frozen(lambda x: inner.replay([x])[0], dynamic(4, m=9))
    for size in (2, 7):
        with pytest.raises(ShapeError, match="held Dim m"):
            outer.replay([floats(size)])
    exact = frozen(lambda x: x * 2, Tensor(floats(4)))
    with pytest.raises(ShapeError, match="needs the value of Dim m"):
        frozen(lambda x: exact.replay([x])[0], dynamic(4, m=9))


@pytest.mark.parametrize("device", ["reference", "c"])
def test_a_replay_outside_the_range_or_a_guard_raises(device):
    def function(x, y):
        return x + y if x.shape[0] > 2 else x

    length = Dim("length", max=6)
    x, y = (Tensor(floats(3)).dynamic({0: length}) for _ in range(2))
    step = frozen(function, x, y, device=device)
    line = function.__code__.co_firstlineno + 1
    for sizes, message in {
        (7, 7): "axis 0 of input 0 is 7, but Dim length is from 1 to 6",
        (4, 5): "axis 0 of input 1 is 5, but .* Dim length makes that 4",
        (2, 2): rf"test_dims.py:{line} held Dim length .* length = 2(?s:.*)if x.shape\[0\] > 2",
    }.items():
        with pytest.raises(ShapeError, match=message):
            step.replay(list(map(floats, sizes)))
    assert step.replay([floats(6), floats(6)])[0].shape == (6,)


def test_a_failed_check_names_the_real_size():
    step = frozen(lambda x: x[[0, 3]], dynamic(5, n=8))
    with pytest.raises(IndexError, match=r"index 3 .* axis of size 2; use indices from -2 to 1"):
        step.replay([floats(2)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * len(x),
        lambda x: sum(x[i] for i in range(x.shape[0])),
        lambda x: x * (x.shape[0] in {2, 4}),
        lambda x: x * np.log(x.shape[0]),
        lambda x: x * int(x.shape[0] * 0.3),
        lambda x: x * x.shape[0].bit_length(),
        lambda x: x * Tensor.arange(x.shape[0]).sum().item(),
    ],
)
def test_freeze_names_the_line_that_reads_a_size(function):
    line = function.__code__.co_firstlineno
    with pytest.raises(ShapeError, match=f"test_dims.py:{line} needs the value of Dim n"):
        frozen(function, dynamic(3, n=8))


def test_a_dim_must_be_known_from_the_inputs():
    x, y = dynamic(3, n=8), dynamic(4, m=8)
    with pytest.raises(ShapeError, match="no input has an axis of the size Dim m"):
        frozen(lambda x: x * y.shape[0], x)
    with pytest.raises(ShapeError, match="Dim n stands for axes of the sizes 3 and 4"):
        frozen(lambda x, y: x * y.sum(), x, dynamic(4, n=8))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Dim("n", max=2, min=3), "0 <= min <= max"),
        (lambda: Dim(8, 8), "needs a name"),
        (lambda: dynamic(9, n=8), "Dim n is from 1 to 8, but the axis has the size 9"),
        (lambda: Tensor([1]).dynamic({0: 8}), "needs a Dim for each axis"),
        (lambda: dynamic(3, n=8) + dynamic(3, m=8), "one Dim"),
    ],
)
def test_misuse_says_what_to_do(attempt, message):
    with pytest.raises(zyxc.ZyxcError, match=message):
        attempt()
