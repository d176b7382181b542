"""Emulating F64 on a GPU without it. Even an F32 model has some, such as its learning rate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from zyxc.errors import DTypeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.kernel.gpu.soft_floats import OPERATIONS, from_double, to_double
from zyxc.kernel.ir.loops import (
    Access,
    Assign,
    Buffer,
    Define,
    Intrinsic,
    Kind,
    Loop,
    LoopKernel,
    Statement,
    Store,
    Value,
    map_bodies,
)

_DATA_MOVEMENT = {*Intrinsic, Op.WHERE} - {Intrinsic.FMA, Intrinsic.INDEX}


def emulate_f64(kernel: LoopKernel) -> LoopKernel:
    """Rewrite F64 arithmetic, comparisons and casts as soft floats in U64. Other ops raise."""
    rewriter = _Rewriter()
    functions = kernel.mapped(
        lambda x: replace(
            x, body=rewriter.body(x.body), locals=list(map(rewriter.buffer, x.locals))
        )
    )
    return LoopKernel(tuple(map(rewriter.buffer, kernel.arguments)), functions)


def _formula(op: Op | Intrinsic, operands: Sequence[Node], dtype: DType, is_double: bool) -> Node:
    """The integer graph that emulates `op`. `is_double` says that its result is F64."""
    if op is Op.CAST:
        return to_double(*operands) if is_double else from_double(operands[0], dtype)
    if op is Op.BITCAST:
        return build.cast(operands[0], dtype)
    if op is Intrinsic.FMA:
        return OPERATIONS[Op.ADD](OPERATIONS[Op.MUL](*operands[:2]), operands[2])
    if isinstance(op, Op) and op in OPERATIONS:
        return OPERATIONS[op](*operands)
    raise DTypeError(
        f"{op.name.lower()} needs F64, which this device does not have, and zyxc does not narrow "
        "it for you; cast with .float(), or use device='c'"
    )


class _Rewriter:
    def __init__(self) -> None:
        self._buffers: dict[Buffer, Buffer] = {}
        self._values: dict[Value, Value] = {}

    def buffer(self, buffer: Buffer) -> Buffer:
        if buffer.dtype is not DType.F64:
            return buffer
        return self._buffers.setdefault(buffer, replace(buffer, dtype=DType.U64))

    def _value(self, value: Value) -> Value:
        if value.dtype is not DType.F64:
            return value
        return self._values.setdefault(value, replace(value, dtype=DType.U64))

    def _access(self, access: Access) -> Access:
        return replace(access, buffer=self.buffer(access.buffer))

    def body(self, statements: Sequence[Statement]) -> list[Statement]:
        return [new for statement in statements for new in self._statement(statement)]

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case Define(value, _, operands) if DType.F64 in (x.dtype for x in (value, *operands)):
                yield from self._definition(statement)
            case Assign(target, value):
                yield Assign(self._value(target), self._value(value))
            case Store(access, value):
                yield Store(self._access(access), self._value(value))
            case Loop(kind=kind, body=body):
                inner = self.body(body)
                # A formula is hundreds of operations, so unrolling it would only slow the compiler.
                is_long = kind is Kind.UNROLLED and len(inner) > len(body)
                yield statement._replace(kind=Kind.SERIAL if is_long else kind, body=inner)
            case _:
                yield map_bodies(statement, self.body)

    def _definition(self, definition: Define) -> Iterator[Define]:
        op, attr, result = definition.op, definition.attr, self._value(definition.value)
        operands = tuple(map(self._value, definition.operands))
        if op in _DATA_MOVEMENT:
            attr = self._access(attr) if isinstance(attr, Access) else attr
            yield Define(result, op, operands, attr)
            return
        leaves = [build.placeholder(slot, (), x.dtype) for slot, x in enumerate(operands)]
        formula = _formula(op, leaves, result.dtype, definition.value.dtype is DType.F64)
        values = dict(zip(leaves, operands, strict=True))
        for node in (each for each in ancestors([formula]) if each not in values):
            values[node] = Value(node.dtype, result.lanes)
            if node.op is Op.CONSTANT:
                yield Define(scalar := Value(node.dtype), Intrinsic.LITERAL, (), node.attr)
                yield Define(values[node], Intrinsic.SPLAT, (scalar,), None)
            else:
                yield Define(values[node], node.op, tuple(values[x] for x in node.inputs), None)
        yield Define(result, Intrinsic.COPY, (values[formula],), None)
