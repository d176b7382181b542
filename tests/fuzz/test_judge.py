"""The comparison finds each kind of wrong value, and allows what rounding may do."""

import functools
import math
import operator

import numpy as np
import pytest

from tests.fuzz.judge import Judge, Mismatch
from zyxc import DType
from zyxc.graph import build, control
from zyxc.graph.dtypes import as_dtype
from zyxc.graph.interpreter import interpret
from zyxc.graph.ops import Op
from zyxc.graph.program import Program


def total(x):
    return build.reduce(x, Op.ADD, [0])


def sign_of_a_sum_times_infinity(x):
    spread = build.expand(total(x), (1,))
    return build.contract(spread, "k", spread.like(math.inf), "k", "")


def negated_square(x):
    return build.contract(x, "k", -x, "k", "")


def compare(function, given, found, fast_rules=()):
    x = build.placeholder(0, given.shape, as_dtype(given.dtype))
    program = Program.capture([x], [function(x)])
    (expected,) = interpret(program, [given])
    Judge(program, fast_rules).compare([given], [np.full_like(expected, found)], [expected])


def negative_to_the_tanh(x):
    return x.like(-0.5).apply(Op.POW, x.apply(Op.TANH))


def weighted_total(x):
    """The first half by the second."""
    return total(build.narrow(x, 0, 0, x.size // 2) * build.narrow(x, 0, x.size // 2, x.size // 2))


def halves_summed(x):
    return build.contract(x, "k", x.like(0.5), "k", "")


def chained(x):
    return functools.reduce(operator.add, (build.narrow(x, 0, at, 1) for at in range(x.size)))


def looped(x):
    """The last of the running sums of `x`, which are stacked."""
    carry, element = (build.placeholder(0, (), x.dtype) for _ in range(2))
    total = control.Carry(carry, carry.like(0), carry + element)
    loop = control.loop([total], {element: x}, {}, x.size)
    return build.narrow(control.stacked(loop, total.update), 0, x.size - 1, 1)


def sign_by_a_branch(x):
    predicate = total(x) > 0
    return control.cond(predicate, {}, [[total(x).like(1)], [total(x).like(-1)]])[0]


def doublings(x):
    """How many bring the sum of `x` to 1 or more, up to 40."""
    first = total(x)
    again, y, count = map(control.parameter_like, (first < 1, first, first))
    carries = [
        control.Carry(again, first < 1, (y * 2 < 1) & (count < 39)),
        control.Carry(y, first, y * 2),
        control.Carry(count, first.like(0), count + 1),
    ]
    return control.result(control.loop(carries, {}, {}, None), 2)


CANCELLING = np.float32([0.1, 0.2, -0.3])
WRONG = {
    "the sign of a zero": (lambda x: x + 0, np.float32([-0.0]), -0.0),
    "the sign of a function's zero": (lambda x: x.apply(Op.TANH), np.float32([-0.0]), 0.0),
    "a number for NaN": (lambda x: x * 0, np.float32([math.inf]), 0.0),
    "NaN for infinity": (total, np.float32([0.1, math.inf]), math.nan),
    "the largest number for infinity": (lambda x: 1 / x, np.float32([0.0]), 3.4e38),
    "one bit of an exact sum": (total, np.float32([0.5, 1.5]), 2 + 2**-22),
    "one bit of an exact long sum": (chained, np.float32([4, -4, 0.5, 1.5]), 2 + 2**-22),
    "a short sum in another order": (chained, np.float32([1e9, -1e9, 1]), 0.0),
    "a long sum beyond any order": (chained, np.float32([1e9, -1e9, 1, 1]), 1e4),
    "a subnormal factor taken for zero": (
        lambda x: build.contract(x, "k", x.like(2.0**127), "k", ""),
        np.float32([2.0**-127]),
        0.0,
    ),
    "one in a huge integer": (lambda x: x + 1, np.int64([2**62]), 2**62),
    "a function's fifth digit": (lambda x: x.apply(Op.EXP), np.float32([1.0]), 2.7183),
    "F32's precision for F64": (lambda x: x / 3, np.float64([1.0]), np.float32(1 / 3)),
    "a negative number's root": (negative_to_the_tanh, np.float32([4.0]), -0.5),
    "a loop's sum in another order": (looped, np.float32([2**30, -(2**30), 1, 1]), 0.0),
    "a loop's fifth digit": (looped, np.float32([0.1, 0.2, 0.3]), 0.60001),
    "the other branch": (sign_by_a_branch, np.float32([0.1, 0.2]), -1.0),
    "one iteration more": (doublings, np.float32([0.1, 0.2]), 3.0),
}
RIGHT = {
    "the order of a sum": (total, CANCELLING, 0.0),
    "the order of a long sum": (chained, np.float32([1e9, -1e9, 1, 1]), 0.0),
    "a fused multiply-add": (lambda x: x * x - 0.01, np.float32([0.1]), 5.2e-10),
    "a fused product that underflows": (negated_square, np.float64([1e-200]), -0.0),
    "a zero with the sign of a rounded sum": (lambda x: total(x) * 0, CANCELLING, 0.0),
    "whether a rounded sum is zero": (
        lambda x: build.cast(total(x), DType.Bool),
        CANCELLING,
        False,
    ),
    "an infinity with such a sign": (sign_of_a_sum_times_infinity, CANCELLING, math.nan),
    "an exponent that rounds to a whole number": (negative_to_the_tanh, np.float32([8.4]), -0.5),
    "a fused F64 product that seems exact": (weighted_total, np.float64([-1, 0.1, 1, 10]), 2**-54),
    "a fused F64 product that seems zero": (weighted_total, np.float64([1e-200, -1e-200]), -0.0),
    "a fused F64 product that seems infinite": (
        weighted_total,
        np.float64([1e308, 1e308, -1, 2]),
        1e308,
    ),
    "many products that underflow": (halves_summed, np.full(16, 2.0**-126, np.float32), 0.0),
    "rounding in a loop": (looped, np.float32([0.1, 0.2, 0.3]), 0.6000001),
    "a branch that rounding decides": (sign_by_a_branch, CANCELLING, 0.0),
    "a count that rounding decides": (doublings, CANCELLING, 0.0),
}


@pytest.mark.parametrize("name", WRONG)
def test_it_finds(name):
    with pytest.raises(Mismatch):
        compare(*WRONG[name])


@pytest.mark.parametrize("name", RIGHT)
def test_it_allows(name):
    compare(*RIGHT[name])


def test_a_folded_scale_may_lose_the_sign_of_a_zero_only_under_a_shift_of_negative_zero():
    zero, folded = np.float64([0.0]), ["fold-batch-norm"]
    compare(lambda x: x * -0.0 + -0.0, zero, 0.0, folded)
    with pytest.raises(Mismatch):
        compare(lambda x: x * -0.0 + -0.0, zero, 0.0, ["winograd"])
    with pytest.raises(Mismatch):
        compare(lambda x: x * -0.0 + 0.0, zero, -0.0, folded)
