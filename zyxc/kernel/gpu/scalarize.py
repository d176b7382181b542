"""Scalarization. A GPU thread computes on scalars, and uses vectors only to load and store."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from zyxc.kernel.ir.loops import (
    TENSOR_CORE_OPS,
    Access,
    Assign,
    Bind,
    Define,
    Intrinsic,
    Prefetch,
    Statement,
    Store,
    Value,
    map_bodies,
)


def scalarize(body: Sequence[Statement], is_native: Callable[[Access], bool]) -> list[Statement]:
    """`body` with a scalar for each lane.

    Vectors remain for accesses that are aligned to their width and pass `is_native`: a load
    and then its lanes, or a pack and then its store. A tensor-core instruction takes scalars, and
    gives a vector whose lanes are then extracted.
    """
    return _Scalarizer(is_native).body(body)


class _Scalarizer:
    def __init__(self, is_native: Callable[[Access], bool]) -> None:
        self._is_native = is_native
        self._lanes: dict[Value, list[Value]] = {}
        self._emitted: list[Statement] = []

    def body(self, statements: Sequence[Statement]) -> list[Statement]:
        outer, self._emitted = self._emitted, []
        for statement in statements:
            self._statement(statement)
        inner, self._emitted = self._emitted, outer
        return inner

    def _statement(self, statement: Statement) -> None:
        emitted, lanes = self._emitted, self._lanes
        match statement:
            case Define(value):
                lanes[value] = self._defined(statement)
            case Assign(target, value):
                emitted += map(Assign, lanes[target], lanes[value])
            case Bind(variable, value):
                emitted.append(Bind(variable, *lanes[value]))
            case Store(access, value) if self._stays_vector(access):
                packed = Value(value.dtype, access.width)
                parts = tuple(lanes[value][: access.width])
                emitted += [Define(packed, Intrinsic.PACK, parts, None), Store(access, packed)]
            case Store(access, value):
                emitted += map(Store, _elements(access), lanes[value])
            case Prefetch():
                pass
            case _:
                emitted.append(map_bodies(statement, self.body))

    def _stays_vector(self, access: Access) -> bool:
        steps = (access.index.offset, *access.index.terms.values())
        is_aligned = access.width > 1 and not any(step % access.width for step in steps)
        return is_aligned and not access.is_guarded and self._is_native(access)

    def _defined(self, definition: Define) -> list[Value]:
        value, op, operands, attr = definition
        sources = [self._lanes[operand] for operand in operands]
        if op in TENSOR_CORE_OPS:
            scalars = tuple(scalar for source in sources for scalar in source)
            return self._lanes_of(Define(replace(value), op, scalars, attr))
        if isinstance(attr, Access):
            loaded = self._padded(value, self._loaded(attr))
            if not value.is_mutable:
                return loaded
            copies = (Define(replace(value, lanes=1), Intrinsic.COPY, (x,), None) for x in loaded)
            return list(map(self._new, copies))
        if op in (Intrinsic.SPLAT, Intrinsic.PACK, Intrinsic.LANE, Intrinsic.SHUFFLE):
            pool = [self._snapshot(scalar) for source in sources for scalar in source]
            if attr is None:
                return self._padded(value, pool * (value.lanes if op is Intrinsic.SPLAT else 1))
            return [pool[at] for at in (attr if isinstance(attr, tuple) else [attr])]  # type: ignore[index]
        return [
            self._new(Define(replace(value, lanes=1), op, tuple(s[lane] for s in sources), attr))
            for lane in range(value.lanes)
        ]

    def _loaded(self, access: Access) -> list[Value]:
        dtype = access.buffer.dtype
        if not self._stays_vector(access):
            return [
                self._new(Define(Value(dtype), Intrinsic.LOAD, (), a)) for a in _elements(access)
            ]
        return self._lanes_of(Define(Value(dtype, access.width), Intrinsic.LOAD, (), access))

    def _lanes_of(self, definition: Define) -> list[Value]:
        whole = self._new(definition)
        return [
            self._new(Define(Value(whole.dtype), Intrinsic.LANE, (whole,), lane))
            for lane in range(whole.lanes)
        ]

    def _padded(self, value: Value, scalars: list[Value]) -> list[Value]:
        """`scalars`, with zeros for the remaining lanes."""
        if len(scalars) == value.lanes:
            return scalars
        zero = self._new(Define(Value(value.dtype), Intrinsic.LITERAL, (), 0))
        return scalars + [zero] * (value.lanes - len(scalars))

    def _snapshot(self, scalar: Value) -> Value:
        """An immutable copy of `scalar`'s current value."""
        if not scalar.is_mutable:
            return scalar
        return self._new(Define(Value(scalar.dtype), Intrinsic.COPY, (scalar,), None))

    def _new(self, definition: Define) -> Value:
        self._emitted.append(definition)
        return definition.value


def _elements(access: Access) -> list[Access]:
    indices = [access.index + lane for lane in range(access.width)]
    if access.is_guarded:
        indices = [index.clamped(0, access.buffer.size - 1) for index in indices]
    return [Access(access.buffer, index) for index in indices]
