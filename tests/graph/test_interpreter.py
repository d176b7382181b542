"""The interpreter is every kernel's oracle, so its edge values are spelled out here."""

import math

import numpy as np
import pytest

from tests.graph.samples import evaluated, node
from zyxc.graph import build
from zyxc.graph.checks import checked_indices
from zyxc.graph.dtypes import DType
from zyxc.graph.interpreter import INTERPRETED
from zyxc.graph.node import constant
from zyxc.graph.ops import MARKERS, Op

NAN, INF = math.nan, math.inf
FLOATS = [dtype for dtype in DType if dtype.is_float]
INTEGERS = [dtype for dtype in DType if dtype.is_integer]


def assert_is(result, expected):
    """Equal values of the node's own dtype and shape, with the same signs of zero."""
    (found,) = evaluated(result)
    assert (found.shape, found.dtype) == (result.shape, result.dtype.numpy)
    assert repr(found.tolist()) == repr(np.array(expected, found.dtype).tolist())


def test_every_op_is_interpreted_or_never_reaches_a_program():
    assert set(Op) - INTERPRETED == MARKERS | {Op.DATA, Op.INPUT}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        (Op.MAX, [[NAN, 1, 0.0, -0.0], [1, NAN, -0.0, 0.0]], [NAN, NAN, -0.0, 0.0]),
        (Op.MIN, [[NAN, 1, 0.0, -0.0], [1, NAN, -0.0, 0.0]], [NAN, NAN, -0.0, 0.0]),
        (Op.REM, [[-9, 9, -4, 1], [4, -4, 2, 0]], [-1, 1, -0.0, NAN]),
        (Op.DIV, [[1, -1, 0, 3], [0, 0, 0, 2]], [INF, -INF, NAN, 1.5]),
        (Op.POW, [[-2, -2, NAN, 1], [3, 0.5, 0, NAN]], [-8, NAN, 1, 1]),
        (Op.ROUND, [[0.5, 1.5, 2.5, -0.5]], [0, 2, 2, -0.0]),
        (Op.ERF, [[-0.0, INF, NAN]], [-0.0, 1, NAN]),
        (Op.NE, [[NAN, 0.0], [NAN, -0.0]], [True, False]),
    ],
)
def test_edge_values_of_floats(op, operands, expected, dtype):
    first, *other = (node(values, dtype.numpy) for values in operands)
    assert_is(first.apply(op, *other), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_edge_values_of_integers(dtype):
    lowest, highest = dtype.bounds
    width = 8 * dtype.itemsize
    a, b = node([9, 9, highest], dtype.numpy), node([4, 0, 1], dtype.numpy)
    counts = node([1, width, highest], dtype.numpy)
    assert_is(a / b, [2, 0, highest])
    assert_is(a.apply(Op.REM, b), [1, 0, 0])
    assert_is(a + b, [13, 9, lowest])
    assert_is(a.apply(Op.SHL, counts), [18, 0, 0])
    assert_is(a >> counts, [4, 0, 0])
    if dtype.is_signed:
        a, b = node([-9, 9, lowest], dtype.numpy), node([4, -4, -1], dtype.numpy)
        assert_is(a / b, [-2, -2, lowest])
        assert_is(a.apply(Op.REM, b), [-1, 1, 0])
        assert_is(a >> b, [-1, 0, -1])


@pytest.mark.parametrize("source", DType)
@pytest.mark.parametrize("shape", [(), (3,), (0,)])
def test_every_cast_keeps_a_one(source, shape):
    for target in DType:
        assert_is(build.cast(constant(1, shape, source), target), np.ones(shape))


def test_casts_truncate_and_wrap():
    assert_is(build.cast(node([-1.9, 300.5], np.float32), DType.U8), [255, 44])
    assert_is(build.cast(node([NAN, -0.0, 0.25]), DType.Bool), [True, False, True])
    assert_is(build.cast(node([2.0**63]), DType.U64), [2**63])


@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_start_from_plus_zero_and_do_not_stall(dtype):
    zeros, ones = node([-0.0, -0.0], dtype.numpy), constant(1, (4096,), dtype)
    assert_is(build.reduce(zeros, Op.ADD, [0]), 0.0)
    assert_is(build.scan(zeros, Op.ADD, 0), [0.0, 0.0])
    assert_is(build.reduce(ones, Op.ADD, [0]), 4096)
    assert_is(build.contract(ones, "k", ones, "k", ""), 4096)
    assert_is(build.narrow(build.scan(ones, Op.ADD, 0), 0, 4095, 1), [4096])
    at = constant(0, (4096,), DType.I32)
    assert_is(build.scatter(constant(0, (1,), dtype), at, ones, 0, Op.ADD), [4096])


@pytest.mark.parametrize(("combine", "start"), [(Op.ADD, 0), (Op.MUL, 1), (Op.MAX, -INF)])
def test_an_empty_reduction_gives_its_identity(combine, start):
    assert_is(build.reduce(node(np.ones((2, 0))), combine, [1]), [start, start])


def test_views():
    x = node([1, 2, 3, 4, 5])
    assert_is(build.narrow(x, 0, 4, 3, -2), [5, 3, 1])
    assert_is(build.pad(build.narrow(x, 0, 0, 2), 0, 1, 2, 9, 2), [9, 1, 9, 2, 9, 9])
    assert_is(build.pad(build.narrow(x, 0, 0, 0), 0, 1, 1, 9), [9, 9])
    assert_is(build.window(x, 0, 2, 2, 2), [[1, 3], [3, 5]])
    assert_is(build.iota((2, 2), 0, DType.BF16), [[0, 0], [1, 1]])


def test_indices_are_clamped_and_the_last_write_wins():
    x, at = node([1, 2, 3]), node([-5, 7, 2])
    assert_is(build.gather(x, at, 0), [1, 3, 3])
    assert_is(build.gather(x, node([2**64 - 1], np.uint64), 0), [3])
    assert_is(build.scatter(x, at, node([7, 8, 9]), 0, None), [7, 2, 9])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_checked_indices_name_the_culprit_in_every_dtype(dtype):
    highest = dtype.bounds[1]
    assert_is(checked_indices(node([0, 2], dtype.numpy), 3, "op", wrap=True), [0, 2])
    with pytest.raises(IndexError, match=f"op: index {highest} is out of range"):
        evaluated(checked_indices(node([0, highest], dtype.numpy), 3, "op", wrap=True))
