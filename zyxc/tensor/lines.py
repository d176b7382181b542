"""Noting which of the user's lines made each node of a tape.

Nodes are numbered as they are made, so it is enough to note where the user's code stood at the end
of each op. That takes a walk up the stack, which a loop that opens a tape on every step should not
pay for. So a place that keeps opening tapes without freezing one has its lines noted no more.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import linecache
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import NamedTuple

from zyxc.graph.node import Node, next_serial
from zyxc.graph.ops import MARKERS
from zyxc.graph.origin import Origin

_LIBRARIES = ("zyxc", "numpy")
_UNFROZEN_TAPES = 3

_unfrozen: collections.Counter[tuple[str, int, int]] = collections.Counter()
_insisting: list[None] = []


def user_frame() -> FrameType:
    """The innermost frame of this thread that is the user's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


@contextmanager
def noting_every_tape() -> Iterator[None]:
    _insisting.append(None)
    try:
        yield
    finally:
        _insisting.pop()


class _Mark(NamedTuple):
    """Accounts for the nodes after the mark before it, up to `serial`."""

    serial: int
    code: CodeType | None  # None for a gradient
    at: int  # an offset in the code, or the serial of the node that was differentiated


class Lines:
    """The marks of one tape."""

    def __init__(self) -> None:
        frame = user_frame()
        self._place = frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti
        _unfrozen[self._place] += 1
        self.is_noting = _unfrozen[self._place] <= _UNFROZEN_TAPES or bool(_insisting)
        self._marks: list[_Mark] = []

    def note_freeze(self) -> None:
        _unfrozen.pop(self._place, None)

    def note_op(self) -> None:
        """The nodes since the last mark come from where the user's code is now."""
        frame = user_frame()
        self._marks.append(_Mark(next_serial(), frame.f_code, frame.f_lasti))

    def note_gradient(self, began: int, ends: Sequence[tuple[int, int]]) -> None:
        """`ends` has, for each node differentiated since `began`, the serial after and its own."""
        if not self.is_noting:
            return
        # A gradient's rule may use ops, and those have marked the line that asked for it.
        del self._marks[bisect.bisect(self._marks, (began,)) :]
        self._marks += [_Mark(end, None, forward) for end, forward in ends]

    def origins(self, nodes: Iterable[Node]) -> list[tuple[Node, Origin]]:
        """Those of `nodes` that compute something and have a line, each with that line."""
        if not self._marks:
            return []
        serials = [mark.serial for mark in self._marks]
        found: list[Origin | None] = []
        read: dict[tuple[int, int], Origin] = {}
        for _, code, at in self._marks:
            if code is None:
                forward = bisect.bisect(serials, at)
                origin = found[forward] if forward < len(found) else None
                found.append(origin and origin._replace(is_gradient=True))
            else:
                if (id(code), at) not in read:
                    read[id(code), at] = _origin(code, at)
                found.append(read[id(code), at])
        found.append(None)
        return [
            (node, origin)
            for node in nodes
            if node.op not in MARKERS and (origin := found[bisect.bisect(serials, node.serial)])
        ]


def _origin(code: CodeType, offset: int) -> Origin:
    positions = itertools.islice(code.co_positions(), offset // 2, None)
    first, last, start, end = next(positions)
    line = first or code.co_firstlineno
    linecache.checkcache(code.co_filename)
    text = linecache.getline(code.co_filename, line).rstrip()

    def characters(column: int) -> int:  # Python counts columns in bytes.
        return len(text.encode(errors="replace")[:column].decode(errors="ignore"))

    span = characters(start or 0), characters(end) if end and last == first else len(text)
    return Origin(code.co_filename, line, code.co_qualname, text, *span)
