"""Barrier elimination by loop fission: each region between barriers becomes a loop over threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from zyxc.kernel.ir.index import Variable, ravel, volume
from zyxc.kernel.ir.loops import (
    Access,
    Assign,
    Barrier,
    Bind,
    Buffer,
    Define,
    Intrinsic,
    Kind,
    Loop,
    Space,
    Statement,
    Store,
    Value,
    defined_by,
    has_barrier,
    loops_in,
    map_bodies,
    used_by,
    walk,
)


def without_barriers(body: Sequence[Statement], buffers: list[Buffer]) -> list[Statement]:
    """`body` with thread loops that may run one thread at a time. Adds to `buffers`."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Loop) and statement.kind is Kind.THREAD and has_barrier(statement):
            result += _Fission(statement, buffers).statements
        else:
            result.append(map_bodies(statement, lambda inner: without_barriers(inner, buffers)))
    return result


class _Fission:
    """Fission of one thread loop. Control flow around a barrier is uniform, so it moves outside.

    A value that is live across a barrier is spilled to an array with a slot for each thread.
    """

    def __init__(self, outermost: Loop, buffers: list[Buffer]) -> None:
        self._buffers = buffers
        self._loops = loops_in([outermost], Kind.THREAD)
        self._slots: dict[Value, Access] = {}
        self._regions: list[list[Statement]] = []
        *outer, innermost = self._loops
        # The builder hoisted what depends only on outer thread loops; each thread recomputes it.
        hoisted = [statement for loop in outer for statement in loop.body[:-1]]
        self.statements = self._split([*hoisted, *innermost.body])
        self._definitions: dict[object, Define | Bind] = {
            statement[0]: statement
            for region in self._regions
            for statement in region
            if isinstance(statement, Define | Bind)
        }
        prologues = [list(self._reloads(region)) for region in self._regions]
        for prologue, region in zip(prologues, self._regions, strict=True):
            region[:] = [*prologue, *region, *self._spills(region)]

    def _split(self, body: Sequence[Statement]) -> list[Statement]:
        result: list[Statement] = []
        region: list[Statement] = []
        for statement in (*body, Barrier()):
            if not has_barrier(statement):
                region.append(statement)
                continue
            if region:
                self._regions.append(region)
                for loop in reversed(self._loops):
                    region = [loop._replace(body=region)]
                result, region = result + region, []
            if not isinstance(statement, Barrier):
                result.append(map_bodies(statement, self._split))
        return result

    def _reloads(self, region: Sequence[Statement]) -> Iterator[Statement]:
        """Reload the values that the region uses and another region defined."""
        present: set[object] = {defined_by(statement) for statement in region}
        for name in (name for statement in walk(region) for name in used_by(statement)):
            definition = self._definitions.get(name)
            if definition is None or name in present:
                continue
            if definition.value not in present:
                yield Define(definition.value, Intrinsic.LOAD, (), self._slot(definition.value))
            if isinstance(name, Variable):
                yield definition
            present |= {name, definition.value}

    def _spills(self, region: Sequence[Statement]) -> list[Statement]:
        changed = [statement.value for statement in region if isinstance(statement, Define)]
        changed += [each.target for each in walk(region) if isinstance(each, Assign)]
        return [Store(self._slots[x], x) for x in dict.fromkeys(changed) if x in self._slots]

    def _slot(self, value: Value) -> Access:
        if value not in self._slots:
            threads = [loop.variable for loop in self._loops]
            size = volume(threads) * value.lanes
            buffer = Buffer(f"kept{len(self._buffers)}", value.dtype, size, Space.SHARED)
            self._buffers.append(buffer)
            self._slots[value] = Access(buffer, ravel(threads) * value.lanes, value.lanes)
        return self._slots[value]
