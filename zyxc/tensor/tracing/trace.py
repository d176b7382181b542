"""Turning a recording into a `Trace`: classifying its tensors as inputs, state or invariants."""

from __future__ import annotations

import linecache
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zyxc.errors import TapeError, ZyxcWarning
from zyxc.graph import build
from zyxc.graph.encoded import Encoded, decoding
from zyxc.graph.inline import inline_all
from zyxc.graph.node import Node, ancestors, type_text
from zyxc.graph.program import Origin, Program
from zyxc.graph.sizes.binding import guards_since
from zyxc.graph.sizes.symbols import Guard, Size, symbols_in
from zyxc.tensor.handle import Handle, view_of
from zyxc.tensor.ops.random import is_draw_count
from zyxc.tensor.tracing.recording import Cell, Read, Recording


@dataclass
class Trace:
    """A recorded computation over placeholders: the inputs, then `state`, then `held`."""

    placeholders: list[Node]
    # The outputs, then a value for each of `written`, then one for each of `state`.
    results: list[Node]
    state: list[Cell]  # read and assigned
    held: list[Cell]  # only read: the program's invariant inputs
    written: list[Cell]  # assigned, but not carried from one replay to the next
    local_state: list[Cell]  # those of `written` that look like state, but were made on the tape
    read_by_python: list[Cell]  # those whose values Python code read
    device: str | None
    origins: Sequence[tuple[Node, Origin]] = field(default=(), kw_only=True)
    # For each of `written`, the slot of the input that has its old value, if it is an input.
    written_slots: Sequence[int | None] = field(default=(), kw_only=True)
    # The last output is an internal flag: F16 overflowed, so the step's assigns were skipped.
    may_skip: bool = field(default=False, kw_only=True)
    collectives: Sequence[Node] = field(default=(), kw_only=True)  # read by a result or not
    # A parameter or a buffer was initialized from a value that differs on the next call.
    is_single_use: bool = field(default=False, kw_only=True)
    # The outputs that are of a subclass of Tensor, by position.
    output_classes: Mapping[int, Any] = field(default_factory=dict, kw_only=True)
    # It called all_reduce in a single-process job, where that records no collective.
    assumes_one_rank: bool = field(default=False, kw_only=True)
    guards: Sequence[Guard] = field(default=(), kw_only=True)  # on sizes that vary

    @property
    def input_count(self) -> int:
        return len(self.placeholders) - len(self.state) - len(self.held)

    @property
    def output_count(self) -> int:
        return len(self.results) - len(self.written) - len(self.state)

    def program(self) -> Program:
        first_held = self.input_count + len(self.state)
        first_update = len(self.results) - len(self.state)
        state = self.placeholders[self.input_count : first_held]
        updates = dict(zip(reversed(state), reversed(self.results[first_update:]), strict=True))
        invariant = self.placeholders[first_held:]
        outputs = self.results[:first_update]
        program = Program.capture(
            self.placeholders,
            outputs,
            updates,
            invariant,
            origins=self.origins,
            collectives=self.collectives,
        )
        return replace(program, guards=tuple(self.guards)) if self.guards else program

    def with_decoding(self, encodings: Sequence[Encoded | None]) -> Trace:
        """With their parts in place of the `held` tensors that have `encodings`."""
        plain = [None] * (len(self.placeholders) - len(self.held))
        placeholders, stand_ins = decoding(self.placeholders, [*plain, *encodings])
        given = dict(zip(self.placeholders, stand_ins, strict=True))
        nodes = (x for x in ancestors([*self.results, *self.collectives]) if x not in given)
        copies, _ = inline_all(nodes, given)
        held: list[Cell] = []
        for cell, encoded in zip(self.held, encodings, strict=True):
            held += (view_of(build.data(x)) for x in encoded.parts) if encoded else [cell]
        return replace(
            self,
            placeholders=placeholders,
            held=held,
            results=[copies[node] for node in self.results],
            collectives=[copies[node] for node in self.collectives],
            origins=[(copies[node], origin) for node, origin in self.origins if node in copies],
        )

    def warn_of_local_state(self) -> None:
        for cell in self.local_state:
            warnings.warn(
                f"a tensor {type_text(cell._node.shape, cell._node.dtype)} was made on the tape "
                "and then updated, so each replay makes it anew. To carry it from one replay to "
                "the next, make it before the tape opens or pass it to tape.add().",
                ZyxcWarning,
                stacklevel=3,
            )


def build_trace(
    recording: Recording, outputs: Sequence[Cell], inputs: Sequence[Cell], given: Sequence[Cell]
) -> Trace:
    """The trace from `inputs` to `outputs`. Assigned tensors among `given` are state."""
    if any(map(recording.is_after_end, outputs)):
        raise TapeError(
            "freeze: an output was computed after the tape ended; "
            "compute it inside the `with` block"
        )
    if len(set(map(id, inputs))) < len(inputs):
        raise TapeError("freeze: a tensor is listed twice in `inputs`; give each input once")
    for cell in (*inputs, *outputs):
        if not recording.values_of(cell):
            recording.capture(cell, cell._node)
    input_nodes = dict.fromkeys(recording.values_of(cell)[0] for cell in inputs)
    output_nodes = [_final(recording, cell) for cell in outputs]

    state: dict[Node, Cell] = {}
    local: dict[Node, Cell] = {}
    kept = set(map(id, given))
    for first, cell in recording.assigned().items():
        persists = cell._created_at < recording.start or id(cell) in kept
        (state if persists and first not in input_nodes else local)[first] = cell

    varying = {*input_nodes, *state}

    def leaves_of(roots: list[Node]) -> list[Node]:
        def is_leaf(node: Node) -> bool:
            return node in varying or recording.is_boundary(node)

        return list(filter(is_leaf, ancestors(roots, is_leaf)))

    captured = {node: cell for node, cell in recording.captured().items() if node not in local}
    read_by_python, is_single_use = [], False
    for read in recording.reads:
        sources = leaves_of([read.node])
        if changing := varying.intersection(sources):
            # A layer that is built on the tape draws its weights once, and jit can trace again.
            is_drawn = all(is_draw_count(state.get(source)) for source in changing)
            if not (read.is_copy and (is_drawn or recording.watcher)):
                raise _read_error(read)
            is_single_use = True
            if is_drawn:
                continue
        read_by_python += [captured[source] for source in sources if source in captured]

    if recording.is_open and any(node.value is not None for node in recording.collectives):
        raise TapeError(
            "freeze: a result of all_reduce was read or printed on the tape, which took an "
            "exchange that a rank that did not read it knows nothing of. Make the value an "
            "output and read it after the replay"
        )

    assigned = [*local.values(), *state.values()]
    results = output_nodes + [_final(recording, cell) for cell in assigned]
    roots = [*results, *recording.collectives]
    held = [leaf for leaf in leaves_of(roots) if leaf not in varying]
    leaves = [*input_nodes, *state, *held]
    placeholders = [build.placeholder(at, n.shape, n.dtype) for at, n in enumerate(leaves)]
    returned = set(map(id, (*outputs, *inputs)))
    renamed = dict(zip(leaves, placeholders, strict=True))
    recording.lines.note_freeze()
    history = [node for node in ancestors(roots, renamed.__contains__) if node not in renamed]
    origins = dict(recording.lines.origins(history))
    shapes = [node.shape for node in (*leaves, *history)] if Size.is_in_use else []
    copies, parts = inline_all(history, renamed)
    return Trace(
        placeholders=placeholders,
        results=[copies[node] for node in results],
        state=list(state.values()),
        held=[captured[leaf] if leaf in captured else view_of(leaf) for leaf in held],
        written=list(local.values()),
        local_state=[
            cell
            for first, cell in local.items()
            if id(cell) not in returned
            and first in ancestors([_final(recording, cell)], recording.is_boundary)
        ],
        read_by_python=read_by_python,
        is_single_use=is_single_use,
        output_classes={
            at: type(c) for at, c in enumerate(outputs) if type(c) is not Handle._tensor_class
        },
        assumes_one_rank=recording.assumes_one_rank,
        guards=guards_since(symbols_in(shapes), recording.guards_began),
        device=next((node.device for node in results if node.device), None),
        origins=[(part, origins[whole]) for part, whole in parts if whole in origins],
        collectives=[copies[node] for node in recording.collectives],
        written_slots=[renamed[first].attr if first in input_nodes else None for first in local],
    )


def require_replayable(
    recording: Recording, trace: Trace, inputs: Sequence[Cell], given: Sequence[Cell]
) -> None:
    """Raise if replays would ignore an input, or fail to carry a module's state."""
    for owner, name, old in recording.rebound():
        new = vars(owner).get(name)
        if isinstance(new, Cell) and old in ancestors([new._node], recording.is_boundary):
            raise TapeError(
                f"freeze: {type(owner).__name__}.{name} was bound to a new tensor that is computed "
                f"from its old one, which no replay repeats; write self.{name}.assign(...)"
            )
    own = set(map(id, given))
    # A parameter may have been trained on the example input, and does not follow from it.
    data = [
        cell
        for cell in trace.held
        if 0 <= cell._created_at < recording.start and not cell._role and id(cell) not in own
    ]
    fresh = [cell._node for cell in data if cell._created_at == cell._node.serial]
    upstream = set(ancestors(fresh, build.is_detached)).difference(fresh)
    read = set(ancestors([*trace.results, *trace.collectives]))
    for slot, cell in enumerate(inputs):
        place = f"input {slot} ({type_text(cell._node.shape, cell._node.dtype)})"
        if cell._node in upstream:
            raise TapeError(
                f"freeze: the tape reads a tensor that was computed from {place} before the tape "
                "opened, so it would not follow that input; compute it on the tape, or detach() it"
            )
        if data and trace.placeholders[slot] not in read:
            raise TapeError(
                f"freeze: the tape never reads {place}, but does read data from before it opened, "
                "which cannot follow that input; compute that on the tape, or drop the input"
            )


def _read_error(read: Read) -> TapeError:
    fault = (
        "made a parameter or a buffer from a value that depends on an input or on assigned state, "
        "and a replay could not make it again. Make it before the tape opens, and assign() to it "
        "on the tape if it is to follow that value."
        if read.is_copy
        else "read a value that depends on an input or on assigned state, and a replay could not "
        "repeat what Python did with it. Make the value an output and read it after the replay, "
        "or branch with Tensor.where."
    )
    text = linecache.getline(read.file, read.line).strip()
    return TapeError(f"freeze: {read.file}:{read.line} {fault}\n    {text}".rstrip())


def _final(recording: Recording, cell: Cell) -> Node:
    return recording.values_of(cell)[-1]
