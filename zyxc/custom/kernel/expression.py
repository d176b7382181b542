"""The scalar and vector expressions of the kernel builder, and their typing rules."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

from zyxc.custom.kernel.draft import Draft
from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import AnyDType, DType, as_dtype
from zyxc.graph.ops import BITWISE, COMPARISONS, FLOAT_ONLY, Op
from zyxc.kernel.ir.index import Index, fixed
from zyxc.kernel.ir.loops import Intrinsic, Kind, Value

# A conjunction: it holds if every index is >= 0.
Conditions: TypeAlias = tuple[Index, ...]
Operand: TypeAlias = "Expression | float"

_LOGICAL = frozenset({Op.AND, Op.OR, Op.XOR})
_ANY_DTYPE = COMPARISONS | {Op.WHERE, Op.MAX, Op.MIN, Intrinsic.SHUFFLE}


def _unary(op: Op) -> Callable[[Expression], Expression]:
    return lambda self: apply(self._draft, op, self)


def _binary(op: Op, *, swapped: bool = False) -> Callable[[Expression, Operand], Expression]:
    if swapped:
        return lambda self, other: _apply_binary(self._draft, op, other, self)
    return lambda self, other: _apply_binary(self._draft, op, self, other)


class Expression:
    """A runtime scalar, or vector of `length` elements. Affine indices keep their known ranges."""

    __array_ufunc__ = None  # NumPy's scalars leave the operator to this class

    def __init__(
        self, draft: Draft, content: Value | Index | Conditions, length: int | None = None
    ) -> None:
        self._draft, self._block, self._content = draft, draft.blocks[-1], content
        self.length = length

    @property
    def dtype(self) -> DType:
        if isinstance(self._content, Value):
            return self._content.dtype
        return DType.I64 if isinstance(self._content, Index) else DType.Bool

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, swapped=True)
    __sub__, __rsub__ = _binary(Op.SUB), _binary(Op.SUB, swapped=True)
    __mul__, __rmul__ = _binary(Op.MUL), _binary(Op.MUL, swapped=True)
    __and__, __rand__ = _binary(Op.AND), _binary(Op.AND, swapped=True)
    __or__, __ror__ = _binary(Op.OR), _binary(Op.OR, swapped=True)
    __xor__, __rxor__ = _binary(Op.XOR), _binary(Op.XOR, swapped=True)
    __lshift__, __rlshift__ = _binary(Op.SHL), _binary(Op.SHL, swapped=True)
    __rshift__, __rrshift__ = _binary(Op.SHR), _binary(Op.SHR, swapped=True)
    __lt__, __gt__ = _binary(Op.LT), _binary(Op.LT, swapped=True)
    __le__, __ge__ = _binary(Op.LE), _binary(Op.LE, swapped=True)
    maximum, minimum = _binary(Op.MAX), _binary(Op.MIN)
    __abs__, floor, sqrt = _unary(Op.ABS), _unary(Op.FLOOR), _unary(Op.SQRT)
    exp, log, erf = _unary(Op.EXP), _unary(Op.LOG), _unary(Op.ERF)
    sin, cos, tanh = _unary(Op.SIN), _unary(Op.COS), _unary(Op.TANH)

    def __eq__(self, other: Operand) -> Expression:  # type: ignore[override]
        return _apply_binary(self._draft, Op.EQ, self, other)

    def __ne__(self, other: Operand) -> Expression:  # type: ignore[override]
        return apply(self._draft, Op.NE, self, other)

    def __neg__(self) -> Expression:
        return self * -1 if isinstance(self._content, Index) else apply(self._draft, Op.NEG, self)

    def __invert__(self) -> Expression:
        content = content_of(self._draft, self)
        if isinstance(content, tuple) and len(content) == 1:
            return Expression(self._draft, (-1 - content[0],))
        if self.dtype is DType.Bool:
            return self ^ True
        return self ^ (-1 if self.dtype.is_signed or self.dtype.is_float else self.dtype.bounds[1])

    def __truediv__(self, other: Operand) -> Expression:
        return _true_divide(self._draft, self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return _true_divide(self._draft, other, self)

    def __floordiv__(self, other: Operand) -> Expression:
        return _floor_divide(self._draft, self, other, is_remainder=False)

    def __rfloordiv__(self, other: Operand) -> Expression:
        return _floor_divide(self._draft, other, self, is_remainder=False)

    def __mod__(self, other: Operand) -> Expression:
        return _floor_divide(self._draft, self, other, is_remainder=True)

    def __rmod__(self, other: Operand) -> Expression:
        return _floor_divide(self._draft, other, self, is_remainder=True)

    def to(self, dtype: AnyDType) -> Expression:
        wanted, builder = as_dtype(dtype), self._draft.builder
        if wanted.is_half:
            raise DTypeError(f"Kernel: {wanted} exists only in memory; store an F32 value there")
        value = builder.cast(value_of(self._draft, self, self.dtype), wanted)
        value = builder.snapshot(value) if value.is_mutable else value
        return Expression(self._draft, value, self.length)

    def clamp(self, low: Operand, high: Operand) -> Expression:
        """An integer scalar clamped between Python integers can be a subscript or a loop bound."""
        draft, content = self._draft, content_of(self._draft, self)
        first, last = whole_number(low), whole_number(high)
        if first is None or last is None or self.length or not self.dtype.is_integer:
            return self.maximum(low).minimum(high)
        if first > last:
            raise ValueError(f"Kernel: clamp needs low <= high, got {low} and {high}")
        if isinstance(content, Index):
            return Expression(draft, content.clamped(first, last))
        offset = self.to(DType.I64).maximum(first) - first if first else self
        bound = draft.bind(value_of(draft, offset, offset.dtype), last - first + 1)
        return Expression(draft, bound + first)

    def sum(self) -> Expression:
        """The sum of a vector's elements."""
        return self._reduce_lanes(Op.ADD)

    def max(self) -> Expression:
        """The greatest of a vector's elements."""
        return self._reduce_lanes(Op.MAX)

    def _reduce_lanes(self, combine: Op) -> Expression:
        draft, builder = self._draft, self._draft.builder
        (value,), length = aligned(draft, combine, [self])
        if length is None:
            raise ShapeError("Kernel: sum and max reduce a vector, but got a scalar; load a slice")
        if length < draft.lanes:
            used = builder.pack([builder.constant(True, DType.Bool)] * length, draft.lanes)
            value = builder.apply(Op.WHERE, used, value, builder.identity(combine, self.dtype))
        return Expression(draft, builder.reduce_lanes(combine, value))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "Kernel: Python cannot branch on a value that is known only when the kernel runs; "
            "use `with kernel.when(...)` or kernel.where, and & | ~ for and, or, not"
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            "Kernel: Python cannot count or index with a value that is known only when the kernel "
            "runs; use kernel.range for a loop, and kernel.local for an array"
        )


class Variable(Expression):
    """An expression that `assign`, `+=`, `-=` and `*=` change in place."""

    def __init__(self, draft: Draft, value: Value, length: int | None) -> None:
        super().__init__(draft, value, length)
        self._value, self._threads = value, draft.innermost(Kind.THREAD)

    def assign(self, value: Operand) -> Self:
        draft = self._draft
        draft.require_visible(self._block, "a variable")
        if draft.innermost(Kind.THREAD) is not self._threads:
            raise ValueError(
                "Kernel: threads cannot assign to a variable of their whole group; make it inside "
                "kernel.threads(), and combine the threads' results through kernel.local()"
            )
        draft.builder.assign(self._value, fitted(draft, value, self.dtype, self.length, "variable"))
        return self

    def __iadd__(self, other: Operand) -> Self:
        return self.assign(self + other)

    def __isub__(self, other: Operand) -> Self:
        return self.assign(self - other)

    def __imul__(self, other: Operand) -> Self:
        return self.assign(self * other)


def whole_number(x: object) -> int | None:
    return int(x) if isinstance(x, numbers.Integral) and not isinstance(x, bool) else None


def content_of(draft: Draft, x: Any) -> Value | Index | Conditions | None:
    """What an operand is in the loop IR. None for a Python float or bool."""
    if isinstance(x, Expression):
        draft.require_visible(x._block, "a value")
        return x._content
    if not isinstance(x, numbers.Real):
        raise TypeError(
            f"Kernel: expected a number or one of the kernel's values, got {type(x).__name__}; "
            "tensors come in through kernel.input(), and are read one subscript at a time"
        )
    return None if (number := whole_number(x)) is None else fixed(number)


def value_of(draft: Draft, x: Any, dtype: DType) -> Value:
    """Python's numbers, and indices among integers, take on `dtype`. Nothing else is converted."""
    builder, content = draft.builder, content_of(draft, x)
    if not isinstance(x, Expression):
        if dtype.is_float:
            return builder.constant(float(x), dtype)
        low, high = dtype.bounds
        if isinstance(x, numbers.Integral) and low <= int(x) <= high:
            return builder.constant(int(x), dtype)
        raise DTypeError(f"Kernel: {x!r} is not a value of {dtype}; convert the other with .to()")
    if isinstance(content, Index) and dtype.is_integer:
        return builder.index(content, dtype)
    if x.dtype is not dtype:
        raise DTypeError(f"Kernel: expected {dtype}, got {x.dtype}; convert one with .to()")
    if isinstance(content, Value):
        return content
    assert isinstance(content, tuple)
    zero = builder.constant(0, DType.I64)
    parts = [builder.apply(Op.LE, zero, builder.index(each, DType.I64)) for each in content]
    return functools.reduce(functools.partial(builder.apply, Op.AND), parts)


def fitted(draft: Draft, x: Operand, dtype: DType, length: int | None, place: str) -> Value:
    """`x` as the value for a destination of `length` elements. A scalar is broadcast."""
    value = value_of(draft, x, dtype)
    if isinstance(x, Expression) and x.length not in (None, length):
        held = f"{length} elements" if length else "a scalar"
        raise ShapeError(f"Kernel: a vector of {x.length} does not fit a {place} of {held}")
    return draft.builder.splat(value, draft.lanes) if length else value


def dtype_of(operands: Sequence[Operand]) -> DType:
    typed = [x for x in operands if isinstance(x, Expression)]
    if typed:
        return min(typed, key=lambda x: isinstance(x._content, Index)).dtype
    if all(isinstance(x, numbers.Integral) for x in operands):
        return DType.Bool if all(isinstance(x, bool) for x in operands) else DType.I64
    return DType.F32


def aligned(
    draft: Draft, op: Op | Intrinsic, operands: Sequence[Operand]
) -> tuple[list[Value], int | None]:
    """The operands of `op` in their common dtype, and their common vector length."""
    conditions = operands[:1] if op is Op.WHERE else ()
    dtype = dtype_of(operands[len(conditions) :])
    if op in FLOAT_ONLY or op is Intrinsic.FMA:
        is_defined = dtype.is_float
    elif op in BITWISE:
        is_defined = dtype.is_integer or (dtype is DType.Bool and op in _LOGICAL)
    else:
        is_defined = dtype is not DType.Bool or op in _ANY_DTYPE
    if not is_defined:
        raise DTypeError(
            f"Kernel: {op.name.lower()} is not defined for {dtype}; convert with .to()"
        )
    lengths = {x.length for x in operands if isinstance(x, Expression) and x.length}
    if len(lengths) > 1:
        raise ShapeError(
            f"Kernel: {op.name.lower()} needs vectors of one length, got {sorted(lengths)}"
        )
    values = [
        value_of(draft, x, DType.Bool if at < len(conditions) else dtype)
        for at, x in enumerate(operands)
    ]
    return values, max(lengths, default=None)


def apply(draft: Draft, op: Op | Intrinsic, *operands: Operand) -> Expression:
    values, length = aligned(draft, op, operands)
    return Expression(draft, draft.builder.apply(op, *values), length)


def _apply_binary(draft: Draft, op: Op, left: Operand, right: Operand) -> Expression:
    """A binary op, done on symbolic indices where possible, so that ranges remain known."""
    a, b = content_of(draft, left), content_of(draft, right)
    if op is Op.AND and isinstance(a, tuple) and isinstance(b, tuple):
        return Expression(draft, a + b)
    if isinstance(a, Index) and isinstance(b, Index) and (found := _on_indices(op, a, b)):
        return Expression(draft, found)
    return apply(draft, op, left, right)


def _on_indices(op: Op, a: Index, b: Index) -> Index | Conditions | None:
    if not a.terms and op in (Op.MUL, Op.MIN, Op.MAX):
        a, b = b, a
    match op:
        case Op.ADD:
            return a + b
        case Op.SUB:
            return a - b
        case Op.MUL if not b.terms:
            return a * b.offset
        case Op.MIN:
            return b + (a - b).at_most(0)
        case Op.MAX:
            return b - (b - a).at_most(0)
        case Op.LT:
            return (b - a - 1,)
        case Op.LE:
            return (b - a,)
        case Op.EQ:
            return (a - b, b - a)
    return None


def _true_divide(draft: Draft, left: Operand, right: Operand) -> Expression:
    if not (dtype := dtype_of([left, right])).is_float:
        raise DTypeError(f"Kernel: / needs floats, got {dtype}; use // or convert with .to()")
    return apply(draft, Op.DIV, left, right)


def _floor_divide(draft: Draft, left: Operand, right: Operand, *, is_remainder: bool) -> Expression:
    """Rounds down, as Python does."""
    if not (dtype := dtype_of([left, right])).is_integer:
        raise DTypeError(f"Kernel: // and % need integers, got {dtype}; use / and .floor()")
    index, divisor = content_of(draft, left), whole_number(right)
    if divisor == 0:
        raise ZeroDivisionError("Kernel: the divisor of // or % is 0")
    if isinstance(index, Index) and divisor and divisor > 0:
        return Expression(draft, index % divisor if is_remainder else index // divisor)
    rest = apply(draft, Op.REM, left, right)
    overshot = (rest != 0) & ((rest < 0) ^ apply(draft, Op.LT, right, rest * 0))
    if is_remainder:
        return apply(draft, Op.WHERE, overshot, rest + right, rest)
    return apply(draft, Op.DIV, left, right) - overshot.to(dtype)
