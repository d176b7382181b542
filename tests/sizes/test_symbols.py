"""The algebra of sizes, against Python's integers."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zyxc.graph.sizes import symbols
from zyxc.graph.sizes.binding import guards_since
from zyxc.graph.sizes.symbols import Size, Symbol, bounds, is_surely, same, value_of

A, B = Symbol("a", 0, 9, 4), Symbol("b", 1, 6, 4)
a, b = Size.of(A), Size.of(B)
EVERY = [{A: x, B: y} for x, y in itertools.product(range(10), range(1, 7))]

_OPS = [operator.add, operator.sub, operator.mul, symbols.minimum, symbols.maximum]
_LEAVES = st.sampled_from(["a", "b"]) | st.integers(-4, 7)
_DIVISIONS = st.sampled_from([operator.floordiv, operator.mod])
expressions = st.recursive(
    _LEAVES,
    lambda inner: (
        st.tuples(st.sampled_from(_OPS), inner, inner)
        | st.tuples(_DIVISIONS, inner, st.sampled_from([2, 3, -2, "b"]))
    ),
    max_leaves=6,
)
examples = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def evaluated(expression, **names):
    if isinstance(expression, tuple):
        op, *operands = expression
        return op(*(evaluated(each, **names) for each in operands))
    return names.get(expression, expression)


@examples
@given(expressions)
def test_arithmetic_and_bounds_hold_at_every_value(expression):
    began, size = symbols.now(), evaluated(expression, a=a, b=b)
    expected = [evaluated(expression, a=each[A], b=each[B]) for each in EVERY]
    assert [value_of(size, each) for each in EVERY] == expected
    low, high = bounds(size)
    assert low <= min(expected) and max(expected) <= high
    assert not is_surely(size) or min(expected) >= 0
    assert not guards_since([A, B], began)


@examples
@given(expressions, st.sampled_from([operator.lt, operator.ge, operator.eq]), expressions)
def test_a_comparison_keeps_its_answer_wherever_its_guards_hold(left, compare, right):
    def answer(**names):
        return bool(compare(evaluated(left, **names), evaluated(right, **names)))

    began, found = symbols.now(), answer(a=a, b=b)
    guards = guards_since([A, B], began)
    for values in EVERY:
        is_accepted = all(guard.holds(values) for guard in guards)
        assert is_accepted == (answer(a=values[A], b=values[B]) == found)


def test_what_is_always_equal_is_the_same():
    assert same(a * b * 6 // (b * 3), a + a) and same((2 * a + 5) // 2, a + 2)
    assert same(-(-a // 4), (a + 3) // 4) and same(symbols.minimum(b, 6), b)
    assert not same(a, b) and not same(a // 2 * 2, a)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: math.ceil(n / 4),
        lambda n: math.floor(n * 1.5 + 0.5),
        lambda n: (n << 2) + (n >> 1) + ~n,
        lambda n: np.int64(3) * n - np.sqrt(n) / np.float32(2),
    ],
)
def test_these_need_no_value(function):
    began, found = symbols.now(), function(a)
    assert not guards_since([A], began)
    assert [value_of(found, {A: n}) for n in range(10)] == pytest.approx(
        list(map(function, range(10)))
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n & 6,
        lambda n: 2**n,
        lambda n: n // 1.5,
        lambda n: round(n / 3),
        lambda n: n / 2 == 2,
        lambda n: f"{n:03d}",
        lambda n: (np.arange(2) * n).tolist(),
    ],
)
def test_these_fix_the_size(function):
    began = symbols.now()
    assert function(a) == function(A.example)
    assert [guard.test for guard in guards_since([A], began)] == ["fixed"]


def test_equal_symbols_share_their_guards():
    began = symbols.now()
    assert Size.of(Symbol("a", 0, 9, 4)) > 2
    assert len(guards_since([A], began)) == 1
