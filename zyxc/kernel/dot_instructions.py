"""CPU dot-product instructions (VNNI, BF16), over narrow elements packed in 32-bit words."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import Op
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.computation import Apply, Expression
from zyxc.kernel.ir.loops import Intrinsic, Value

WORD = DType.I32


class Dot(NamedTuple):
    """An instruction, and the GEMM's operands in the types that it takes."""

    op: Intrinsic
    a: Expression
    b: Expression

    def accumulate(self, builder: Builder, total: Value, a: Value, b: Value) -> Value:
        words = (b, a) if self.a.dtype is DType.I8 else (a, b)
        return builder.apply(self.op, *words, total)


def narrow_source(factor: Expression) -> Expression | None:
    """The operand of `factor` if that is a widening cast, else None."""
    if isinstance(factor, Apply) and factor.op is Op.CAST:
        (source,) = factor.operands
        return source if WIDE.get(source.dtype) is factor.dtype else None
    return None


def dot_for(a: Expression, b: Expression, available: Collection[Intrinsic]) -> Dot | None:
    """The instruction among those `available` that multiplies two factors best, if any can."""
    first, second = narrow_source(a), narrow_source(b)
    if not first or not second:
        return None
    dtypes, dots = {first.dtype, second.dtype}, []
    if dtypes == {DType.BF16}:
        dots.append(Dot(Intrinsic.DOT_BF16, first, second))
    if dtypes == {DType.U8, DType.I8}:
        dots.append(Dot(Intrinsic.DOT_U8_I8, first, second))
    if a.dtype.is_integer:
        shorts = (Apply(DType.I16, Op.CAST, (source,)) for source in (first, second))
        dots.append(Dot(Intrinsic.DOT_I16, *shorts))
    return next((dot for dot in dots if dot.op in available), None)


def pack_word(builder: Builder, elements: Sequence[Value]) -> Value:
    """Pack narrow values into a word, the first in the low bits, padded with zeros."""
    dtype, parts = elements[0].dtype, []
    for at, element in enumerate(elements):
        bits = builder.cast(builder.apply(Op.BITCAST, element, dtype=dtype.unsigned), WORD)
        shift = builder.constant(8 * dtype.itemsize * at, WORD)
        parts.append(builder.apply(Op.SHL, bits, shift) if at else bits)
    return functools.reduce(functools.partial(builder.apply, Op.OR), parts)
