"""Computed relations for constant folding, and for which casts are lossless."""

import math
from typing import Any

import numpy as np

from zyxc.egraph.egglog.terms import constant_text, parse_constant
from zyxc.egraph.relations.shapes import binary_dtype, unary_dtype
from zyxc.egraph.relations.table import relation
from zyxc.graph.dtypes import Array, DType, from_bits, to_bits
from zyxc.graph.interpreter import evaluate
from zyxc.graph.node import Shape
from zyxc.graph.ops import Op, Reduction
from zyxc.graph.program import Instruction

_MAX_FOLDED_ELEMENTS = 1 << 20
# The bits of significand and of exponent.
_FLOAT_BITS = {DType.F16: (11, 5), DType.BF16: (8, 8), DType.F32: (24, 8), DType.F64: (53, 11)}


def _array(value: str, dtype: DType) -> Array:
    return from_bits(parse_constant(value, dtype), dtype)


def _evaluated(op: Op, dtype: DType, *operands: Array, attr: Any = None) -> str:
    with np.errstate(all="ignore"):
        result = evaluate(Instruction(op, (), (), dtype, attr), operands)
    return constant_text(int(result.view(dtype.unsigned.numpy)), dtype)


@relation
def _folded_unary(op: Op, dtype: DType, x: str) -> tuple[str] | None:
    return unary_dtype(op, dtype) and (_evaluated(op, dtype, _array(x, dtype)),)


@relation
def _folded_binary(op: Op, dtype: DType, a: str, b: str) -> tuple[str, DType] | None:
    result = binary_dtype(op, dtype)
    return result and (_evaluated(op, result[0], _array(a, dtype), _array(b, dtype)), result[0])


@relation
def _folded_conversion(op: Op, source: DType, target: DType, x: str) -> tuple[str]:
    return (_evaluated(op, target, _array(x, source)),)


@relation
def _folded_reduction(op: Op, dtype: DType, x: str, shape: Shape, axes: Shape) -> tuple[str] | None:
    count = math.prod(shape[axis] for axis in axes)
    if count > _MAX_FOLDED_ELEMENTS:
        return None
    row = np.broadcast_to(_array(x, dtype), count)
    return (_evaluated(Op.REDUCE, dtype, row, attr=Reduction(op, (0,))),)


@relation
def _reciprocal(value: str, dtype: DType) -> tuple[str] | None:
    number = float(_array(value, dtype))
    if not dtype.is_float or abs(math.frexp(number)[0]) != 0.5:
        return None
    bits = to_bits(1 / number, dtype)
    inverse = float(from_bits(bits, dtype))
    # Devices may flush subnormals, and F32's are the largest among the wider floats.
    normal = min(abs(number), abs(inverse)) >= np.finfo(np.float32).smallest_normal
    return (constant_text(bits, dtype),) if normal and inverse * number == 1 else None


@relation
def _all_ones(dtype: DType) -> tuple[str]:
    return (constant_text(to_bits(-1, dtype), dtype),)


@relation
def _lossless(source: DType, through: DType, target: DType) -> bool:
    low, high = source.bounds
    if not through.is_float:
        return through.bounds[0] <= low and high <= through.bounds[1]
    digits, exponent = _FLOAT_BITS[through]
    if source.is_float:
        return _FLOAT_BITS[source][0] <= digits and _FLOAT_BITS[source][1] <= exponent
    # A negative integer wraps into U64, but a negative float has no defined value there.
    return max(-low, high) <= 2**digits and not (low and target is DType.U64)
