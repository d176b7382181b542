"""Dot-product instructions, which multiply the narrow elements in two words and add them all up."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import Op
from zyxc.kernel.builder import Builder
from zyxc.kernel.computation import Apply, Expression
from zyxc.kernel.loops import Intrinsic, Value

WORD = DType.I32


class Dot(NamedTuple):
    """An instruction, and the two factors as it takes them."""

    op: Intrinsic
    left: Expression
    right: Expression

    def accumulated(self, builder: Builder, total: Value, left: Value, right: Value) -> Value:
        words = (right, left) if self.left.dtype is DType.I8 else (left, right)
        return builder.apply(self.op, *words, total)


def narrow_source(factor: Expression) -> Expression | None:
    """What `factor` was widened from, if it was."""
    if isinstance(factor, Apply) and factor.op is Op.CAST:
        (source,) = factor.operands
        return source if WIDE.get(source.dtype) is factor.dtype else None
    return None


def dot_for(left: Expression, right: Expression, available: Collection[Intrinsic]) -> Dot | None:
    """The instruction among those `available` that multiplies two factors best, if any can."""
    first, second = narrow_source(left), narrow_source(right)
    if not first or not second:
        return None
    dtypes, dots = {first.dtype, second.dtype}, []
    if dtypes == {DType.BF16}:
        dots.append(Dot(Intrinsic.DOT_BF16, first, second))
    if dtypes == {DType.U8, DType.I8}:
        dots.append(Dot(Intrinsic.DOT_U8_I8, first, second))
    if left.dtype.is_integer:
        shorts = (Apply(DType.I16, Op.CAST, (source,)) for source in (first, second))
        dots.append(Dot(Intrinsic.DOT_I16, *shorts))
    return next((dot for dot in dots if dot.op in available), None)


def word_of(builder: Builder, elements: Sequence[Value]) -> Value:
    """Narrow values side by side, the first lowest, with zeros where there are too few."""
    dtype, parts = elements[0].dtype, []
    for at, element in enumerate(elements):
        bits = builder.cast(builder.apply(Op.BITCAST, element, dtype=dtype.unsigned), WORD)
        place = builder.constant(8 * dtype.itemsize * at, WORD)
        parts.append(builder.apply(Op.SHL, bits, place) if at else bits)
    return functools.reduce(functools.partial(builder.apply, Op.OR), parts)
