"""Source locations: mapping each node of a tape to the user's line that created it.

Nodes are numbered in creation order, so it is enough to note the user's position at the end of each
op. That walks the stack, which is too slow for a loop that opens a tape on every step. So noting is
turned off for a call site that keeps opening tapes without freezing one.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import linecache
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import NamedTuple

from zyxc.graph.node import Node, next_serial
from zyxc.graph.ops import MARKERS
from zyxc.graph.program import Origin
from zyxc.graph.sizes.callers import user_frame

_MAX_UNFROZEN_TAPES = 3

_unfrozen: collections.Counter[tuple[str, int, int]] = collections.Counter()
_forced: list[None] = []


@contextmanager
def noting_every_tape() -> Iterator[None]:
    _forced.append(None)
    try:
        yield
    finally:
        _forced.pop()


class _Mark(NamedTuple):
    """The location of the nodes after the previous mark, up to `serial`."""

    serial: int
    code: CodeType | Origin | None  # None for a gradient
    at: int  # an offset in the code, or the serial of the node that was differentiated


class Lines:
    """The source locations of one tape."""

    def __init__(self) -> None:
        frame = user_frame()
        self._call_site = frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti
        _unfrozen[self._call_site] += 1
        self.is_noting = _unfrozen[self._call_site] <= _MAX_UNFROZEN_TAPES or bool(_forced)
        self._marks: list[_Mark] = []

    def note_freeze(self) -> None:
        _unfrozen.pop(self._call_site, None)

    def note_op(self) -> None:
        """Attribute the nodes since the last mark to the user's current position."""
        frame = user_frame()
        self._marks.append(_Mark(next_serial(), frame.f_code, frame.f_lasti))

    def note_gradient(self, began: int, ends: Sequence[tuple[int, int]]) -> None:
        """`ends` has a (last gradient serial, forward serial) for each node differentiated."""
        if not self.is_noting:
            return
        # Drop the marks of ops in gradient rules, which point at the call of `gradient`.
        del self._marks[bisect.bisect(self._marks, (began,)) :]
        self._marks += [_Mark(end, None, forward) for end, forward in ends]

    def note_origin(self, began: int, origin: Origin) -> None:
        """Attribute the nodes since `began` to a line that another tracer has recorded."""
        del self._marks[bisect.bisect(self._marks, (began,)) :]
        self._marks.append(_Mark(next_serial(), origin, 0))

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
            elif isinstance(code, Origin):
                found.append(code)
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
