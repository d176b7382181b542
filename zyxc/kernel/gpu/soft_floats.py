"""F64 arithmetic as formulas on integers, rounded as IEEE 754 says. A float is its bits, a U64."""

from collections.abc import Callable
from typing import NamedTuple

from zyxc.graph.build import bitcast, cast, where
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import Op

_TOP_BIT = 1 << 63
_LOW_WORD = (1 << 32) - 1


class _Format(NamedTuple):
    fraction: int  # bits
    bias: int

    @property
    def infinity(self) -> int:
        return 2 * self.bias + 1 << self.fraction

    @property
    def nan(self) -> int:
        return self.infinity | 1 << self.fraction - 1


_SINGLE, _DOUBLE = _Format(23, 127), _Format(52, 1023)
_SPARE_BITS = 63 - _DOUBLE.fraction


class _Number(NamedTuple):
    """`digits * 2**exponent`. A last digit that is set may stand for others that were dropped."""

    digits: Node  # U64
    exponent: Node  # I32

    @property
    def normalized(self) -> "_Number":
        """With the top bit set, unless it is zero."""
        digits, exponent = self
        for shift in (32, 16, 8, 4, 2, 1):
            is_short = digits < 1 << 64 - shift
            digits = where(is_short, _raised(digits, shift), digits)
            exponent = where(is_short, exponent - shift, exponent)
        return _Number(digits, exponent)

    def rounded(self, form: _Format = _DOUBLE) -> Node:
        digits, exponent = self.normalized
        field = exponent + 62 + form.bias  # less one, which the leading digit adds
        dropped = cast(63 - form.fraction - field.apply(Op.MIN, 0), DType.U64)
        kept, rest = digits >> dropped, _raised(digits, 64 - dropped)
        field = cast(field.apply(Op.MAX, 0).apply(Op.MIN, 2 * form.bias), DType.U64)
        bits = _raised(field, form.fraction) + kept + _bit((rest | kept & 1) > _TOP_BIT)
        return where(digits.equals(0), digits, bits.apply(Op.MIN, form.infinity))


def _number(size: Node, form: _Format = _DOUBLE) -> _Number:
    field = (size >> form.fraction).apply(Op.MAX, 1)
    digits = size - _raised(field - 1, form.fraction)
    return _Number(digits, cast(field, DType.I32) - (form.bias + form.fraction))


def _raised(x: Node, count: Node | int) -> Node:
    return x.apply(Op.SHL, count)


def _bit(condition: Node) -> Node:
    return cast(condition, DType.U64)


def _size(x: Node) -> Node:
    return x & _TOP_BIT - 1


def _is_nan(x: Node) -> Node:
    return _size(x) > _DOUBLE.infinity


def _sum(a: Node, b: Node) -> Node:
    is_swapped = _size(a) < _size(b)
    large, small = where(is_swapped, b, a), where(is_swapped, a, b)
    (first, exponent), (second, own) = _number(_size(large)), _number(_size(small))
    first, second = _raised(first, _SPARE_BITS - 1), _raised(second, _SPARE_BITS - 1)
    gap = cast(exponent - own, DType.U64)
    second = second >> gap | _bit(_raised(second >> gap, gap) < second)
    is_opposed = (a ^ b) >= _TOP_BIT
    digits = where(is_opposed, first - second, first + second)
    size = _Number(digits, exponent - (_SPARE_BITS - 1)).rounded()
    finite = where(digits.equals(0), a & b, large) & _TOP_BIT | size
    special = where((a ^ b).equals(_TOP_BIT), _DOUBLE.nan, large)
    return where(_size(large) < _DOUBLE.infinity, finite, special)


def _scaled(a: Node, b: Node, size: Node, is_zero: Node, is_infinite: Node) -> Node:
    """A product or a quotient of `a` and `b`, which is `size` but for its sign and the edges."""
    size = where(is_infinite, _DOUBLE.infinity, where(is_zero, 0, size))
    is_nan = _is_nan(a) | _is_nan(b) | is_zero & is_infinite
    return where(is_nan, _DOUBLE.nan, (a ^ b) & _TOP_BIT | size)


def _product(a: Node, b: Node) -> Node:
    (x, x_exponent), (y, y_exponent) = _number(_size(a)).normalized, _number(_size(b)).normalized
    middle = (x >> 32) * (y & _LOW_WORD) + ((x & _LOW_WORD) * (y & _LOW_WORD) >> 32)
    carry = (middle >> 32) + ((x & _LOW_WORD) * (y >> 32) + (middle & _LOW_WORD) >> 32)
    digits = (x >> 32) * (y >> 32) + carry | _bit(x * y > 0)
    size = _Number(digits, x_exponent + y_exponent + 64).rounded()
    least, most = _size(a).apply(Op.MIN, _size(b)), _size(a).apply(Op.MAX, _size(b))
    return _scaled(a, b, size, least.equals(0), most.equals(_DOUBLE.infinity))


def _quotient(a: Node, b: Node) -> Node:
    (x, x_exponent), (y, y_exponent) = _number(_size(a)).normalized, _number(_size(b)).normalized
    rest, divisor, digits, exponent = x >> _SPARE_BITS, y >> _SPARE_BITS, x.like(0), x_exponent
    for _ in range(5):
        rest, exponent = _raised(rest, _SPARE_BITS), exponent - _SPARE_BITS
        next_digits = rest / divisor
        rest, digits = rest - next_digits * divisor, _raised(digits, _SPARE_BITS) + next_digits
    size = _Number(digits | _bit(rest > 0), exponent - y_exponent).rounded()
    is_zero = _size(a).equals(0) | _size(b).equals(_DOUBLE.infinity)
    return _scaled(a, b, size, is_zero, _size(b).equals(0) | _size(a).equals(_DOUBLE.infinity))


def _signed(size: Node, like: Node) -> Node:
    return where(like >= _TOP_BIT, -size, size)


def _holds(comparison: Op, a: Node, b: Node) -> Node:
    left, right = (bitcast(_signed(_size(x), x), DType.I64) for x in (a, b))
    return left.apply(comparison, right) & (_size(a).apply(Op.MAX, _size(b)) <= _DOUBLE.infinity)


def _reformatted(size: Node, source: _Format, target: _Format) -> Node:
    special = where(size > source.infinity, size.like(target.nan), target.infinity)
    return where(size < source.infinity, _number(size, source).rounded(target), special)


def to_double(x: Node) -> Node:
    if x.dtype is DType.F32:
        bits = cast(bitcast(x, DType.U32), DType.U64)
        return _raised(bits >> 31, 63) | _reformatted(bits & _LOW_WORD >> 1, _SINGLE, _DOUBLE)
    whole = cast(x, DType.U64)
    sign = whole & (_TOP_BIT if x.dtype.is_signed else 0)
    return sign | _Number(_signed(whole, sign), cast(whole.like(0), DType.I32)).rounded()


def from_double(x: Node, dtype: DType) -> Node:
    if dtype is DType.Bool:
        return _size(x) > 0
    if dtype is DType.F32:
        bits = _raised(x >> 63, 31) | _reformatted(_size(x), _DOUBLE, _SINGLE)
        return bitcast(cast(bits, DType.U32), dtype)
    digits, exponent = _number(_size(x))
    shift = cast(exponent, DType.U64)
    return cast(_signed(_raised(digits, shift) | digits >> -shift, x), dtype)


OPERATIONS: dict[Op, Callable[..., Node]] = {
    Op.NEG: lambda x: x ^ _TOP_BIT,
    Op.ABS: _size,
    Op.ADD: _sum,
    Op.SUB: lambda a, b: _sum(a, b ^ _TOP_BIT),
    Op.MUL: _product,
    Op.DIV: _quotient,
    Op.MAX: lambda a, b: where(_holds(Op.LT, b, a) | _is_nan(a), a, b),
    Op.MIN: lambda a, b: where(_holds(Op.LT, a, b) | _is_nan(a), a, b),
    Op.LT: lambda a, b: _holds(Op.LT, a, b),
    Op.LE: lambda a, b: _holds(Op.LE, a, b),
    Op.EQ: lambda a, b: _holds(Op.EQ, a, b),
    Op.NE: lambda a, b: _holds(Op.EQ, a, b) ^ True,
}
