"""Programs as JSON. Saved files use these names, so a name may be added but never changed."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field, structs

from zyxc.errors import FormatError, ZyxcError
from zyxc.graph import build, ops
from zyxc.graph.checks import ERRORS
from zyxc.graph.dtypes import DType
from zyxc.graph.host.collectives import ALL_REDUCE, is_collective
from zyxc.graph.host.routines import ROUTINES
from zyxc.graph.limits import MAX_AXES, MAX_BYTES, MAX_NODES, require_valid_type
from zyxc.graph.node import Node, type_text
from zyxc.graph.ops import MARKERS, Failure, Op
from zyxc.graph.program import Check, Control, Instruction, Program
from zyxc.graph.saved.sizes import Polynomial, SavedDim, SavedGuard, SizeDecoder, SizeEncoder
from zyxc.graph.saved.verifier import is_well_formed
from zyxc.graph.sizes.binding import require_general
from zyxc.graph.sizes.padding import padded
from zyxc.serialization import Count, Text

_OPS = {op.name.lower(): op for op in Op if op not in {Op.DATA, Op.INPUT, *MARKERS}}
# An op's attribute is stored as one field of its step, or as the fields of a named tuple.
_FIELDS = {
    Op.CONSTANT: "bits",
    Op.IOTA: "axis",
    Op.PERMUTE: "order",
    Op.CONCAT: "axis",
    Op.GATHER: "axis",
    Op.RESULT: "position",
}
_MAY_VARY = ("bits", "start", "before", "step")
_TUPLES: dict[Op, Any] = {
    Op.SLICE: ops.Slice,
    Op.PAD: ops.Pad,
    Op.WINDOW: ops.Window,
    Op.REDUCE: ops.Reduction,
    Op.SCAN: ops.Scan,
    Op.CONTRACT: ops.Contraction,
    Op.SCATTER: ops.Scatter,
    Op.CALL: ops.Call,
}

_OpName: Any = Literal[*_OPS]
_RoutineName: Any = Literal[*ROUTINES, ALL_REDUCE]
_ErrorName: Any = Literal[*ERRORS]
_Axis = Annotated[int, Meta(ge=0, le=MAX_AXES)]
_Label = Annotated[int, Meta(ge=-MAX_AXES, le=MAX_AXES)]
_Distance = Annotated[int, Meta(ge=-MAX_BYTES, le=MAX_BYTES)]
_UInt32 = Annotated[int, Meta(ge=0, le=2**32 - 1)]


class _Value(Struct):
    shape: tuple[Count | Polynomial, ...]
    dtype: DType

    def __post_init__(self) -> None:
        fixed = tuple(size if isinstance(size, int) else 1 for size in self.shape)
        require_valid_type(fixed, self.dtype)  # msgspec adds the JSON path to its error.


class _Step(_Value):
    op: _OpName
    of: tuple[Count, ...]
    bits: int | Polynomial | UnsetType = UNSET  # The verifier bounds this and `fill` by the dtype.
    fill: int | UnsetType = UNSET
    axis: _Axis | UnsetType = UNSET
    axes: tuple[_Axis, ...] | UnsetType = UNSET
    order: tuple[_Axis, ...] | UnsetType = UNSET
    start: _Distance | Polynomial | UnsetType = UNSET
    before: _Distance | Polynomial | UnsetType = UNSET
    step: _Distance | Polynomial | UnsetType = UNSET
    dilation: _Distance | UnsetType = UNSET
    combine: _OpName | UnsetType | None = UNSET
    left: tuple[_Label, ...] | UnsetType = UNSET
    right: tuple[_Label, ...] | UnsetType = UNSET
    routine: _RoutineName | UnsetType = UNSET
    parameters: tuple[_UInt32, ...] | UnsetType = UNSET
    position: Count | UnsetType = UNSET
    control: "_Control | UnsetType" = UNSET


class _Control(Struct):
    kind: Literal["scan", "while", "cond"]
    bodies: "list[SavedProgram]"
    length: Annotated[int, Meta(ge=1, le=MAX_BYTES)] | Polynomial
    sequence_count: Count
    reverse: bool


class _Check(Struct):
    error: _ErrorName
    message: Text
    failed: Count
    details: tuple[Count, ...]


class _Update(Struct):
    input: Count
    value: Count


class SavedProgram(Struct):
    """Values are numbered from zero, the inputs first and then the steps."""

    inputs: list[_Value]
    steps: list[_Step]
    outputs: tuple[Count, ...]
    checks: list[_Check]
    updates: list[_Update]
    invariant: tuple[Count, ...] = field(name="steady")
    # Only a whole program has these. Its bodies share them.
    dims: list[SavedDim] | UnsetType = UNSET
    guards: list[SavedGuard] | UnsetType = UNSET


def encoded(program: Program) -> SavedProgram:
    sizes = SizeEncoder()
    saved = _encoded(program, sizes)
    if sizes.dims:
        saved.guards = list(map(sizes.guard, program.guards))
        saved.dims = sizes.dims
    return saved


def _encoded(program: Program, sizes: SizeEncoder) -> SavedProgram:
    return SavedProgram(
        [_Value(tuple(map(sizes, each.shape)), each.dtype) for each in program.inputs],
        [_encoded_step(each, sizes) for each in program.instructions[program.input_count :]],
        program.outputs,
        [_Check(*failure, failed, details) for failure, failed, details in program.checks],
        [_Update(*update) for update in program.updates],
        program.invariant,
    )


def _encoded_step(step: Instruction, sizes: SizeEncoder) -> _Step:
    op, operands, shape, dtype, attr = step
    named = attr._asdict() if op in _TUPLES else {_FIELDS[op]: attr} if op in _FIELDS else {}
    if op is Op.CONTROL:
        bodies = [_encoded(body, sizes) for body in attr.bodies]
        named["control"] = _Control(**vars(attr) | {"bodies": bodies, "length": sizes(attr.length)})
    named |= {name: sizes(named[name]) for name in _MAY_VARY if name in named}
    if named.get("combine"):
        named["combine"] = attr.combine.name.lower()
    return _Step(tuple(map(sizes, shape)), dtype, op.name.lower(), operands, **named)


def decoded(saved: SavedProgram) -> Program:
    """Raises FormatError unless tracing could have given the program."""
    sizes = SizeDecoder(saved.dims or ())
    if not saved.dims:
        return _decoded(saved, sizes)
    try:
        program = replace(_decoded(saved, sizes), guards=sizes.guards(saved.guards or ()))
        require_general(program)
        # Steps are verified for the Dims' examples. What is compiled must be sound at any size.
        decoded(encoded(padded(program).program))
    except FormatError:
        raise
    except (
        ZyxcError,
        ArithmeticError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise FormatError(f"its sizes cannot vary as it says ({error})") from None
    return program


def _decoded(saved: SavedProgram, sizes: SizeDecoder) -> Program:
    count, input_count = len(saved.inputs) + len(saved.steps), len(saved.inputs)
    _require(count <= MAX_NODES, "program", f"a graph of at most {MAX_NODES:,} nodes")
    nodes = [
        build.placeholder(at, sizes.shape(each.shape), each.dtype)
        for at, each in enumerate(saved.inputs)
    ]
    steps = [Instruction(Op.INPUT, (), node.shape, node.dtype, node.attr) for node in nodes]
    for number, each in enumerate(saved.steps):
        shape, attr = sizes.shape(each.shape), _attribute(each, number, sizes)
        step = Instruction(_OPS[each.op], each.of, shape, each.dtype, attr)
        operands = _values(nodes, each.of, f"steps[{number}].of", step.op is Op.RESULT)
        if not is_well_formed(step, operands):
            given = ", ".join(type_text(node.shape, node.dtype) for node in operands)
            raise FormatError(
                f"in step {number}, {each.op}({given}) does not give "
                f"{type_text(step.shape, step.dtype)} with the attributes that it has"
            )
        steps.append(step)
        nodes.append(Node(step.op, operands, step.shape, step.dtype, step.attr))
    order = [step.attr.parameters[-1] for step in steps if is_collective(step.attr)]
    _require(order == list(range(len(order))), "steps", "in the order of their collectives")
    _check_references(saved, nodes)
    checks = tuple(Check(Failure(c.error, c.message), c.failed, c.details) for c in saved.checks)
    updates = tuple((update.input, update.value) for update in saved.updates)
    return Program(tuple(steps), input_count, saved.outputs, checks, updates, saved.invariant)


def _attribute(step: _Step, number: int, sizes: SizeDecoder) -> Any:
    op = _OPS[step.op]
    if op is Op.CONTROL and step.control is not UNSET:
        fields: dict[str, Any] = structs.asdict(step.control)
        fields["bodies"] = tuple(_decoded(body, sizes) for body in step.control.bodies)
        (fields["length"],) = sizes.shape([step.control.length])
        return Control(**fields)
    names = _TUPLES[op]._fields if op in _TUPLES else [_FIELDS[op]] if op in _FIELDS else []
    named = {name: getattr(step, name) for name in names}
    for name, value in named.items():
        _require(value is not UNSET, f"steps[{number}].{name}", "given")
    named |= {name: sizes(named[name]) for name in _MAY_VARY if name in named}
    if named.get("combine"):
        named["combine"] = _OPS[named["combine"]]
    return _TUPLES[op](**named) if op in _TUPLES else next(iter(named.values()), None)


def _check_references(saved: SavedProgram, nodes: list[Node]) -> None:
    inputs = nodes[: len(saved.inputs)]
    _values(nodes, saved.outputs, "outputs")
    _values(inputs, saved.invariant, "steady")
    for number, check in enumerate(saved.checks):
        where = f"checks[{number}]"
        values = _values(nodes, (check.failed, *check.details), where)
        are_scalars = not any(value.shape for value in values)
        _require(are_scalars and values[0].dtype is DType.Bool, where, "a check of a Bool scalar")
    for number, update in enumerate(saved.updates):
        where = f"updates[{number}]"
        (old,) = _values(inputs, (update.input,), f"{where}.input")
        (new,) = _values(nodes, (update.value,), f"{where}.value")
        is_same_type = (old.shape, old.dtype) == (new.shape, new.dtype)
        _require(is_same_type, where, "an update that keeps its input's shape and dtype")


def _values(
    nodes: list[Node], numbers: tuple[int, ...], where: str, is_control: bool = False
) -> tuple[Node, ...]:
    _require(max(numbers, default=-1) < len(nodes), where, f"among the first {len(nodes)} values")
    fits = all((nodes[at].op is Op.CONTROL) == is_control for at in numbers)
    _require(fits, where, "a loop or a branch" if is_control else "values")
    return tuple(nodes[at] for at in numbers)


def _require(holds: bool, where: str, rule: str) -> None:
    if not holds:
        raise FormatError(f"{where} must be {rule}")
