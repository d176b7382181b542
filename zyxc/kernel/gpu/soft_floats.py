"""Soft floats: IEEE 754 F64 arithmetic as integer graphs over the bits, held in a U64."""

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


class _Unpacked(NamedTuple):
    """`significand * 2**exponent`. The lowest bit is a sticky bit."""

    significand: Node  # U64
    exponent: Node  # I32

    @property
    def normalized(self) -> "_Unpacked":
        """With the top bit set, unless it is zero."""
        significand, exponent = self
        for shift in (32, 16, 8, 4, 2, 1):
            is_short = significand < 1 << 64 - shift
            significand = where(is_short, _shl(significand, shift), significand)
            exponent = where(is_short, exponent - shift, exponent)
        return _Unpacked(significand, exponent)

    def rounded(self, layout: _Format = _DOUBLE) -> Node:
        significand, exponent = self.normalized
        biased = exponent + 62 + layout.bias  # less one, which the leading bit adds
        dropped = cast(63 - layout.fraction - biased.apply(Op.MIN, 0), DType.U64)
        kept, rest = significand >> dropped, _shl(significand, 64 - dropped)
        biased = cast(biased.apply(Op.MAX, 0).apply(Op.MIN, 2 * layout.bias), DType.U64)
        bits = _shl(biased, layout.fraction) + kept + _bit((rest | kept & 1) > _TOP_BIT)
        return where(significand.equals(0), significand, bits.apply(Op.MIN, layout.infinity))


def _unpack(magnitude: Node, layout: _Format = _DOUBLE) -> _Unpacked:
    biased = (magnitude >> layout.fraction).apply(Op.MAX, 1)
    significand = magnitude - _shl(biased - 1, layout.fraction)
    return _Unpacked(significand, cast(biased, DType.I32) - (layout.bias + layout.fraction))


def _shl(x: Node, count: Node | int) -> Node:
    return x.apply(Op.SHL, count)


def _bit(condition: Node) -> Node:
    return cast(condition, DType.U64)


def _abs(x: Node) -> Node:
    return x & _TOP_BIT - 1


def _is_nan(x: Node) -> Node:
    return _abs(x) > _DOUBLE.infinity


def _sum(a: Node, b: Node) -> Node:
    is_swapped = _abs(a) < _abs(b)
    large, small = where(is_swapped, b, a), where(is_swapped, a, b)
    (first, exponent), (second, own) = _unpack(_abs(large)), _unpack(_abs(small))
    first, second = _shl(first, _SPARE_BITS - 1), _shl(second, _SPARE_BITS - 1)
    gap = cast(exponent - own, DType.U64)
    second = second >> gap | _bit(_shl(second >> gap, gap) < second)
    is_opposed = (a ^ b) >= _TOP_BIT
    significand = where(is_opposed, first - second, first + second)
    magnitude = _Unpacked(significand, exponent - (_SPARE_BITS - 1)).rounded()
    finite = where(significand.equals(0), a & b, large) & _TOP_BIT | magnitude
    special = where((a ^ b).equals(_TOP_BIT), _DOUBLE.nan, large)
    return where(_abs(large) < _DOUBLE.infinity, finite, special)


def _with_specials(a: Node, b: Node, magnitude: Node, is_zero: Node, is_infinite: Node) -> Node:
    """Give a product or quotient of `a` and `b` its sign and its special cases."""
    magnitude = where(is_infinite, _DOUBLE.infinity, where(is_zero, 0, magnitude))
    is_nan = _is_nan(a) | _is_nan(b) | is_zero & is_infinite
    return where(is_nan, _DOUBLE.nan, (a ^ b) & _TOP_BIT | magnitude)


def _product(a: Node, b: Node) -> Node:
    (x, x_exponent), (y, y_exponent) = _unpack(_abs(a)).normalized, _unpack(_abs(b)).normalized
    middle = (x >> 32) * (y & _LOW_WORD) + ((x & _LOW_WORD) * (y & _LOW_WORD) >> 32)
    carry = (middle >> 32) + ((x & _LOW_WORD) * (y >> 32) + (middle & _LOW_WORD) >> 32)
    significand = (x >> 32) * (y >> 32) + carry | _bit(x * y > 0)
    magnitude = _Unpacked(significand, x_exponent + y_exponent + 64).rounded()
    least, most = _abs(a).apply(Op.MIN, _abs(b)), _abs(a).apply(Op.MAX, _abs(b))
    return _with_specials(a, b, magnitude, least.equals(0), most.equals(_DOUBLE.infinity))


def _quotient(a: Node, b: Node) -> Node:
    (x, x_exponent), (y, y_exponent) = _unpack(_abs(a)).normalized, _unpack(_abs(b)).normalized
    rest, divisor, significand, exponent = x >> _SPARE_BITS, y >> _SPARE_BITS, x.like(0), x_exponent
    for _ in range(5):
        rest, exponent = _shl(rest, _SPARE_BITS), exponent - _SPARE_BITS
        next_bits = rest / divisor
        rest, significand = rest - next_bits * divisor, _shl(significand, _SPARE_BITS) + next_bits
    magnitude = _Unpacked(significand | _bit(rest > 0), exponent - y_exponent).rounded()
    is_zero = _abs(a).equals(0) | _abs(b).equals(_DOUBLE.infinity)
    is_infinite = _abs(b).equals(0) | _abs(a).equals(_DOUBLE.infinity)
    return _with_specials(a, b, magnitude, is_zero, is_infinite)


def _signed(magnitude: Node, like: Node) -> Node:
    return where(like >= _TOP_BIT, -magnitude, magnitude)


def _compare(comparison: Op, a: Node, b: Node) -> Node:
    left, right = (bitcast(_signed(_abs(x), x), DType.I64) for x in (a, b))
    return left.apply(comparison, right) & (_abs(a).apply(Op.MAX, _abs(b)) <= _DOUBLE.infinity)


def _convert(magnitude: Node, source: _Format, target: _Format) -> Node:
    special = where(magnitude > source.infinity, magnitude.like(target.nan), target.infinity)
    return where(magnitude < source.infinity, _unpack(magnitude, source).rounded(target), special)


def to_double(x: Node) -> Node:
    if x.dtype is DType.F32:
        bits = cast(bitcast(x, DType.U32), DType.U64)
        return _shl(bits >> 31, 63) | _convert(bits & _LOW_WORD >> 1, _SINGLE, _DOUBLE)
    whole = cast(x, DType.U64)
    sign = whole & (_TOP_BIT if x.dtype.is_signed else 0)
    return sign | _Unpacked(_signed(whole, sign), cast(whole.like(0), DType.I32)).rounded()


def from_double(x: Node, dtype: DType) -> Node:
    if dtype is DType.Bool:
        return _abs(x) > 0
    if dtype is DType.F32:
        bits = _shl(x >> 63, 31) | _convert(_abs(x), _DOUBLE, _SINGLE)
        return bitcast(cast(bits, DType.U32), dtype)
    significand, exponent = _unpack(_abs(x))
    shift = cast(exponent, DType.U64)
    return cast(_signed(_shl(significand, shift) | significand >> -shift, x), dtype)


OPERATIONS: dict[Op, Callable[..., Node]] = {
    Op.NEG: lambda x: x ^ _TOP_BIT,
    Op.ABS: _abs,
    Op.ADD: _sum,
    Op.SUB: lambda a, b: _sum(a, b ^ _TOP_BIT),
    Op.MUL: _product,
    Op.DIV: _quotient,
    Op.MAX: lambda a, b: where(_compare(Op.LT, b, a) | _is_nan(a), a, b),
    Op.MIN: lambda a, b: where(_compare(Op.LT, a, b) | _is_nan(a), a, b),
    Op.LT: lambda a, b: _compare(Op.LT, a, b),
    Op.LE: lambda a, b: _compare(Op.LE, a, b),
    Op.EQ: lambda a, b: _compare(Op.EQ, a, b),
    Op.NE: lambda a, b: _compare(Op.EQ, a, b) ^ True,
}
