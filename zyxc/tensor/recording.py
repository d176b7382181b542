"""What a tape notes while it is open: which tensors came in, were assigned, and were read."""

from __future__ import annotations

import math
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from zyxc.graph import build
from zyxc.graph.node import Node, next_serial
from zyxc.graph.ops import Op

_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]


class Cell:
    """The mutable part of a tensor: the node that it points at now."""

    __slots__ = ("__weakref__", "_born", "_node")

    _node: Node
    _born: int  # a serial; a tape opened later treats this tensor as state when it assigns it


class Entry(NamedTuple):
    """A tensor whose value entered the tape from outside, as `node`."""

    cell: Cell
    node: Node


class Assignment(NamedTuple):
    """A tensor assigned on the tape, as it pointed and as the tape saw it before that."""

    cell: weakref.ref[Cell]
    before: Node
    seen: Node


class Read(NamedTuple):
    """A value that Python looked at, and may have branched on."""

    node: Node
    place: str


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Recording] = []


thread = _Thread()
_alive: weakref.WeakSet[Recording] = weakref.WeakSet()
_alive_lock = threading.RLock()


class Recording:
    """Nodes carry the computation. A recording adds only which tensor each boundary node was."""

    def __init__(self) -> None:
        self.start = next_serial()
        self.end = math.inf
        self.entries: dict[int, Entry] = {}
        self.assignments: list[Assignment] = []
        self.reads: list[Read] = []
        self.assumptions: dict[tuple[int, str], tuple[object, str, object]] = {}
        self._boundary: set[Node] = set()
        self._past: dict[int, tuple[weakref.ref[Cell], list[Node]]] = {}
        self._stack = thread.open
        self.resume()
        with _alive_lock:
            _alive.add(self)

    @property
    def is_open(self) -> bool:
        return self.end == math.inf

    def resume(self) -> None:
        self.end = math.inf
        self._stack = thread.open
        self._stack.append(self)
        self._stack.sort(key=lambda recording: recording.start)

    def stop(self) -> None:
        if self.is_open:
            self.end = next_serial()
            self._stack.remove(self)

    def made(self, node: Node) -> bool:
        return self.start < node.serial < self.end and node.op is not Op.DATA

    def is_boundary(self, node: Node) -> bool:
        """Whether `node` is a plain value to this tape, whatever lies behind it."""
        return node in self._boundary or node.serial < self.start or node.op is Op.DATA

    def enter(self, cell: Cell, node: Node) -> Node:
        """The node that stands for `cell` on this tape, given the one on the enclosing tape."""
        if self.made(cell._node):
            return node
        entry = self.entries.get(id(cell))
        if entry is None:
            entry = self.entries[id(cell)] = Entry(cell, build.alias(node))
            self._boundary.add(entry.node)
        return entry.node

    def values_of(self, cell: Cell) -> list[Node]:
        """Every node that has stood for `cell` on this tape, oldest first."""
        entered = [self.entries[id(cell)].node] if id(cell) in self.entries else []
        return [*entered, *self._past_of(cell), *filter(self.made, [cell._node])]

    def missed(self, cell: Cell) -> bool:
        """Whether `cell` was computed only after this tape ended."""
        return cell._node.serial > self.end and not self.values_of(cell)

    def note_assign(self, cell: Cell) -> None:
        if len(values := self.values_of(cell)) == 1:
            self.assignments.append(Assignment(weakref.ref(cell), cell._node, values[0]))

    def _past_of(self, cell: Cell) -> list[Node]:
        owner, nodes = self._past.get(id(cell), (None, []))
        return nodes if owner and owner() is cell else []

    def remember(self, cell: Cell) -> None:
        if self.made(cell._node):
            self._past[id(cell)] = weakref.ref(cell), [*self._past_of(cell), cell._node]


def repoint(cell: Cell, node: Node) -> None:
    """Point `cell` at `node`, leaving its old value a gradient source on the tapes that made it."""
    if cell._node.op is not Op.DATA:
        with _alive_lock:
            for recording in list(_alive):
                recording.remember(cell)
    cell._node = node


def on_open_tape(node: Node) -> bool:
    return bool(thread.open) and thread.open[0].made(node)


def note_read(node: Node) -> None:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    for recording in thread.open:
        recording.reads.append(Read(node, f"{frame.f_code.co_filename}:{frame.f_lineno}"))


def assume(owner: object, name: str, value: Any) -> None:
    """Note that what is being traced holds only while `owner.name` is `value`."""
    for recording in thread.open:
        recording.assumptions.setdefault((id(owner), name), (owner, name, value))
