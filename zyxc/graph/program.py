"""A closed computation in canonical form: what is planned, cached and run."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple

from zyxc.graph import build
from zyxc.graph.collectives import in_turn, is_collective
from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.inline import Inline
from zyxc.graph.node import Node, Shape, ancestors, form
from zyxc.graph.ops import MARKERS, Failure, Op
from zyxc.graph.origin import Origin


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


@dataclass(frozen=True)
class Program:
    """Instructions in the order they were traced, inputs first, with no repeats and no markers.

    Programs are equal when their structure is, whatever data they were traced on.
    """

    instructions: tuple[Instruction, ...]
    input_count: int
    outputs: tuple[int, ...]
    checks: tuple[Check, ...] = ()
    # (input slot, instruction): that value replaces the input, in its own memory.
    updates: tuple[tuple[int, int], ...] = ()
    # Slots of inputs that seldom change, so that work on them alone is worth keeping.
    steady: tuple[int, ...] = ()
    # (instruction, the user's line). They are no part of the structure, or of any key.
    origins: tuple[tuple[int, Origin], ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def capture(
        cls,
        inputs: Sequence[Node],
        outputs: Iterable[Node],
        updates: Mapping[Node, Node] | None = None,
        steady: Iterable[Node] = (),
        between: Iterable[Node] | None = None,
        origins: Iterable[tuple[Node, Origin]] = (),
        collectives: Iterable[Node] = (),
    ) -> Program:
        """The program that computes `outputs` and `updates` from any nodes as `inputs`.

        It also runs `collectives`, whether or not anything reads them. A caller that already has
        the nodes `between` all those and the inputs, oldest first, saves a walk.
        """
        outputs, updates = list(outputs), updates or {}
        slots = {node: slot for slot, node in enumerate(inputs)}
        if between is None:
            walked = ancestors([*outputs, *updates.values(), *collectives], slots.__contains__)
            between = itertools.filterfalse(slots.__contains__, walked)
        positions = dict(slots)
        # Plain tuples hash like Instructions, and are quicker to make for the repeats.
        numbered: dict[tuple[Any, ...], int] = {
            (Op.INPUT, (), node.shape, node.dtype, slot): slot for slot, node in enumerate(inputs)
        }
        checks: dict[Check, None] = {}
        call, turns = Op.CALL, itertools.count()
        for node in between:
            op, sources, attr = node.op, node.inputs, node.attr
            if op in MARKERS:
                positions[node] = positions[sources[0]]
                if op is Op.CHECK:
                    _, failed, *details = (positions[source] for source in sources)
                    checks[Check(attr, failed, tuple(details))] = None
                continue
            # A loop that opens a tape each step spends its time here, so the usual cases are apart.
            operands: tuple[int, ...]
            if len(sources) == 2:
                operands = positions[sources[0]], positions[sources[1]]
            elif len(sources) == 1:
                operands = (positions[sources[0]],)
            else:
                assert op is not Op.DATA, "every DATA node must be an input"
                operands = tuple([positions[source] for source in sources]) if sources else ()
            if op is call and is_collective(attr):
                attr = in_turn(attr, next(turns))
            key = (op, operands, node.shape, node.dtype, attr)
            positions[node] = numbered.setdefault(key, len(numbered))
        program = cls(
            tuple(map(_instruction, numbered)),
            len(inputs),
            tuple(positions[node] for node in outputs),
            tuple(checks),
            tuple((slots[old], positions[new]) for old, new in updates.items()),
            tuple(sorted(slots[node] for node in steady)),
            tuple((positions[node], origin) for node, origin in origins),
        )
        attributes = map(itemgetter(-1), numbered)
        return _inlined(program) if Inline in map(type, attributes) else program

    def __hash__(self) -> int:
        """By a sample, since a loop looks up its whole step every time."""
        return hash((self.outputs, self.instructions[:: 1 + len(self.instructions) // 32]))

    @property
    def inputs(self) -> tuple[Instruction, ...]:
        return self.instructions[: self.input_count]

    @property
    def results(self) -> list[int]:
        """Every instruction whose value leaves the program: outputs, updates, checks, buckets."""
        checked = [at for check in self.checks for at in (check.failed, *check.details)]
        return [*self.outputs, *(at for _, at in self.updates), *checked, *self.collectives]

    @functools.cached_property
    def collectives(self) -> list[int]:
        return [at for at, step in enumerate(self.instructions) if is_collective(step.attr)]

    @functools.cached_property
    def digest(self) -> str:
        """A name for this structure that is the same in every process."""
        return hashlib.sha256(str(self).encode()).hexdigest()

    def nodes(self, inputs: Sequence[Node] = ()) -> list[Node]:
        """A node for each instruction, new but for any `inputs` that are given.

        Empty values are constants that nothing reads.
        """
        nodes = list(inputs)
        for op, operands, shape, dtype, attr in self.instructions[len(nodes) :]:
            node = Node(op, tuple([nodes[at] for at in operands]), shape, dtype, attr)
            nodes.append(node if op is Op.INPUT else build.without_empty_operands(node))
        return nodes

    def __str__(self) -> str:
        lines = []
        for at, (op, operands, shape, dtype, attr) in enumerate(self.instructions):
            given = ", ".join([*(f"%{operand}" for operand in operands), *_words(op, dtype, attr)])
            lines.append(f"%{at}: {form(shape, dtype)} = {op.name.lower()}({given})")
        lines += [f"steady %{slot}" for slot in self.steady]
        lines += [f"check %{c.failed} {c.details} {tuple(c.failure)}" for c in self.checks]
        lines += [f"update %{slot} to %{at}" for slot, at in self.updates]
        return "\n".join([*lines, "return " + ", ".join(f"%{at}" for at in self.outputs)])


def _inlined(program: Program) -> Program:
    flat, added = _flattened(program)
    origins = tuple((new, origin) for at, origin in program.origins for new in added[at])
    return replace(flat, origins=origins) if origins else flat


@functools.lru_cache(maxsize=8)
def _flattened(program: Program) -> tuple[Program, list[range]]:
    """`program` with each Inline spelled out, and the instructions that each of its own became."""
    numbered: dict[tuple[Any, ...], int] = {}

    def place(step: Instruction | Node, inner: list[int]) -> int:
        if not isinstance(attr := step.attr, Inline):
            key = step.op, tuple(inner), step.shape, step.dtype, attr
            return numbered.setdefault(key, len(numbered))
        places = dict(zip(attr.inputs, inner, strict=True))
        for node in attr.steps:
            sources = [places[source] for source in node.inputs]
            is_marker = node.op in MARKERS
            places[node] = sources[0] if is_marker else place(node, sources)
        return places[attr.result]

    moved, added = list[int](), []
    for step in program.instructions:
        count = len(numbered)
        moved.append(place(step, [moved[at] for at in step.operands]))
        added.append(range(count, len(numbered)))
    flat = replace(
        program,
        instructions=tuple(map(_instruction, numbered)),
        outputs=tuple(moved[at] for at in program.outputs),
        checks=tuple(
            Check(failure, moved[failed], tuple(moved[at] for at in details))
            for failure, failed, details in program.checks
        ),
        updates=tuple((slot, moved[at]) for slot, at in program.updates),
        origins=(),
    )
    return flat, added


def _words(op: Op, dtype: DType, attr: Any) -> list[str]:
    if op is Op.CONSTANT:
        value = from_bits(attr, dtype)
        return [hex(attr) if value != value else str(value.item())]
    if hasattr(attr, "_fields"):
        return [
            f"{name}={part.name.lower() if isinstance(part, Op) else part}"
            for name, part in attr._asdict().items()
        ]
    return [] if attr is None else [str(attr)]
