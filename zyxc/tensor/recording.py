"""What a tape notes while it is open: which tensors came in, were assigned, and were read."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from zyxc.graph import build
from zyxc.graph.node import Node, by_age, next_serial
from zyxc.graph.ops import Op
from zyxc.tensor.lines import Lines, user_frame

_DATA = Op.DATA


class Cell:
    """The mutable part of a tensor: the node that it points at now."""

    __slots__ = ("__weakref__", "_born", "_node")

    _node: Node
    _born: int  # a serial; a tape opened later treats this tensor as state when it assigns it


class Entry(NamedTuple):
    """A tensor whose value entered the tape from outside, as `node`."""

    cell: weakref.ref[Cell]
    node: Node


class Assignment(NamedTuple):
    """A tensor assigned on the tape, and where it pointed before that."""

    cell: weakref.ref[Cell]
    before: Node


class Read(NamedTuple):
    """A value that Python looked at, and may have branched on."""

    node: Node
    file: str
    line: int
    is_copy: bool  # It only became the first value of a parameter or a buffer.


class _Assumption(NamedTuple):
    """The value of an attribute. Its owner may be a module that is made and dropped on the tape."""

    owner: weakref.ref[object]
    value: object


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Recording] = []
        self.unsent: list[Node] = []  # collectives that are recorded and due, oldest first


thread = _Thread()
_alive: set[weakref.ref[Recording]] = set()


class Recording:
    """Nodes carry the computation. A recording adds only which tensor each boundary node was."""

    def __init__(self, *, needs_primitives: bool = False) -> None:
        self.needs_primitives = needs_primitives  # No op may be recorded as an Inline.
        self.start = next_serial()
        self.end = math.inf
        self.is_rolled_back = False
        self.lines = Lines()
        self.reads: list[Read] = []
        self.collectives: list[Node] = []
        # By the owner's id, the attribute's name, and whether it was set and not only read.
        self._assumptions: dict[tuple[int, str, bool], _Assumption] = {}
        # For jit: the tensor behind each stand-in by its id, and every tensor that an op returned.
        self.originals: dict[int, Cell] = {}
        self.returned: list[weakref.ref[Cell]] | None = None
        self._entries: dict[int, Entry] = {}
        self._older: list[Cell] = []
        self._boundary: set[Node] = set()
        self._assignments: dict[Node, Assignment] = {}  # by the tensor's first value on the tape
        self._past: dict[int, tuple[weakref.ref[Cell], dict[Node, None]]] = {}
        self._pauses: list[tuple[float, int]] = []
        self._join_thread()
        _alive.add(weakref.ref(self, _alive.discard))

    @property
    def is_open(self) -> bool:
        return self.end == math.inf

    def _join_thread(self) -> None:
        self._stack = thread.open
        self._stack.append(self)
        self._stack.sort(key=lambda recording: recording.start)

    def resume(self) -> None:
        self._pauses.append((self.end, next_serial()))
        self.end = math.inf
        self._join_thread()

    def stop(self) -> None:
        if self.is_open:
            self.end = next_serial()
            self._stack.remove(self)

    def _covers(self, serial: int) -> bool:
        return self.start < serial < self.end and not (
            self._pauses and any(stopped < serial < resumed for stopped, resumed in self._pauses)
        )

    def made(self, node: Node) -> bool:
        return node.op is not _DATA and self._covers(node.serial)

    def missed(self, cell: Cell) -> bool:
        """Whether `cell` was computed only after this tape ended."""
        serial = cell._node.serial
        return serial > self.start and not self._covers(serial) and not self.values_of(cell)

    def history(
        self, roots: Iterable[Node], given: Collection[Node] = ()
    ) -> tuple[list[Node], list[Node]]:
        """What `roots` take as plain values, and what they compute from those; oldest first.

        The nodes `given` count as plain values too.
        """
        # This is `ancestors` without a call for each node, since every step of a loop pays for it.
        start, boundary = self.start, self._boundary.union(given) if given else self._boundary
        seen = set(roots)
        leaves, computed, waiting = [], [], list(seen)
        for node in waiting:
            if node.serial < start or node in boundary or node.op is _DATA:
                leaves.append(node)
                continue
            computed.append(node)
            for source in node.inputs:
                if source not in seen:
                    seen.add(source)
                    waiting.append(source)
        return by_age(leaves), by_age(computed)

    def is_boundary(self, node: Node) -> bool:
        """Whether `node` is a plain value to this tape, whatever lies behind it."""
        return node in self._boundary or node.serial < self.start or node.op is _DATA

    def enter(self, cell: Cell, node: Node) -> Node:
        """The node that stands for `cell` on this tape, given the one on the enclosing tape."""
        if self.made(cell._node):
            return node
        entered = self.entered_as(cell)
        if entered is None:
            entered = build.alias(node)
            self._entries[id(cell)] = Entry(weakref.ref(cell), entered)
            self._boundary.add(entered)
            # A tensor that is made and dropped on the tape is no state, even if it is assigned.
            if cell._node.serial < self.start:
                self._older.append(cell)
        return entered

    def entered_as(self, cell: Cell) -> Node | None:
        entry = self._entries.get(id(cell))
        return entry.node if entry and entry.cell() is cell else None

    def entered(self) -> dict[Node, Cell]:
        """The live tensors that came from outside, by the node that stands for each."""
        entries = self._entries.values()
        return {node: cell for owner, node in entries if (cell := owner()) is not None}

    def values_of(self, cell: Cell) -> list[Node]:
        """Every node that has stood for `cell` on this tape, oldest first."""
        entered, past, node = self.entered_as(cell), self._past_of(cell), cell._node
        values = [entered, *past] if entered else [*past]
        if self.made(node) and node not in past:
            values.append(node)
        return values

    def _past_of(self, cell: Cell) -> dict[Node, None]:
        past = self._past.get(id(cell))
        return past[1] if past and past[0]() is cell else {}

    def remember(self, cell: Cell) -> None:
        if self.made(cell._node):
            past = self._past_of(cell)
            past[cell._node] = None
            self._past[id(cell)] = weakref.ref(cell), past

    def note_assign(self, cell: Cell) -> None:
        first = self.entered_as(cell) or next(iter(self._past_of(cell)), cell._node)
        if first not in self._assignments:
            self._assignments[first] = Assignment(weakref.ref(cell), cell._node)

    def assigned(self) -> dict[Node, Cell]:
        """The live tensors that the tape gives a new value, by the first value it saw of each."""
        return {
            first: cell
            for first, (owner, _) in self._assignments.items()
            if (cell := owner()) is not None and len(self.values_of(cell)) > 1
        }

    def assumptions(self) -> list[tuple[object, str, object]]:
        """Each (owner, name, value) that has to hold for a replay to stand for this recording."""
        return [
            (owner, name, assumption.value)
            for (_, name, _), assumption in self._assumptions.items()
            if (owner := assumption.owner()) is not None
        ]

    def note_attribute(self, owner: object, name: str, is_set: bool) -> None:
        """Of the reads of an attribute only the first counts, and none after it has been set."""
        if not is_set:
            for was_set in (False, True):
                earlier = self._assumptions.get((id(owner), name, was_set))
                if earlier and earlier.owner() is owner:
                    return
        assumption = _Assumption(weakref.ref(owner), getattr(owner, name))
        self._assumptions[id(owner), name, is_set] = assumption

    def roll_back(self) -> None:
        """Undo assigns and collectives. This tape still knows them; to others they never were."""
        if self.is_rolled_back:
            return
        self.is_rolled_back = True
        others = [recording for recording in _living() if recording.start < self.start]
        if self.collectives:
            for due in (thread.unsent, *(recording.collectives for recording in others)):
                due[:] = [node for node in due if node not in self.collectives]
        for owner, before in self._assignments.values():
            if (cell := owner()) is not None:
                self.remember(cell)
                cell._node = before
                for past in (recording._past_of(cell) for recording in others):
                    for node in list(filter(self.made, past)):
                        del past[node]


def _living() -> Iterator[Recording]:
    return filter(None, [reference() for reference in tuple(_alive)])


def repoint(cell: Cell, node: Node) -> None:
    """Point `cell` at `node`, leaving its old value a gradient source on the tapes that made it."""
    if cell._node.op is not _DATA:
        for recording in _living():
            recording.remember(cell)
    cell._node = node


def on_open_tape(node: Node) -> bool:
    return any(recording.made(node) for recording in thread.open)


def note_op(recordings: list[Recording]) -> None:
    for recording in recordings:
        if recording.lines.is_noting:
            recording.lines.note_op()


def note_collective(node: Node) -> Node:
    thread.unsent.append(node)
    for recording in thread.open:
        recording.collectives.append(node)
    return node


def note_read(node: Node, is_copy: bool = False) -> None:
    frame = user_frame()
    for recording in thread.open:
        recording.reads.append(Read(node, frame.f_code.co_filename, frame.f_lineno, is_copy))


def assume(owner: object, name: str) -> None:
    """Note that what jit is tracing holds only while `owner.name` has its present value."""
    if recording := _jit_recording():
        recording.note_attribute(owner, name, is_set=False)


def set_assumed(owner: object, name: str, value: object) -> None:
    """Set `owner.name`. No replay does that, so a trace holds only at the last value it set."""
    setattr(owner, name, value)
    if recording := _jit_recording():
        recording.note_attribute(owner, name, is_set=True)


def _jit_recording() -> Recording | None:
    """A function under jit is traced only when no tape is open, so its recording is outermost."""
    recordings = thread.open
    return recordings[0] if recordings and recordings[0].returned is not None else None
