"""The bookkeeping of an open tape: which tensors it captured, assigned and read."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from zyxc.graph import build
from zyxc.graph.node import Node, ancestors, next_serial, topological_order
from zyxc.graph.ops import Op
from zyxc.graph.sizes import symbols
from zyxc.graph.sizes.callers import user_frame
from zyxc.tensor.tracing.source_lines import Lines

if TYPE_CHECKING:
    from zyxc.tensor.jit.watcher import Watcher

_DATA, _RESULT = Op.DATA, Op.RESULT


@dataclass(eq=False)
class Role:
    """A tensor's role in a module. Guards refer to this, so that they keep no tensor alive."""

    requires_grad: bool = True
    store: str | None = None  # the opcode that would rebind it in its module, such as STORE_ATTR
    is_replaced: bool = False  # Its module now holds a copy in another dtype.


class Cell:
    """The mutable part of a tensor: the node that it points at now."""

    __slots__ = ("__weakref__", "_created_at", "_node", "_role")

    _node: Node
    _created_at: int  # a serial; a tape opened later that assigns this tensor treats it as state
    _role: Role | None


class Capture(NamedTuple):
    """A tensor that the tape captured from outside, and the alias `node` that represents it."""

    cell: weakref.ref[Cell]
    node: Node


class Assignment(NamedTuple):
    """A tensor assigned on the tape, and where it pointed before that."""

    cell: weakref.ref[Cell]
    before: Node


class Read(NamedTuple):
    """A value that Python code read, and may have branched on."""

    node: Node
    file: str
    line: int
    is_copy: bool  # It was only copied to initialize a parameter or a buffer.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Recording] = []
        self.unsent: list[Node] = []  # collectives recorded but not yet run, oldest first


thread = _Thread()
_alive: set[weakref.ref[Recording]] = set()


class Recording:
    """The state of one tape. The graph is in the nodes; this maps its boundary to tensors."""

    def __init__(self, *, needs_primitives: bool = False) -> None:
        self.needs_primitives = needs_primitives  # No op may be recorded as an Inline.
        self.start = next_serial()
        self.end = math.inf
        self.guards_began = symbols.now()
        self.is_rolled_back = False
        self.lines = Lines()
        self.reads: list[Read] = []
        self.collectives: list[Node] = []
        self.assumes_one_rank = False
        # For jit: the real tensor behind each proxy, by the proxy's id, and the guard watcher.
        self.originals: dict[int, Cell] = {}
        self.watcher: Watcher | None = None
        self.iterated: dict[int, object] = {}  # the dicts of layers that were iterated, by id
        self.lengths: dict[int, int] = {}  # of modules' lists when they were first read, by id
        # The attributes of modules that were read, and those that were set, by the owner's id.
        self._read: dict[tuple[int, str], weakref.ref[Any]] = {}
        self._written: dict[tuple[int, str], tuple[weakref.ref[Any], Node | None]] = {}
        self._captures: dict[int, Capture] = {}
        self._kept_alive: list[Cell] = []
        self._boundary: set[Node] = set()
        self._assignments: dict[Node, Assignment] = {}  # by the tensor's first value on the tape
        self._old_values: dict[int, tuple[weakref.ref[Cell], dict[Node, None]]] = {}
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
            if self in self._stack:  # Ctrl-C may have cut an earlier call short.
                self._stack.remove(self)
            self.end = next_serial()

    def _covers(self, serial: int) -> bool:
        return self.start < serial < self.end and not (
            self._pauses and any(stopped < serial < resumed for stopped, resumed in self._pauses)
        )

    def recorded(self, node: Node) -> bool:
        return node.op is not _DATA and self._covers(node.serial)

    def is_after_end(self, cell: Cell) -> bool:
        """Whether `cell` was computed only after this tape ended."""
        serial = cell._node.serial
        return serial > self.start and not self._covers(serial) and not self.values_of(cell)

    def subgraph(
        self, roots: Iterable[Node], given: Collection[Node] = ()
    ) -> tuple[list[Node], list[Node]]:
        """The leaves (which include `given`) and computed nodes under `roots`, oldest first."""
        # `ancestors`, inlined to avoid a call per node, since a training loop runs this each step.
        start, boundary = self.start, self._boundary.union(given) if given else self._boundary
        seen = set(roots)
        leaves, computed, queue = [], [], list(seen)
        for node in queue:
            is_leaf = node.serial < start or node in boundary or node.op is _DATA
            if is_leaf or (node.op is _RESULT and self.is_boundary(node)):
                leaves.append(node)
                continue
            computed.append(node)
            for source in node.inputs:
                if source not in seen:
                    seen.add(source)
                    queue.append(source)
        return topological_order(leaves), topological_order(computed)

    def is_boundary(self, node: Node) -> bool:
        """Whether this tape treats `node` as a leaf, whatever its inputs are."""
        # A gradient adds results to a loop, which may be from outside.
        if node.op is _RESULT and node.inputs[0].serial < self.start:
            return True
        return node in self._boundary or node.serial < self.start or node.op is _DATA

    def capture(self, cell: Cell, node: Node) -> Node:
        """Capture `cell`. Returns its node on this tape, given its `node` on the enclosing tape."""
        if self.recorded(cell._node):
            return node
        captured = self.captured_as(cell)
        if captured is None:
            captured = build.alias(node)
            self._captures[id(cell)] = Capture(weakref.ref(cell), captured)
            self._boundary.add(captured)
            # Keep only older tensors alive: a temporary is not state, even if it is assigned.
            if cell._node.serial < self.start:
                self._kept_alive.append(cell)
        return captured

    def captured_as(self, cell: Cell) -> Node | None:
        capture = self._captures.get(id(cell))
        return capture.node if capture and capture.cell() is cell else None

    def captured(self) -> dict[Node, Cell]:
        """The live captured tensors, keyed by their nodes on this tape."""
        captures = self._captures.values()
        return {node: cell for owner, node in captures if (cell := owner()) is not None}

    def values_of(self, cell: Cell) -> list[Node]:
        """Every node that `cell` has had on this tape, oldest first."""
        captured, old_values, node = self.captured_as(cell), self._old_values_of(cell), cell._node
        values = [captured, *old_values] if captured else [*old_values]
        if self.recorded(node) and node not in old_values:
            values.append(node)
        return values

    def _old_values_of(self, cell: Cell) -> dict[Node, None]:
        old_values = self._old_values.get(id(cell))
        return old_values[1] if old_values and old_values[0]() is cell else {}

    def keep_old_value(self, cell: Cell) -> None:
        if self.recorded(cell._node):
            old_values = self._old_values_of(cell)
            old_values[cell._node] = None
            self._old_values[id(cell)] = weakref.ref(cell), old_values

    def note_assign(self, cell: Cell) -> None:
        first = self.captured_as(cell) or next(iter(self._old_values_of(cell)), cell._node)
        if first not in self._assignments:
            self._assignments[first] = Assignment(weakref.ref(cell), cell._node)

    def assigned(self) -> dict[Node, Cell]:
        """The live tensors that were assigned on this tape, keyed by their first nodes on it."""
        return {
            first: cell
            for first, (owner, _) in self._assignments.items()
            if (cell := owner()) is not None and len(self.values_of(cell)) > 1
        }

    def attributes(self) -> Iterator[tuple[Any, str]]:
        """The (owner, name) of each attribute that was read, if its owner is alive."""
        for (_, name), reference in list(self._read.items()):
            if (owner := reference()) is not None:
                yield owner, name

    def wrote(self, owner: object, name: str) -> bool:
        return (id(owner), name) in self._written

    def rebound(self) -> Iterator[tuple[Any, str, Node]]:
        """The (owner, name, old node) of each attribute set after the tape captured its tensor."""
        for (_, name), (reference, captured) in self._written.items():
            if captured and (owner := reference()) is not None:
                yield owner, name, captured

    def roll_back(self) -> None:
        """Undo assigns and collectives. This recording keeps them, but older ones forget them."""
        if self.is_rolled_back:
            return
        self.is_rolled_back = True
        others = [recording for recording in _live_recordings() if recording.start < self.start]
        if self.collectives:
            for pending in (thread.unsent, *(recording.collectives for recording in others)):
                pending[:] = [node for node in pending if node not in self.collectives]
        for owner, before in self._assignments.values():
            if (cell := owner()) is not None:
                self.keep_old_value(cell)
                cell._node = before
                for old_values in (recording._old_values_of(cell) for recording in others):
                    for node in list(filter(self.recorded, old_values)):
                        del old_values[node]


def _live_recordings() -> Iterator[Recording]:
    return filter(None, [reference() for reference in tuple(_alive)])


def repoint(cell: Cell, node: Node) -> None:
    """Point `cell` at `node`. Its old value stays a gradient source on tapes that recorded it."""
    if cell._node.op is not _DATA:
        for recording in _live_recordings():
            recording.keep_old_value(cell)
    cell._node = node


def is_assigned_in_another_thread(cell: Cell) -> bool:
    """Whether `cell` was assigned on a tape that is still open in another thread."""
    others = (each for each in _live_recordings() if each.is_open and each not in thread.open)
    return any(each.captured_as(cell) in each._assignments for each in others)


def on_open_tape(node: Node) -> bool:
    return any(recording.recorded(node) for recording in thread.open)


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
    if symbols.Size.is_in_use:  # A value such as `arange(length).sum()` gives its sizes away.
        symbols.fixed([(each.shape, each.attr) for each in ancestors([node])])
    for recording in thread.open:
        recording.reads.append(Read(node, frame.f_code.co_filename, frame.f_lineno, is_copy))


def note_getattr(owner: object, name: str) -> None:
    """Note that what is being recorded depends on `owner.name`."""
    if recordings := thread.open:
        if watcher := recordings[0].watcher:
            watcher.read(owner, name)
        value = vars(owner).get(name)
        for recording in recordings:
            recording._read[id(owner), name] = weakref.ref(owner)
            if type(value) is list:
                recording.lengths.setdefault(id(value), len(value))


def note_setattr(owner: object, name: str) -> None:
    """Note that `owner.name` is about to be set or deleted, which no replay does."""
    if recordings := thread.open:
        if watcher := recordings[0].watcher:
            watcher.read(owner, name)
        old = vars(owner).get(name)
        for recording in recordings:
            captured = recording.captured_as(old) if isinstance(old, Cell) else None
            recording._written.setdefault((id(owner), name), (weakref.ref(owner), captured))


def note_iteration(items: object) -> None:
    for recording in thread.open:
        recording.iterated[id(items)] = items


def jit_watcher() -> Watcher | None:
    """A function under jit is traced only when no tape is open, so its recording is outermost."""
    return thread.open[0].watcher if thread.open else None
