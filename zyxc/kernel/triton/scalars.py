"""Elementwise operations as Triton source, with the meaning that `graph/ops.py` gives them."""

import math
from collections.abc import Sequence

from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.ops import Op
from zyxc.kernel.generator import Unsupported

_OPERATORS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_OPERATORS |= {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
# Triton's own division, square root and transcendental functions only approximate.
_FUNCTIONS = {
    Op.DIV: "tl.div_rn",
    Op.SQRT: "tl.sqrt_rn",
    Op.ABS: "tl.abs",
    Op.ROUND: "libdevice.rint",
    Op.REM: "libdevice.fmod",
}
_ON_BOOLS = (Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE)


def type_of(dtype: DType) -> str:
    if dtype is DType.F64:
        raise Unsupported
    return "tl.int1" if dtype is DType.Bool else f"tl.{dtype.value}"


def literal(bits: int, dtype: DType) -> str:
    number = from_bits(bits, dtype).item()
    is_plain = not dtype.is_half and math.isfinite(number) and (number or not bits)
    if is_plain:
        return f"tl.full((), {number!r}, {type_of(dtype)})"
    return f"tl.full((), {bits:#x}, {type_of(dtype.unsigned)}).to({type_of(dtype)}, bitcast=True)"


def operation(op: Op, dtype: DType, source: DType, names: Sequence[str]) -> str:
    """`source` is the dtype of the last operand."""
    a, b = names[0], names[-1]
    if op is Op.WHERE:
        return f"tl.where({', '.join(names)})"
    if op is Op.BITCAST:
        return f"{a}.to({type_of(dtype)}, bitcast=True)"
    if op is Op.CAST:
        is_narrow = source.is_float and dtype.is_integer and dtype.itemsize < 8
        through = ".to(tl.int64)" if is_narrow else ""
        return f"{a} != 0" if dtype is DType.Bool else f"{a}{through}.to({type_of(dtype)})"
    if source is DType.Bool and op not in _ON_BOOLS:
        raise Unsupported
    if op in _OPERATORS:
        return f"{a} {_OPERATORS[op]} {b}"
    if op in (Op.MAX, Op.MIN):
        is_nan = f" | ({a} != {a})" if dtype.is_float else ""
        return f"tl.where(({a} {'>' if op is Op.MAX else '<'} {b}){is_nan}, {a}, {b})"
    if not dtype.is_float:
        return _on_integers(op, dtype, a, b)
    if op is Op.NEG:  # Triton's subtracts from zero, which loses the sign of a zero.
        return f"{a} * -1.0"
    return f"{_FUNCTIONS.get(op, f'libdevice.{op.name.lower()}')}({', '.join(names)})"


def _on_integers(op: Op, dtype: DType, a: str, b: str) -> str:
    zero, negated = literal(0, dtype), f"({literal(0, dtype)} - {a})"
    if op is Op.NEG:
        return negated
    if op is Op.ABS:
        return f"tl.where({a} < 0, {negated}, {a})" if dtype.is_signed else a
    if op in (Op.DIV, Op.REM):
        is_special = f"({b} == 0)" + (f" | ({b} == -1)" if dtype.is_signed else "")
        divisor = f"tl.where({is_special}, {literal(1, dtype)}, {b})"
        if op is Op.REM:
            return f"{a} % {divisor}"
        quotient = f"{a} // {divisor}"
        quotient = f"tl.where({b} == -1, {negated}, {quotient})" if dtype.is_signed else quotient
        return f"tl.where({b} == 0, {zero}, {quotient})"
    last = literal(8 * dtype.itemsize - 1, dtype)
    shifted = f"{a} {'<<' if op is Op.SHL else '>>'} ({b} & {last})"
    emptied = f"{a} >> {last}" if op is Op.SHR and dtype.is_signed else zero
    return f"tl.where(({b} & {last}) == {b}, {shifted}, {emptied})"
