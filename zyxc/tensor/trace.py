"""Closing a recording: sorting the tensors that it touched into inputs, state and settings."""

from __future__ import annotations

import linecache
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from zyxc.errors import TapeError, ZyxcWarning
from zyxc.graph import build
from zyxc.graph.inline import spelled_out
from zyxc.graph.node import Node, ancestors, form
from zyxc.graph.origin import Origin
from zyxc.graph.program import Program
from zyxc.tensor.handle import view_of
from zyxc.tensor.random import is_draw_count
from zyxc.tensor.recording import Cell, Read, Recording


@dataclass
class Trace:
    """A recorded computation over placeholders: the inputs, then `state`, then `held`."""

    placeholders: list[Node]
    # The outputs, then a value for each of `written`, then one for each of `state`.
    results: list[Node]
    state: list[Cell]  # read and assigned
    held: list[Cell]  # only read
    written: list[Cell]  # assigned, but never read at the value that a replay left
    restarted: list[Cell]  # those of `written` that look like state, but were made on the tape
    looked_at: list[Cell]  # those whose values Python saw
    device: str | None
    origins: Sequence[tuple[Node, Origin]] = field(default=(), kw_only=True)
    # For each of `written`, the slot of the input that has its old value, if it is an input.
    replaced: Sequence[int | None] = field(default=(), kw_only=True)
    # The last output is no caller's: it says that F16 overflowed, and so nothing was assigned.
    may_skip: bool = field(default=False, kw_only=True)
    collectives: Sequence[Node] = field(default=(), kw_only=True)  # read by a result or not
    # A parameter or a buffer was made from a value that the next call would not share.
    holds_once: bool = field(default=False, kw_only=True)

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
        steady = self.placeholders[first_held:]
        outputs = self.results[:first_update]
        return Program.capture(
            self.placeholders,
            outputs,
            updates,
            steady,
            origins=self.origins,
            collectives=self.collectives,
        )

    def warn_of_local_state(self) -> None:
        for cell in self.restarted:
            warnings.warn(
                f"a tensor {form(cell._node.shape, cell._node.dtype)} was made on the tape and "
                "then updated, so each replay makes it anew. To carry it from one replay to the "
                "next, make it before the tape opens or pass it to tape.add().",
                ZyxcWarning,
                stacklevel=3,
            )


def close(
    recording: Recording, outputs: Sequence[Cell], inputs: Sequence[Cell], given: Sequence[Cell]
) -> Trace:
    """The trace from `inputs` to `outputs`. Assigned tensors among `given` are state."""
    if any(map(recording.missed, outputs)):
        raise TapeError(
            "freeze: an output was computed after the tape ended; "
            "compute it inside the `with` block"
        )
    if len(set(map(id, inputs))) < len(inputs):
        raise TapeError("freeze: a tensor is listed twice in `inputs`; give each input once")
    for cell in (*inputs, *outputs):
        if not recording.values_of(cell):
            recording.enter(cell, cell._node)
    input_nodes = dict.fromkeys(recording.values_of(cell)[0] for cell in inputs)
    output_nodes = [_final(recording, cell) for cell in outputs]

    state: dict[Node, Cell] = {}
    local: dict[Node, Cell] = {}
    kept = set(map(id, given))
    for seen, cell in recording.assigned().items():
        persists = cell._born < recording.start or id(cell) in kept
        (state if persists and seen not in input_nodes else local)[seen] = cell

    varying = {*input_nodes, *state}

    def leaves_of(roots: list[Node]) -> list[Node]:
        def is_leaf(node: Node) -> bool:
            return node in varying or recording.is_boundary(node)

        return list(filter(is_leaf, ancestors(roots, is_leaf)))

    entered = {node: cell for node, cell in recording.entered().items() if node not in local}
    looked_at, holds_once = [], False
    for read in recording.reads:
        sources = leaves_of([read.node])
        if changing := varying.intersection(sources):
            # A layer that is built on the tape draws its weights once, and jit can trace again.
            is_drawn = all(is_draw_count(state.get(source)) for source in changing)
            if not (read.is_copy and (is_drawn or recording.returned is not None)):
                raise _unrepeatable(read)
            holds_once = True
        looked_at += [entered[source] for source in sources if source in entered]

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
    stand_ins = dict(zip(leaves, placeholders, strict=True))
    recording.lines.note_freeze()
    history = [node for node in ancestors(roots, stand_ins.__contains__) if node not in stand_ins]
    origins = dict(recording.lines.origins(history))
    copies, parts = spelled_out(history, stand_ins)
    return Trace(
        placeholders=placeholders,
        results=[copies[node] for node in results],
        state=list(state.values()),
        held=[entered[leaf] if leaf in entered else view_of(leaf) for leaf in held],
        written=list(local.values()),
        restarted=[
            cell
            for seen, cell in local.items()
            if id(cell) not in returned
            and seen in ancestors([_final(recording, cell)], recording.is_boundary)
        ],
        looked_at=looked_at,
        holds_once=holds_once,
        device=next((node.device for node in results if node.device), None),
        origins=[(part, origins[whole]) for part, whole in parts if whole in origins],
        collectives=[copies[node] for node in recording.collectives],
        replaced=[stand_ins[seen].attr if seen in input_nodes else None for seen in local],
    )


def _unrepeatable(read: Read) -> TapeError:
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
