"""Programs as JSON. Saved files use these names, so a name may be added but never changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zyxc.errors import FormatError, ShapeError
from zyxc.fields import Field
from zyxc.graph import build, ops
from zyxc.graph.checks import ERRORS
from zyxc.graph.collectives import ALL_REDUCE, is_collective
from zyxc.graph.dtypes import DType
from zyxc.graph.limits import MOST_AXES, MOST_BYTES, MOST_NODES, require_form
from zyxc.graph.node import Node, Shape, form
from zyxc.graph.ops import MARKERS, Failure, Op
from zyxc.graph.program import Check, Instruction, Program
from zyxc.graph.routines import ROUTINES
from zyxc.graph.verifier import is_sound

_OPS = {op.name.lower(): op for op in Op if op not in {Op.DATA, Op.INPUT, *MARKERS}}
_DTYPES = {dtype.value: dtype for dtype in DType}


def _axis(data: Field) -> int:
    return data.integer(0, MOST_AXES)


def _axes(data: Field) -> tuple[int, ...]:
    return data.integers(0, MOST_AXES)


def _labels(data: Field) -> tuple[int, ...]:
    return data.integers(-MOST_AXES, MOST_AXES)


def _distance(data: Field) -> int:
    return data.integer(-MOST_BYTES, MOST_BYTES)


def _bits(data: Field) -> int:
    return data.integer(0, 2**64 - 1)


def _combine(data: Field) -> Op | None:
    return None if data.is_null else data.one_of(_OPS)


def _routine(data: Field) -> str:
    return data.one_of({name: name for name in (*ROUTINES, ALL_REDUCE)})


def _parameters(data: Field) -> tuple[int, ...]:
    return data.integers(0, 2**32 - 1)


# For each op with an attribute: its tuple type, if it has one, and how each field is read.
_ATTRIBUTES: dict[Op, tuple[Any, dict[str, Callable[[Field], object]]]] = {
    Op.CONSTANT: (None, {"bits": _bits}),
    Op.IOTA: (None, {"axis": _axis}),
    Op.PERMUTE: (None, {"order": _axes}),
    Op.CONCAT: (None, {"axis": _axis}),
    Op.GATHER: (None, {"axis": _axis}),
    Op.SLICE: (ops.Slice, {"axis": _axis, "start": _distance, "step": _distance}),
    Op.PAD: (ops.Pad, {"axis": _axis, "before": _distance, "step": _distance, "fill": _bits}),
    Op.WINDOW: (ops.Window, {"axis": _axis, "step": _distance, "dilation": _distance}),
    Op.REDUCE: (ops.Reduction, {"combine": _combine, "axes": _axes}),
    Op.SCAN: (ops.Scan, {"combine": _combine, "axis": _axis}),
    Op.CONTRACT: (ops.Contraction, {"left": _labels, "right": _labels}),
    Op.SCATTER: (ops.Scatter, {"combine": _combine, "axis": _axis}),
    Op.CALL: (ops.Call, {"routine": _routine, "parameters": _parameters}),
}


def encoded(program: Program) -> dict[str, Any]:
    """Values are numbered from zero, the inputs first and then the steps."""
    return {
        "inputs": [{"shape": each.shape, "dtype": each.dtype.value} for each in program.inputs],
        "steps": list(map(_encoded_step, program.instructions[program.input_count :])),
        "outputs": program.outputs,
        "checks": [
            {"error": error, "message": message, "failed": failed, "details": details}
            for (error, message), failed, details in program.checks
        ],
        "updates": [{"input": slot, "value": at} for slot, at in program.updates],
        "steady": program.steady,
    }


def _encoded_step(step: Instruction) -> dict[str, Any]:
    op, operands, shape, dtype, attr = step
    kind, fields = _ATTRIBUTES.get(op, (None, {}))
    values = () if attr is None else attr if kind else [attr]
    named = zip(fields, (v.name.lower() if isinstance(v, Op) else v for v in values), strict=True)
    return {
        "op": op.name.lower(),
        "of": operands,
        "shape": shape,
        "dtype": dtype.value,
        **dict(named),
    }


def decoded(data: Field) -> Program:
    """Raises FormatError unless tracing could have given the program."""
    count = sum(1 for part in ("inputs", "steps") for _ in data[part])
    data.require(count <= MOST_NODES, f"a graph of at most {MOST_NODES:,} nodes")
    nodes = [build.placeholder(at, *_form(each)) for at, each in enumerate(data["inputs"])]
    steps = [Instruction(Op.INPUT, (), node.shape, node.dtype, node.attr) for node in nodes]
    input_count = len(nodes)
    for number, each in enumerate(data["steps"]):
        step = _decoded_step(each, len(nodes))
        operands = tuple(nodes[at] for at in step.operands)
        if not is_sound(step, operands):
            given = ", ".join(form(node.shape, node.dtype) for node in operands)
            raise FormatError(
                f"in step {number}, {step.op.name.lower()}({given}) does not give "
                f"{form(step.shape, step.dtype)} with the attributes that it has"
            )
        steps.append(step)
        nodes.append(Node(step.op, operands, step.shape, step.dtype, step.attr))
    turns = [step.attr.parameters[-1] for step in steps if is_collective(step.attr)]
    data["steps"].require(turns == list(range(len(turns))), "steps whose collectives are in turn")
    return Program(
        tuple(steps),
        input_count,
        data["outputs"].integers(0, len(nodes) - 1),
        tuple(_decoded_check(each, nodes) for each in data["checks"]),
        tuple(_decoded_update(each, nodes, input_count) for each in data["updates"]),
        data["steady"].integers(0, input_count - 1),
    )


def _form(data: Field) -> tuple[Shape, DType]:
    shape, dtype = data["shape"].integers(), data["dtype"].one_of(_DTYPES)
    try:
        require_form(shape, dtype)
    except ShapeError:
        data["shape"].require(False, "a shape within zyxc's limits")
    return shape, dtype


def _decoded_step(data: Field, position: int) -> Instruction:
    op = data["op"].one_of(_OPS)
    kind, fields = _ATTRIBUTES.get(op, (None, {}))
    values = [read(data[name]) for name, read in fields.items()]
    attr = kind(*values) if kind else next(iter(values), None)
    return Instruction(op, data["of"].integers(0, position - 1), *_form(data), attr)


def _decoded_check(data: Field, nodes: list[Node]) -> Check:
    failed = data["failed"].integer(0, len(nodes) - 1)
    details = data["details"].integers(0, len(nodes) - 1)
    are_scalars = not any(nodes[at].shape for at in (failed, *details))
    data.require(are_scalars and nodes[failed].dtype is DType.Bool, "a check of a Bool scalar")
    error = data["error"].one_of({name: name for name in ERRORS})
    return Check(Failure(error, data["message"].text()), failed, details)


def _decoded_update(data: Field, nodes: list[Node], input_count: int) -> tuple[int, int]:
    slot, at = data["input"].integer(0, input_count - 1), data["value"].integer(0, len(nodes) - 1)
    is_alike = (nodes[slot].shape, nodes[slot].dtype) == (nodes[at].shape, nodes[at].dtype)
    data.require(is_alike, "an update that keeps its input's shape and dtype")
    return slot, at
