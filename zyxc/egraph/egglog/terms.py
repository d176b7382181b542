"""Instructions as the terms of `rewrites/rules/language.egg`, and back."""

import functools
import json
from collections.abc import Callable
from typing import Any, TypeAlias

from zyxc.graph.dtypes import DType, from_bits, to_bits
from zyxc.graph.node import Shape
from zyxc.graph.ops import (
    BINARY,
    UNARY,
    Contraction,
    Op,
    Pad,
    Reduction,
    Scan,
    Scatter,
    Slice,
    Window,
)
from zyxc.graph.program import Instruction

# An argument of a constructor that is not a tensor.
Field: TypeAlias = int | str


@functools.lru_cache(maxsize=4096)
def list_text(numbers: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, numbers))}]"


@functools.lru_cache(maxsize=4096)
def parse_list(text: str) -> Shape:
    numbers = json.loads(text)
    if not isinstance(numbers, list) or list_text(tuple(map(int, numbers))) != text:
        raise ValueError(f"{text!r} is not a list of integers")
    return tuple(numbers)


@functools.lru_cache(maxsize=4096)
def constant_text(bits: int, dtype: DType) -> str:
    """One text for each bit pattern. egglog's own floats cannot tell 0.0 from -0.0."""
    value = from_bits(bits, dtype)[()]
    if not dtype.is_float:
        return str(int(value))
    shortest, complete = str(value), repr(float(value))
    for text in (shortest, complete):
        if to_bits(float(text), dtype) == bits:
            return float_text(float(text))
    return hex(bits)


def float_text(number: float) -> str:
    return repr(number).removesuffix(".0")


def parse_constant(text: str, dtype: DType) -> int:
    if text.startswith("0x"):
        return int(text, 16) % (1 << 8 * dtype.itemsize)
    return to_bits(float(text) if dtype.is_float else int(text), dtype)


def op_text(op: Op | None) -> str:
    return "replace" if op is None else op.name.lower()


def parse_op(text: str) -> Op:
    return _OPS[text]


_OPS = {op_text(op): op for op in Op}


def encode(instruction: Instruction) -> tuple[str, tuple[Field, ...]]:
    """The constructor and its fields in order. CALL has no term."""
    op, _, shape, dtype, attr = instruction
    if op in UNARY or op in BINARY:
        return "Unary" if op in UNARY else "Binary", (op_text(op),)
    return op.name.title(), _FIELDS[op](attr, shape, dtype)


def decode(constructor: str, fields: tuple[Any, ...], dtype: DType) -> tuple[Op, Any]:
    """The op and attribute of a term whose result has `dtype`."""
    if constructor in ("Unary", "Binary"):
        return parse_op(fields[0]), None
    op = parse_op(constructor.lower())
    return op, _ATTRIBUTES[op](dtype, *fields) if op in _ATTRIBUTES else None


_FIELDS: dict[Op, Callable[[Any, Shape, DType], tuple[Field, ...]]] = {
    Op.INPUT: lambda slot, shape, dtype: (slot,),
    Op.CONSTANT: lambda bits, shape, dtype: (
        constant_text(bits, dtype),
        dtype.name,
        list_text(shape),
    ),
    Op.IOTA: lambda axis, shape, dtype: (axis, dtype.name, list_text(shape)),
    Op.WHERE: lambda _, shape, dtype: (),
    Op.CAST: lambda _, shape, dtype: (dtype.name,),
    Op.BITCAST: lambda _, shape, dtype: (dtype.name,),
    Op.RESHAPE: lambda _, shape, dtype: (list_text(shape),),
    Op.EXPAND: lambda _, shape, dtype: (list_text(shape),),
    Op.PERMUTE: lambda order, shape, dtype: (list_text(order),),
    Op.SLICE: lambda at, shape, dtype: (*at, shape[at.axis]),
    Op.PAD: lambda at, shape, dtype: (*at[:3], shape[at.axis], constant_text(at.fill, dtype)),
    Op.WINDOW: lambda at, shape, dtype: (*at, shape[-1]),
    Op.CONCAT: lambda axis, shape, dtype: (axis,),
    Op.REDUCE: lambda at, shape, dtype: (op_text(at.combine), list_text(at.axes)),
    Op.SCAN: lambda at, shape, dtype: (op_text(at.combine), at.axis),
    Op.CONTRACT: lambda at, shape, dtype: (list_text(at.left), list_text(at.right)),
    Op.GATHER: lambda axis, shape, dtype: (axis,),
    Op.SCATTER: lambda at, shape, dtype: (op_text(at.combine), at.axis),
}

_ATTRIBUTES: dict[Op, Callable[..., Any]] = {
    Op.INPUT: lambda dtype, slot: slot,
    Op.CONSTANT: lambda dtype, value, *_: parse_constant(value, dtype),
    Op.IOTA: lambda dtype, axis, *_: axis,
    Op.PERMUTE: lambda dtype, order: parse_list(order),
    Op.SLICE: lambda dtype, axis, start, step, _: Slice(axis, start, step),
    Op.PAD: lambda dtype, axis, before, step, _, fill: Pad(
        axis, before, step, parse_constant(fill, dtype)
    ),
    Op.WINDOW: lambda dtype, axis, step, dilation, _: Window(axis, step, dilation),
    Op.CONCAT: lambda dtype, axis: axis,
    Op.REDUCE: lambda dtype, combine, axes: Reduction(parse_op(combine), parse_list(axes)),
    Op.SCAN: lambda dtype, combine, axis: Scan(parse_op(combine), axis),
    Op.CONTRACT: lambda dtype, left, right: Contraction(parse_list(left), parse_list(right)),
    Op.GATHER: lambda dtype, axis: axis,
    Op.SCATTER: lambda dtype, combine, axis: Scatter(_OPS.get(combine), axis),
}

CONSTRUCTORS = ("Unary", "Binary", *(op.name.title() for op in _FIELDS))
