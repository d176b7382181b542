"""Threads as loops on one core: each stretch between barriers becomes a loop over all threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from zyxc.custom.kernel.statements import Name, made_by, used_by
from zyxc.kernel.index import Variable, ravel, volume
from zyxc.kernel.loops import (
    Access,
    Assign,
    Barrier,
    Bind,
    Buffer,
    Define,
    If,
    Intrinsic,
    Kind,
    Loop,
    Space,
    Statement,
    Store,
    Value,
    walk,
)


def without_barriers(body: Sequence[Statement], buffers: list[Buffer]) -> list[Statement]:
    """`body` with thread loops that may run one thread at a time. Adds to `buffers`."""
    result: list[Statement] = []
    for statement in body:
        match statement:
            case Loop(kind=Kind.THREAD) if _has_barrier(statement):
                result += _Split(statement, buffers).statements
            case Loop(body=inner):
                result.append(statement._replace(body=without_barriers(inner, buffers)))
            case If(conditions, then, otherwise):
                sides = (without_barriers(side, buffers) for side in (then, otherwise))
                result.append(If(conditions, *sides))
            case _:
                result.append(statement)
    return result


def _has_barrier(statement: Statement) -> bool:
    return any(isinstance(inner, Barrier) for inner in walk([statement]))


class _Split:
    """Loops and branches that hold a barrier are the same for all threads, so they move outside.

    A value that crosses a barrier is kept in an array with a place for each thread.
    """

    def __init__(self, outermost: Loop, buffers: list[Buffer]) -> None:
        self._buffers = buffers
        self._loops = [
            s for s in walk([outermost]) if isinstance(s, Loop) and s.kind is Kind.THREAD
        ]
        self._places: dict[Value, Access] = {}
        self._stretches: list[list[Statement]] = []
        *outer, innermost = self._loops
        # The builder has lifted what only outer threads determine; each thread computes it again.
        lifted = [statement for loop in outer for statement in loop.body[:-1]]
        self.statements = self._split([*lifted, *innermost.body])
        self._origins: dict[Name, Define | Bind] = {
            statement[0]: statement
            for stretch in self._stretches
            for statement in stretch
            if isinstance(statement, Define | Bind)
        }
        prologues = [list(self._restored(stretch)) for stretch in self._stretches]
        for prologue, stretch in zip(prologues, self._stretches, strict=True):
            stretch[:] = [*prologue, *stretch, *self._saved(stretch)]

    def _split(self, body: Sequence[Statement]) -> list[Statement]:
        result: list[Statement] = []
        stretch: list[Statement] = []
        for statement in (*body, Barrier()):
            if not _has_barrier(statement):
                stretch.append(statement)
                continue
            if stretch:
                self._stretches.append(stretch)
                for loop in reversed(self._loops):
                    stretch = [loop._replace(body=stretch)]
                result, stretch = result + stretch, []
            if isinstance(statement, Loop):
                result.append(statement._replace(body=self._split(statement.body)))
            elif isinstance(statement, If):
                sides = map(self._split, (statement.then, statement.otherwise))
                result.append(If(statement.conditions, *sides))
        return result

    def _restored(self, stretch: Sequence[Statement]) -> Iterator[Statement]:
        """Defines again what the stretch uses and another one made."""
        present = {made_by(statement) for statement in stretch}
        for name in (name for statement in walk(stretch) for name in used_by(statement)):
            origin = self._origins.get(name)
            if origin is None or name in present:
                continue
            if origin.value not in present:
                yield Define(origin.value, Intrinsic.LOAD, (), self._place(origin.value))
            if isinstance(name, Variable):
                yield origin
            present |= {name, origin.value}

    def _saved(self, stretch: Sequence[Statement]) -> list[Statement]:
        changed = [statement.value for statement in stretch if isinstance(statement, Define)]
        changed += [each.target for each in walk(stretch) if isinstance(each, Assign)]
        return [Store(self._places[x], x) for x in dict.fromkeys(changed) if x in self._places]

    def _place(self, value: Value) -> Access:
        if value not in self._places:
            threads = [loop.variable for loop in self._loops]
            size = volume(threads) * value.lanes
            buffer = Buffer(f"kept{len(self._buffers)}", value.dtype, size, Space.GROUP)
            self._buffers.append(buffer)
            self._places[value] = Access(buffer, ravel(threads) * value.lanes, value.lanes)
        return self._places[value]
