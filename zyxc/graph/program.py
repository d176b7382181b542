"""`Program`: a graph in canonical SSA form, which is what is planned, cached and run."""

from __future__ import annotations

import functools
import hashlib
import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from zyxc.errors import TapeError
from zyxc.graph import build
from zyxc.graph.control import Body, Cond, Loop, results_by_control, stacked_values
from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.host.collectives import is_collective, with_sequence_number
from zyxc.graph.inline import Inline, inlined
from zyxc.graph.node import Node, Shape, TensorType, ancestors, type_text
from zyxc.graph.ops import MARKERS, OPAQUE, Callee, CallResult, Failure, Op
from zyxc.graph.sizes.masks import Limits
from zyxc.graph.sizes.symbols import Guard, Size, Symbol, symbols_in

_NO_VALUE = (
    "a tensor traced inside scan, while_loop, cond, vmap or a custom gradient has no value "
    "of its own, so Python cannot read it or keep it; return it from the function, and branch with "
    "zyxc.cond or Tensor.where"
)


class Origin(NamedTuple):
    """Where in the user's source an operation came from."""

    file: str
    line: int
    function: str
    text: str  # of the line, as it was when it was traced
    start: int  # the characters of `text` that made the operation
    end: int
    is_gradient: bool = False  # The operation is part of the gradient of what the line made.

    @property
    def place(self) -> str:
        file = repr(PurePath(self.file).name)[1:-1]  # with control characters escaped
        return f"{'gradient of ' if self.is_gradient else ''}{file}:{self.line}"


class Instruction(NamedTuple):
    """A node as plain data. Operands are positions of earlier instructions."""

    op: Op
    operands: tuple[int, ...]
    shape: Shape
    dtype: DType
    attr: Any


_instruction: Callable[[tuple[Any, ...]], Instruction] = functools.partial(
    tuple.__new__, Instruction
)


class Check(NamedTuple):
    """Raises `failure` with the scalars at `details` if the scalar at `failed` is true."""

    failure: Failure
    failed: int
    details: tuple[int, ...]

    def renumbered(self, moved: Sequence[int] | Mapping[int, int]) -> Check:
        return Check(self.failure, moved[self.failed], tuple(moved[at] for at in self.details))


class CallSite(NamedTuple):
    """The instruction at `value` is output `position` of a pattern's reference on `inputs`."""

    callee: Callee
    inputs: tuple[int, ...]
    position: int
    value: int

    def renumbered(self, moved: Sequence[int]) -> CallSite:
        return self._replace(inputs=tuple(moved[at] for at in self.inputs), value=moved[self.value])


@dataclass(frozen=True, repr=False)
class Control:
    """A loop or a branch. The inputs of each body are the instruction's operands, in order.

    A loop's operands are its carries, which the body updates, then its sequences, of which the body
    gets one element, then constants. Its results are the last carries, then the body's outputs,
    stacked. A `while` runs as long as its first carry is true. A `cond` runs its first body if its
    first operand is true, else its second, and gives that body's outputs. Only the planner
    makes an `external`, which has no body.
    """

    kind: Literal["scan", "while", "cond", "external"]
    bodies: tuple[Program, ...]
    length: int = 1
    sequence_count: int = 0
    reverse: bool = False

    @property
    def carry_count(self) -> int:
        return len(self.bodies[0].updates)

    @property
    def result_types(self) -> list[TensorType]:
        body, leading = self.bodies[0], (self.length,) if self.kind == "scan" else ()
        carries = (TensorType(x.shape, x.dtype) for x in body.inputs[: self.carry_count])
        outputs = (body.instructions[at] for at in body.outputs)
        return [*carries, *(TensorType((*leading, *x.shape), x.dtype) for x in outputs)]

    @property
    def title(self) -> str:
        if self.kind != "scan":
            return self.kind
        return f"{'reverse ' if self.reverse else ''}scan of {self.length}"

    def __repr__(self) -> str:
        return f"{self.title} {self.sequence_count} {[body.digest for body in self.bodies]}"


@dataclass(frozen=True)
class Program:
    """Instructions in trace order, inputs first, after CSE and with no markers.

    Programs are equal when their structure is, whatever data they were traced on.
    """

    instructions: tuple[Instruction, ...]
    input_count: int
    outputs: tuple[int, ...]
    checks: tuple[Check, ...] = ()
    # (input slot, instruction): that value overwrites the input in place.
    updates: tuple[tuple[int, int], ...] = ()
    # Slots of inputs that seldom change, such as weights. Work on them alone is done in a prepack.
    invariant: tuple[int, ...] = ()
    # (instruction, the user's line). They are no part of the structure, or of any key.
    origins: tuple[tuple[int, Origin], ...] = field(default=(), compare=False, repr=False)
    call_sites: tuple[CallSite, ...] = ()
    guards: tuple[Guard, ...] = field(default=(), compare=False, repr=False)  # on its symbols
    # In a padded program: (input slot, upper bound) for each size that its masks read, and
    # (instruction, limits) for each result of which only a part is used.
    sizes: tuple[tuple[int, int], ...] = ()
    live: tuple[tuple[int, Limits], ...] = ()

    @classmethod
    def capture(
        cls,
        inputs: Sequence[Node],
        outputs: Iterable[Node],
        updates: Mapping[Node, Node] | None = None,
        invariant: Iterable[Node] = (),
        between: Sequence[Node] | None = None,
        origins: Iterable[tuple[Node, Origin]] = (),
        collectives: Iterable[Node] = (),
    ) -> Program:
        """The program that computes `outputs` and `updates` from any nodes as `inputs`.

        It also runs `collectives`, whether or not anything reads them. A caller that already has
        the nodes `between` all those and the inputs, in topological order, saves a traversal.
        """
        outputs, updates = list(outputs), updates or {}
        slots = {node: slot for slot, node in enumerate(inputs)}
        if between is None:
            walked = ancestors([*outputs, *updates.values(), *collectives], slots.__contains__)
            between = list(itertools.filterfalse(slots.__contains__, walked))
        positions = dict(slots)
        # Plain tuples hash like Instructions, and are quicker to make for the repeats.
        numbered: dict[tuple[Any, ...], int] = {
            (Op.INPUT, (), node.shape, node.dtype, slot): slot for slot, node in enumerate(inputs)
        }
        checks: dict[Check, None] = {}
        call_sites: dict[CallSite, None] = {}
        opaque, sequence = OPAQUE, itertools.count()
        results_of = functools.cache(lambda: results_by_control(between))
        renumbered: dict[Node, int] = {}  # the results of loops and branches
        for node in between:
            op, sources, attr = node.op, node.inputs, node.attr
            if op in MARKERS:
                positions[node] = positions[sources[0]]
                if op is Op.CHECK:
                    _, failed, *details = (positions[source] for source in sources)
                    checks[Check(attr, failed, tuple(details))] = None
                elif op is Op.CALL_SITE:
                    value, *given = (positions[source] for source in sources)
                    call_sites[CallSite(attr.callee, tuple(given), attr.position, value)] = None
                continue
            # Hot for a loop that opens a tape each step, so one and two operands have fast paths.
            operands: tuple[int, ...]
            if len(sources) == 2:
                operands = positions[sources[0]], positions[sources[1]]
            elif len(sources) == 1:
                operands = (positions[sources[0]],)
            else:
                assert op is not Op.DATA, "every DATA node must be an input"
                if op is Op.INPUT:
                    raise TapeError(_NO_VALUE)
                operands = tuple([positions[source] for source in sources]) if sources else ()
            if op in opaque:
                if isinstance(attr, Body):
                    attr, kept, numbers = _closed(attr, results_of().get(node, []))
                    operands = tuple(operands[at] for at in kept)
                    renumbered |= numbers
                elif is_collective(attr):
                    attr = with_sequence_number(attr, next(sequence))
                attr = renumbered.get(node, attr)
            key = (op, operands, node.shape, node.dtype, attr)
            positions[node] = numbered.setdefault(key, len(numbered))
        program = cls(
            tuple(map(_instruction, numbered)),
            len(inputs),
            tuple(positions[node] for node in outputs),
            tuple(checks),
            tuple((slots[old], positions[new]) for old, new in updates.items()),
            tuple(sorted(slots[node] for node in invariant)),
            tuple((positions[node], origin) for node, origin in origins),
            tuple(call_sites),
        )
        attributes = map(itemgetter(-1), numbered)
        return _inlined(program) if Inline in map(type, attributes) else program

    def rebuilt(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        updates: Mapping[Node, Node],
        invariant: Iterable[Node],
    ) -> Program:
        """`capture` that keeps this program's checks. `nodes` replace its instructions."""

        def marker(op: Op, sources: Sequence[int], attr: Any) -> Node:
            value = nodes[sources[0]]
            return Node(op, tuple(nodes[at] for at in sources), value.shape, value.dtype, attr)

        kept = [nodes[at] for at in (*self.controls_with_checks, *self.collectives)]
        kept += (marker(Op.CHECK, [x.failed, x.failed, *x.details], x.failure) for x in self.checks)
        for callee, given, position, at in self.call_sites:
            kept.append(
                marker(Op.CALL_SITE, [at, *given], CallResult(callee, position, lambda *_: {}))
            )
        roots = [*outputs, *kept]
        needed = set(ancestors([*roots, *updates.values()])) if self.origins else ()
        origins = [(nodes[at], origin) for at, origin in self.origins if nodes[at] in needed]
        program = Program.capture(inputs, roots, updates, invariant, origins=origins)
        return replace(program, outputs=program.outputs[: len(outputs)])

    def __hash__(self) -> int:
        """Hashes only a sample of the instructions, since a loop looks up its step every time."""
        return hash((self.outputs, self.instructions[:: 1 + len(self.instructions) // 32]))

    @property
    def inputs(self) -> tuple[Instruction, ...]:
        return self.instructions[: self.input_count]

    @property
    def results(self) -> list[int]:
        """Every instruction whose value leaves the program: outputs, updates, checks, buckets."""
        checked = [at for check in self.checks for at in (check.failed, *check.details)]
        checked += self.controls_with_checks
        return [*self.outputs, *(at for _, at in self.updates), *checked, *self.collectives]

    @functools.cached_property
    def controls_with_checks(self) -> list[int]:
        """These loops and branches run even if a rewrite leaves their results unused."""
        return [
            at
            for at, step in enumerate(self.instructions)
            if step.op is Op.CONTROL
            if any(body.checks or body.controls_with_checks for body in step.attr.bodies)
        ]

    @functools.cached_property
    def collectives(self) -> list[int]:
        return [at for at, step in enumerate(self.instructions) if is_collective(step.attr)]

    @functools.cached_property
    def controls(self) -> list[Control]:
        return [step.attr for step in self.instructions if step.op is Op.CONTROL]

    @property
    def calls_forced_pattern(self) -> bool:
        return any(site.callee.is_forced for each in self.with_bodies() for site in each.call_sites)

    @functools.cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        if not Size.is_in_use:
            return ()
        own = symbols_in([(step.shape, step.attr) for step in self.instructions])
        own |= symbols_in([control.length for control in self.controls])
        inner = (x for control in self.controls for body in control.bodies for x in body.symbols)
        return tuple(own | dict.fromkeys(inner))

    def with_bodies(self) -> Iterator[Program]:
        """This program, and the bodies of its loops and branches at any depth."""
        yield self
        for control in self.controls:
            for body in control.bodies:
                yield from body.with_bodies()

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the structure that is the same in every process."""
        return hashlib.sha256(str(self).encode()).hexdigest()

    def nodes(self, inputs: Sequence[Node] = ()) -> list[Node]:
        """A node for each instruction, using `inputs` for the first ones if given.

        Empty values become constants that nothing reads.
        """
        nodes = list(inputs)
        for op, operands, shape, dtype, attr in self.instructions[len(nodes) :]:
            node = Node(op, tuple([nodes[at] for at in operands]), shape, dtype, attr)
            nodes.append(node if op is Op.INPUT else build.without_empty_operands(node))
        return nodes

    def __str__(self) -> str:
        lines = []
        for at, (op, operands, shape, dtype, attr) in enumerate(self.instructions):
            given = ", ".join([*(f"%{x}" for x in operands), *_attribute_text(op, dtype, attr)])
            lines.append(f"%{at}: {type_text(shape, dtype)} = {op.name.lower()}({given})")
            for body in attr.bodies if op is Op.CONTROL else ():
                lines.append(textwrap.indent(str(body), "    "))
        lines += [f"steady %{slot}" for slot in self.invariant]
        lines += [f"size %{slot} up to {bound}" for slot, bound in self.sizes]
        lines += [f"live %{at} {list(map(tuple, limits))}" for at, limits in self.live]
        lines += [f"check %{c.failed} {c.details} {tuple(c.failure)}" for c in self.checks]
        lines += [f"call %{c.value} {c.position} {c.inputs} {c.callee}" for c in self.call_sites]
        lines += [f"update %{slot} to %{at}" for slot, at in self.updates]
        return "\n".join([*lines, "return " + ", ".join(f"%{at}" for at in self.outputs)])


def _closed(body: Body, results: Sequence[Node]) -> tuple[Control, list[int], dict[Node, int]]:
    """A traced loop or branch, with only what its RESULT nodes `results` need.

    Also the positions of the operands that it keeps, and each result's new position.
    """
    if isinstance(body, Loop):
        control, parameters, numbers = _closed_loop(body, results)
    else:
        assert isinstance(body, Cond)
        numbers = {at: n for n, at in enumerate(dict.fromkeys(each.attr for each in results))}
        branches = [[branch[at] for at in numbers] for branch in body.branches]
        used = _parameters_behind(body, [body.parameters[0], *itertools.chain(*branches)])
        parameters = [each for each in body.parameters if each in used]
        control = Control("cond", tuple(Program.capture(parameters, x) for x in branches))
    positions = {parameter: at for at, parameter in enumerate(body.parameters)}
    kept = [positions[parameter] for parameter in parameters]
    return control, kept, {each: numbers[each.attr] for each in results}


def _closed_loop(body: Loop, results: Sequence[Node]) -> tuple[Control, list[Node], dict[Any, int]]:
    outputs, updates = stacked_values(results), dict(zip(body.carries, body.updates, strict=True))
    used = {body.carries[each.attr] for each in results if isinstance(each.attr, int)}
    used |= _parameters_behind(body, [*outputs, *body.carries[: body.length is None]])
    while more := _parameters_behind(body, [updates[x] for x in used if x in updates]) - used:
        used |= more
    carries, elements, constants = (
        [x for x in group if x in used] for group in (body.carries, body.elements, body.constants)
    )
    parameters = [*carries, *elements, *constants]
    program = Program.capture(parameters, outputs, {x: updates[x] for x in carries}, constants)
    # A value and its markers are one instruction, which is stacked once.
    distinct = list(dict.fromkeys(program.outputs))
    numbers: dict[Any, int] = {body.carries.index(x): at for at, x in enumerate(carries)}
    for value, at in zip(outputs, program.outputs, strict=True):
        numbers[value] = len(carries) + distinct.index(at)
    bodies = (replace(program, outputs=tuple(distinct)),)
    if body.length is None:
        return Control("while", bodies), parameters, numbers
    return Control("scan", bodies, body.length, len(elements), body.reverse), parameters, numbers


def _parameters_behind(body: Body, roots: Iterable[Node]) -> set[Node]:
    parameters = set(body.parameters)
    return parameters.intersection(ancestors(roots, parameters.__contains__))


def _inlined(program: Program) -> Program:
    flat, added = _flattened(program)
    origins = tuple((new, origin) for at, origin in program.origins for new in added[at])
    return replace(flat, origins=origins) if origins else flat


@functools.lru_cache(maxsize=8)
def _flattened(program: Program) -> tuple[Program, list[range]]:
    """`program` with each Inline inlined, and the new instructions that each old one became."""
    numbered: dict[tuple[Any, ...], int] = {}

    def place(step: Instruction | Node, operands: tuple[int, ...]) -> int:
        key = step.op, operands, step.shape, step.dtype, step.attr
        return operands[0] if step.op in MARKERS else numbered.setdefault(key, len(numbered))

    moved, added = list[int](), []
    for step in program.instructions:
        count = len(numbered)
        moved.append(inlined(step, tuple([moved[at] for at in step.operands]), place))
        added.append(range(count, len(numbered)))
    flat = replace(
        program,
        instructions=tuple(map(_instruction, numbered)),
        outputs=tuple(moved[at] for at in program.outputs),
        checks=tuple(check.renumbered(moved) for check in program.checks),
        updates=tuple((slot, moved[at]) for slot, at in program.updates),
        origins=(),
        call_sites=tuple(site.renumbered(moved) for site in program.call_sites),
    )
    return flat, added


def _attribute_text(op: Op, dtype: DType, attr: Any) -> list[str]:
    if op is Op.CONSTANT and not isinstance(attr, Size):
        value = from_bits(attr, dtype)
        return [hex(attr) if value != value else str(value.item())]
    if op is Op.CONTROL:
        return [attr.title, *[f"sequences={attr.sequence_count}"][: attr.sequence_count]]
    if hasattr(attr, "_fields"):
        return [
            f"{name}={part.name.lower() if isinstance(part, Op) else part}"
            for name, part in attr._asdict().items()
        ]
    return [] if attr is None else [str(attr)]
