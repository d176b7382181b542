"""Taking vectors apart. A GPU's thread computes on scalars, and has vectors only to move them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from zyxc.kernel.loops import (
    OF_TENSOR_CORES,
    Access,
    Assign,
    Bind,
    Define,
    If,
    Intrinsic,
    Loop,
    Prefetch,
    Statement,
    Store,
    Value,
)


def in_scalars(body: Sequence[Statement], moves_whole: Callable[[Access], bool]) -> list[Statement]:
    """`body` with a scalar for each lane.

    Vectors remain for the accesses that are aligned to their width and that the device
    `moves_whole`: a load and then its lanes, or a pack and then its store. A tensor core's
    instruction takes scalars, and gives a vector whose lanes follow.
    """
    return _Splitter(moves_whole).body(body)


class _Splitter:
    def __init__(self, moves_whole: Callable[[Access], bool]) -> None:
        self._moves_whole = moves_whole
        self._lanes: dict[Value, list[Value]] = {}
        self._written: list[Statement] = []

    def body(self, statements: Sequence[Statement]) -> list[Statement]:
        outer, self._written = self._written, []
        for statement in statements:
            self._statement(statement)
        inner, self._written = self._written, outer
        return inner

    def _statement(self, statement: Statement) -> None:
        written, lanes = self._written, self._lanes
        match statement:
            case Define(value):
                lanes[value] = self._defined(statement)
            case Assign(target, value):
                written += map(Assign, lanes[target], lanes[value])
            case Bind(variable, value):
                written.append(Bind(variable, *lanes[value]))
            case Store(access, value) if self._is_whole(access):
                packed = Value(value.dtype, access.width)
                parts = tuple(lanes[value][: access.width])
                written += [Define(packed, Intrinsic.PACK, parts, None), Store(access, packed)]
            case Store(access, value):
                written += map(Store, _elements(access), lanes[value])
            case Loop(body=body):
                written.append(statement._replace(body=self.body(body)))
            case If(conditions, then, otherwise):
                written.append(If(conditions, self.body(then), self.body(otherwise)))
            case Prefetch():
                pass
            case _:
                written.append(statement)

    def _is_whole(self, access: Access) -> bool:
        steps = (access.index.offset, *access.index.terms.values())
        is_aligned = access.width > 1 and not any(step % access.width for step in steps)
        return is_aligned and not access.is_guarded and self._moves_whole(access)

    def _defined(self, definition: Define) -> list[Value]:
        value, op, operands, attr = definition
        sources = [self._lanes[operand] for operand in operands]
        if op in OF_TENSOR_CORES:
            scalars = tuple(scalar for source in sources for scalar in source)
            return self._lanes_of(Define(replace(value), op, scalars, attr))
        if isinstance(attr, Access):
            loaded = self._filled(value, self._loaded(attr))
            if not value.is_mutable:
                return loaded
            copies = (Define(replace(value, lanes=1), Intrinsic.COPY, (x,), None) for x in loaded)
            return list(map(self._new, copies))
        if op in (Intrinsic.SPLAT, Intrinsic.PACK, Intrinsic.LANE, Intrinsic.SHUFFLE):
            pool = [self._held(scalar) for source in sources for scalar in source]
            if attr is None:
                return self._filled(value, pool * (value.lanes if op is Intrinsic.SPLAT else 1))
            return [pool[at] for at in (attr if isinstance(attr, tuple) else [attr])]  # type: ignore[index]
        return [
            self._new(Define(replace(value, lanes=1), op, tuple(s[lane] for s in sources), attr))
            for lane in range(value.lanes)
        ]

    def _loaded(self, access: Access) -> list[Value]:
        dtype = access.buffer.dtype
        if not self._is_whole(access):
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

    def _filled(self, value: Value, scalars: list[Value]) -> list[Value]:
        """With zeros for the remaining lanes."""
        if len(scalars) == value.lanes:
            return scalars
        zero = self._new(Define(Value(value.dtype), Intrinsic.LITERAL, (), 0))
        return scalars + [zero] * (value.lanes - len(scalars))

    def _held(self, scalar: Value) -> Value:
        """What `scalar` holds now."""
        if not scalar.is_mutable:
            return scalar
        return self._new(Define(Value(scalar.dtype), Intrinsic.COPY, (scalar,), None))

    def _new(self, definition: Define) -> Value:
        self._written.append(definition)
        return definition.value


def _elements(access: Access) -> list[Access]:
    indices = [access.index + lane for lane in range(access.width)]
    if access.is_guarded:
        indices = [index.clamped(0, access.buffer.size - 1) for index in indices]
    return [Access(access.buffer, index) for index in indices]
