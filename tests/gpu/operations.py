"""One fused op with every elementwise operation."""

from zyxc import DType
from zyxc.graph import build
from zyxc.graph.ops import COMPARISONS, TRANSCENDENTAL, Op
from zyxc.graph.program import Program
from zyxc.kernel.lower.fused_op import FusedOp


def _results(x, y):
    dtype = x.dtype
    if dtype is DType.Bool:
        binary, unary = [Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE], []
    else:
        binary = [Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.REM, Op.MAX, Op.MIN, *COMPARISONS]
        binary += [Op.POW, Op.ATAN2] if dtype.is_float else [Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR]
        unary = [Op.NEG, Op.ABS]
    if dtype.is_float:
        unary += [Op.SQRT, Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC, *TRANSCENDENTAL - {*binary}]
    results = [*(x.apply(op, y) for op in binary), *map(x.apply, unary)]
    return results + [build.cast(x, other) for other in DType if other is not dtype]


def every_operation_on(dtype):
    inputs = [build.placeholder(slot, (64,), dtype) for slot in range(2)]
    outputs = _results(*inputs)
    return FusedOp(Program.capture(inputs, outputs), ((0,),) * (2 + len(outputs)))
