"""Which axes vary, going by the shapes that a function or a model has been called with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from zyxc.graph.node import Shape
from zyxc.graph.sizes.symbols import Guard, Size, Symbol, now, symbols_in

Axis: TypeAlias = tuple[int, int]  # an input's position, and one of its axes

_LEAST_BOUND = 16


class _Group(NamedTuple):
    """Axes that have always had equal sizes."""

    axes: tuple[Axis, ...]
    bound: int
    varies: bool = False
    has_grown: bool = False

    def seen(self, axes: Sequence[Axis], size: int) -> _Group:
        if size <= self.bound:
            return _Group(tuple(axes), self.bound, self.varies or size < self.bound, self.has_grown)
        # A size that keeps growing skips a step, so that it takes half as many plans.
        bound = 1 << (size - 1).bit_length() + self.has_grown
        return _Group(tuple(axes), max(_LEAST_BOUND, bound), varies=True, has_grown=True)


class SizeHistory:
    """For calls whose inputs agree in all but their sizes."""

    def __init__(self, ranges: Mapping[Axis, tuple[int, float]] | None = None) -> None:
        """`ranges` has, for each axis, the least bound that is wanted and the largest size."""
        self._ranges = ranges or {}
        self.version = 0  # Plans for an earlier one are not needed again.
        self._groups: list[_Group] | None = None
        self._pinned: set[Axis] = set()
        self._axes: dict[Symbol, tuple[Axis, ...]] = {}
        self._last: Sequence[Shape] = ()

    def note(self, shapes: Sequence[Shape]) -> tuple[tuple[int | None, ...], ...]:
        """Returns `shapes` with None for each size that varies. An empty axis never does."""
        if self._groups is None:
            every = [
                (slot, axis) for slot, shape in enumerate(shapes) for axis in range(len(shape))
            ]
            self._groups = [_Group(tuple(axes), n) for n, axes in _by_size(every, shapes).items()]
        groups = [
            self._in_range(group.seen(axes, size), size)
            for group in self._groups
            for size, axes in _by_size(group.axes, shapes).items()
        ]
        if groups != self._groups:
            self.version += 1
            self._groups = self._in_step(groups, shapes)
        self._last = shapes
        varying = {axis for group in self._varying(shapes) for axis in group.axes}
        return tuple(
            tuple(None if (slot, axis) in varying else size for axis, size in enumerate(shape))
            for slot, shape in enumerate(shapes)
        )

    def _in_range(self, group: _Group, size: int) -> _Group:
        if not (group.varies and self._ranges):
            return group
        wanted, largest = zip(*(self._ranges[axis] for axis in group.axes), strict=True)
        return group._replace(bound=max(size, int(min(max(group.bound, *wanted), *largest))))

    def _varying(self, shapes: Sequence[Shape]) -> Iterable[_Group]:
        for group in self._groups or ():
            slot, axis = group.axes[0]
            if group.varies and shapes[slot][axis] and self._pinned.isdisjoint(group.axes):
                yield group

    def _in_step(self, groups: list[_Group], shapes: Sequence[Shape]) -> list[_Group]:
        """Sizes that grow in step, as a cache's and its mask's do, outgrow a bound together."""
        before = {axis: group for group in self._groups or () for axis in group.axes}

        def pace(group: _Group) -> tuple[int, int]:
            slot, axis = group.axes[0]
            return before[slot, axis].bound, shapes[slot][axis] - self._last[slot][axis]

        grown = {pace(x): x.bound for x in groups if self._last and x.bound > pace(x)[0]}
        return (
            [x._replace(bound=max(x.bound, grown.get(pace(x), 0))) for x in groups]
            if grown
            else groups
        )

    def symbolic(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The shapes that were noted last, with a new symbol for each group of axes that varies."""
        found: list[list[Any]] = list(map(list, shapes))
        self._axes = {}
        for group in self._varying(shapes):
            slot, axis = group.axes[0]
            symbol = Symbol(f"input{slot}.shape[{axis}]", 1, group.bound, shapes[slot][axis], now())
            self._axes[symbol] = group.axes
            for slot, axis in group.axes:
                found[slot][axis] = Size.of(symbol)
        return list(map(tuple, found))

    def pin(self, guards: Iterable[Guard] | None = None) -> bool:
        """Stop the sizes that `guards` fix from varying, or by default all. False if none did."""
        fixed = (
            self._axes
            if guards is None
            else symbols_in([x.size for x in guards if x.test == "fixed"])
        )
        axes = {axis for symbol in fixed for axis in self._axes.get(symbol, ())}
        self._pinned |= axes
        self.version += bool(axes)
        return bool(axes)


def _by_size(axes: Iterable[Axis], shapes: Sequence[Shape]) -> dict[int, list[Axis]]:
    found: dict[int, list[Axis]] = {}
    for slot, axis in axes:
        found.setdefault(shapes[slot][axis], []).append((slot, axis))
    return found
