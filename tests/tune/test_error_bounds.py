"""An error bound covers whatever the operands' error bounds allow, and leaves little else open."""

import itertools
import math

import numpy as np
import pytest

from zyxc import DType
from zyxc.graph import build
from zyxc.graph.dtypes import as_dtype
from zyxc.graph.interpreter import evaluate
from zyxc.graph.ops import BINARY, BITWISE, UNARY, Op
from zyxc.graph.program import Program
from zyxc.tune.verify.error_bounds import Interval, bound_of

FLOATS = [DType.F16, DType.BF16, DType.F32, DType.F64]
# Where some op has a pole, a jump, a turn or an end of its domain.
LANDMARKS = [0.0, 0.5, 1.0, math.pi / 2, 2.0, 3.0, math.pi, 256.0, math.inf]
LANDMARKS = [*LANDMARKS, *(-each for each in LANDMARKS), math.nan]
OFFSETS = [0, 2**-7, -(2**-7), 0.3]
RADII = [0, 2**-6, 0.5, 3, 256]


@pytest.fixture(autouse=True)
def no_warnings():
    with np.errstate(all="ignore"):
        yield


def result(function, *operands):
    """The instruction that `function` makes of these balls, and its ball."""
    given = [
        build.placeholder(at, x.value.shape, as_dtype(x.value.dtype))
        for at, x in enumerate(operands)
    ]
    instruction = Program.capture(given, [function(*given)]).instructions[-1]
    value = evaluate(instruction, [x.value for x in operands])
    return instruction, Interval(value, bound_of(instruction, value, list(operands)))


def interval(values, bound=0.0, dtype=DType.F32):
    values = np.array(values, np.float64, ndmin=1).astype(dtype.numpy)
    return Interval(values, np.broadcast_to(bound, values.shape) * np.isfinite(values))


def grid(count, dtype):
    """`count` intervals, whose elements combine each centre and error bound with each."""
    centres = [mark + offset if offset else mark for mark in LANDMARKS for offset in OFFSETS]
    pairs = np.array(list(itertools.product(centres, map(float, RADII))))
    return [interval(*pairs[at.ravel()].T, dtype) for at in np.indices([len(pairs)] * count)]


def points_of(x):
    """Values that `x` may have: near its ends, and at the landmarks that it reaches."""
    whole = np.rint(x.wide)
    shares = [x.wide + share * x.bound for share in (-0.99, -0.4, 0.7, 0.99)]
    for point in (*shares, whole, -whole * 0, np.sign(x.wide), np.round(x.wide, 1), x.wide):
        rounded = point.astype(x.value.dtype)
        is_within = np.abs(rounded.astype(np.float64) - x.wide) < x.bound
        yield np.where(is_within, rounded, x.value)


def require_covered(function, operands):
    instruction, y = result(function, *operands)
    for points in itertools.product(*(list(points_of(x)) for x in operands)):
        moved = Interval(evaluate(instruction, points), y.bound).wide * 1.0
        is_same = (moved == y.wide) & (np.signbit(moved) == np.signbit(y.wide * 1.0))
        is_near = (y.bound > 0) & (np.abs(moved - y.wide) <= y.bound)
        is_covered = is_same | is_near | np.isinf(y.bound) | (np.isnan(moved) & np.isnan(y.wide))
        at = is_covered.argmin()
        assert is_covered[at], (
            f"{[f'{x.value[at]} ± {x.bound[at]}' for x in operands]} gives {y.value[at]} ± "
            f"{y.bound[at]}, but {[str(point[at]) for point in points]} gives {moved[at]}"
        )


def by_name(ops):
    return sorted(ops, key=lambda op: op.name)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", by_name(UNARY))
def test_a_function_stays_within_its_error_bound(op, dtype):
    require_covered(lambda x: x.apply(op), grid(1, dtype))


@pytest.mark.parametrize("op", by_name(BINARY - BITWISE))
def test_an_operator_stays_within_its_error_bound(op):
    require_covered(lambda x, y: x.apply(op, y), grid(2, DType.F32))


@pytest.mark.parametrize("dtype", [each for each in DType if each is not DType.F32])
def test_a_cast_stays_within_its_error_bound(dtype):
    require_covered(lambda x: build.cast(x, dtype), grid(1, DType.F32))


NEAR = 1e-6
# Close to a singular spot, but not so close that rounding can reach it.
DETERMINED = {
    "a negative base to an exact whole power": (Op.POW, interval(-0.5, NEAR), interval(3)),
    "a negative base to a fraction": (Op.POW, interval(-0.5, NEAR), interval(0.999, NEAR)),
    "a positive base to a nearly whole power": (Op.POW, interval(0.5, NEAR), interval(1, NEAR)),
    "NaN to a power": (Op.POW, interval(math.nan), interval(1, NEAR)),
    "a remainder short of its jump": (Op.REM, interval(5.999, NEAR), interval(2, NEAR)),
    "an exact multiple's remainder": (Op.REM, interval(6), interval(2)),
    "the remainder by infinity": (Op.REM, interval(6, NEAR), interval(math.inf)),
    "asin just outside its domain": (Op.ASIN, interval(1.001, NEAR)),
    "over an exact zero among rounded values": (
        Op.DIV,
        interval([1, 1]),
        interval([-0.0, 1], [0, NEAR]),
    ),
    "over an exact zero in F64": (
        Op.DIV,
        interval(1, dtype=DType.F64),
        interval(0, dtype=DType.F64),
    ),
}


@pytest.mark.parametrize("name", DETERMINED)
def test_the_error_bound_stays_tight_for(name):
    op, *operands = DETERMINED[name]
    _, y = result(lambda x, *other: x.apply(op, *other), *operands)
    assert y.bound.max() < 10 * NEAR


@pytest.mark.parametrize(("combine", "rest"), [(Op.ADD, 16), (Op.MUL, 1 + 2**-10)])
def test_only_an_overflow_that_rounding_could_avoid_is_left_open(combine, rest):
    terms = interval([[65504, rest], [65504, 65504]], [0, 2**-9], DType.F16)
    _, total = result(lambda x: build.reduce(x, combine, [1]), terms)
    assert np.isinf(total.value).all() and total.bound.tolist() == [math.inf, 0]
