"""Vectorizing a thread loop: consecutive threads run in the lanes of a SIMD vector.

Between barriers no thread may read what another writes, so any interleaving is correct.
"""

from __future__ import annotations

from collections.abc import Sequence

from zyxc.kernel.ir.index import ZERO, Index, Variable, fixed
from zyxc.kernel.ir.loops import (
    Access,
    Assign,
    Bind,
    Define,
    If,
    Intrinsic,
    Kind,
    Loop,
    Statement,
    Store,
    Value,
    defined_by,
    walk,
)


class _Diverges(Exception):
    """The threads cannot run in lockstep."""


def vectorize(loop: Loop, lanes: int) -> list[Statement] | None:
    """Vectorize an innermost thread loop, or return None if its threads diverge."""
    extent = loop.variable.extent
    width = min(extent, lanes)
    if width < 2:
        return None
    vector = Variable("vector", extent // width)
    first = vector.index * width
    try:
        vectorized = _VectorizedBody(loop, first, width, lanes)
    except _Diverges:
        return None
    body = vectorized.body
    if vectorized.assumed:
        scalar_loop = loop._replace(start=first, stop=first + width, kind=Kind.SERIAL)
        body = [If(tuple(vectorized.assumed), body, [scalar_loop])]
    result: list[Statement] = [Loop(vector, ZERO, fixed(vector.extent), Kind.SERIAL, body)]
    if extent % width:
        result.append(loop._replace(start=fixed(vector.extent * width), kind=Kind.SERIAL))
    return result


class _VectorizedBody:
    """The body for `width` threads from `first`, given that no index in `assumed` is negative."""

    def __init__(self, loop: Loop, first: Index, width: int, lanes: int) -> None:
        self._thread, self._first, self._width, self._lanes = loop.variable, first, width, lanes
        self._inner = {defined_by(statement) for statement in walk(loop.body)}
        self._vectors: dict[Value, Value] = {}
        self.assumed: list[Index] = []
        self.body = self._block(loop.body)

    def _block(self, body: Sequence[Statement]) -> list[Statement]:
        out: list[Statement] = []
        for statement in body:
            match statement:
                case Define():
                    self._define(statement, out)
                case Assign(target, value):
                    out.append(Assign(self._vectors[target], self._vector(value, out)))
                case Store(access, value):
                    self._store(access, self._vector(value, out), out)
                case Bind(_, value) if value not in self._vectors:
                    out.append(statement)
                case Loop(_, start, stop, _, inner) if not self._varies(start, stop):
                    out.append(statement._replace(body=self._block(inner)))
                case If(conditions, then, otherwise):
                    uniform = tuple(c for c in conditions if not self._varies(c))
                    self.assumed += (self._worst_lane(c) for c in conditions if self._varies(c))
                    taken = self._block(then)
                    out += [If(uniform, taken, self._block(otherwise))] if uniform else taken
                case _:
                    raise _Diverges
        return out

    def _varies(self, *indices: Index) -> bool:
        return any(self._thread in index.variables for index in indices)

    def _at(self, index: Index, lane: int) -> Index:
        return index.substitute({self._thread: self._first + lane})

    def _worst_lane(self, condition: Index) -> Index:
        """The condition in the lane where it fails first. It must be known before the body."""
        stride = condition.stride(self._thread)
        if stride is None or not self._inner.isdisjoint(condition.variables):
            raise _Diverges
        return self._at(condition, 0 if stride > 0 else self._width - 1)

    def _vector(self, value: Value, out: list[Statement]) -> Value:
        if value.lanes > 1:
            raise _Diverges
        if value in self._vectors:
            return self._vectors[value]
        splat = Value(value.dtype, self._lanes)
        out.append(Define(splat, Intrinsic.SPLAT, (value,), None))
        return splat

    def _define(self, definition: Define, out: list[Statement]) -> None:
        value, op, operands, attr = definition
        index = attr.index if isinstance(attr, Access) else attr
        has_varying_index = isinstance(index, Index) and self._varies(index)
        if not (has_varying_index or value.is_mutable or any(x in self._vectors for x in operands)):
            out.append(definition)
            return
        if value.lanes > 1:
            raise _Diverges
        vector = self._vectors[value] = Value(value.dtype, self._lanes, value.is_mutable)
        if not isinstance(index, Index):
            out.append(Define(vector, op, tuple([self._vector(x, out) for x in operands]), attr))
        elif isinstance(attr, Access) and index.stride(self._thread) == 1:
            out.append(Define(vector, op, (), Access(attr.buffer, self._at(index, 0), self._width)))
        else:
            scalars = tuple(Value(value.dtype) for _ in range(self._width))
            for lane, scalar in enumerate(scalars):
                at = self._at(index, lane)
                own = Access(attr.buffer, at) if isinstance(attr, Access) else at
                out.append(Define(scalar, op, (), own))
            out.append(Define(vector, Intrinsic.PACK, scalars, None))

    def _store(self, access: Access, vector: Value, out: list[Statement]) -> None:
        buffer, index = access.buffer, access.index
        if index.stride(self._thread) == 1:
            out.append(Store(Access(buffer, self._at(index, 0), self._width), vector))
            return
        for lane in range(self._width):
            scalar = Value(vector.dtype)
            out.append(Define(scalar, Intrinsic.LANE, (vector,), lane))
            out.append(Store(Access(buffer, self._at(index, lane)), scalar))
