"""Recognizing a softmax's maximum and sum, which one pass over a row can compute together."""

from __future__ import annotations

import math
from typing import NamedTuple

from zyxc.graph.dtypes import DType, to_bits
from zyxc.graph.ops import Op
from zyxc.kernel.ir.computation import Apply, Expression, Literal, Reduce
from zyxc.kernel.lower.nesting import are_equal


class OnlineSoftmax(NamedTuple):
    maximum: Reduce
    total: Reduce  # of exp(x - maximum)
    spares_empty_rows: bool  # A row of -inf is shifted by 0, and so sums to 0 and not to NaN.

    @classmethod
    def of(cls, maximum: Reduce, total: Reduce, stored: Expression) -> OnlineSoftmax | None:
        """`total` reads the maximum as `stored`."""
        match maximum.combine, total.combine, total.factors:
            case Op.MAX, Op.ADD, (Apply(op=Op.EXP, operands=(Apply(op=Op.SUB, operands=pair),)),):
                shifts = enumerate((stored, _zero_if_empty(stored)))
                found = (cls(maximum, total, bool(at)) for at, x in shifts if are_equal(pair[1], x))
                return next(found, None) if are_equal(pair[0], maximum.factors[0]) else None
        return None


def _zero_if_empty(maximum: Expression) -> Expression:
    zero, lowest = (Literal(DType.F32, to_bits(each, DType.F32)) for each in (0, -math.inf))
    return Apply(DType.F32, Op.WHERE, (Apply(DType.Bool, Op.EQ, (maximum, lowest)), zero, maximum))
