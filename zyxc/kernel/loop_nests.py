"""Blocking, strip-mining and vector loops. Each generator yields inside the loops it opens."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from zyxc.kernel.emitter import Emitter
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.index import (
    ZERO,
    Index,
    LiveAxis,
    Variable,
    ceil_div,
    fixed,
    maximum,
    minimum,
    unflatten,
)
from zyxc.kernel.ir.loops import Kind


class Share(NamedTuple):
    """Number `part` of `parts` nearly equal, contiguous ranges of a loop's iterations."""

    part: Index = ZERO
    parts: int = 1

    def of(self, steps: int) -> tuple[Index, Index]:
        return self.part * steps // self.parts, (self.part + 1) * steps // self.parts

    def of_live(
        self, builder: Builder, steps: int, live: Live, step: int = 1
    ) -> tuple[Index, Index]:
        """Of those among `steps` strips of `step` elements that hold a live one."""
        first, stop = _trimmed(ZERO, fixed(steps), live, step)
        if not live or self.parts == 1:
            return (first, stop) if live else self.of(steps)
        count = (stop - first).clamped(0, steps)
        start, end = (first + builder.product(self.part + x, count) // self.parts for x in (0, 1))
        return start.at_most(steps), end.at_most(steps)

    def within(self, outer: Share) -> Share:
        return Share(outer.part * self.parts + self.part, outer.parts * self.parts)


WHOLE = Share()
Live: TypeAlias = tuple[Index, Index] | None  # the start and the end of what is in use


def live_range(axis: Variable, scale: int = 1) -> Live:
    return (axis.start * scale, axis.stop * scale) if isinstance(axis, LiveAxis) else None


def live_count(axis: Variable) -> Index:
    """Of an axis that is in use from its start."""
    return axis.stop if isinstance(axis, LiveAxis) else fixed(axis.extent)


@contextlib.contextmanager
def tasks(
    builder: Builder, axes: Sequence[Variable], counts: Mapping[Variable, Index] = {}
) -> Iterator[dict[Variable, Index]]:
    """A parallel loop over the live steps of `axes`, of which `counts` may know fewer."""
    known = {axis: counts.get(axis) or live_count(axis) for axis in axes}
    with builder.loop("task", live_volume(builder, known), Kind.PARALLEL) as task:
        yield live_unravel(builder, task, known)


def live_volume(builder: Builder, counts: Mapping[Variable, Index]) -> Index:
    return functools.reduce(builder.product, counts.values(), fixed(1))


def live_unravel(
    builder: Builder, flat: Index, counts: Mapping[Variable, Index]
) -> dict[Variable, Index]:
    if not any(count.terms for count in counts.values()):
        sizes = [max(1, count.offset) for count in counts.values()]  # perhaps under the extents
        return dict(zip(counts, unflatten(flat, sizes), strict=True))
    (outermost, *inner), found = counts, {}
    for axis in reversed(inner):
        flat, found[axis] = builder.divmod(flat, counts[axis])
    return found | {outermost: flat.at_most(outermost.extent - 1)}


def _trimmed(first: Index, stop: Index, live: Live, step: int = 1) -> tuple[Index, Index]:
    """Those of the strips from `first` to `stop` that hold a live element."""
    if not live:
        return first, stop
    return maximum(first, live[0] // step), minimum(stop, (live[1] + (step - 1)) // step)


class Blocks(NamedTuple):
    """`extent` cut into blocks of `size`, the last perhaps shorter."""

    extent: int
    size: int
    multiple: int  # that `size` is of
    live: Live = None
    group: int = 1  # If only the start of the axis is in use, blocks come in groups of this many.

    @classmethod
    def even(cls, extent: int, count: int, multiple: int, live: Live, group: int) -> Blocks:
        """About `count` blocks, whose size is a multiple of `multiple`."""
        return cls(
            extent, ceil_div(ceil_div(extent, multiple), count) * multiple, multiple, live, group
        )

    @property
    def number(self) -> int:
        return ceil_div(self.extent, self.size)

    @property
    def live_number(self) -> Index:
        """A shorter axis has fewer blocks, which divide it evenly."""
        if not self.live or self.live[0].high:
            return fixed(self.number)
        step = self.size * self.group
        groups = (self.live[1] + (step - 1)) // step
        return (groups * self.group).clamped(min(self.group, self.number), self.number)

    def span(self, builder: Builder, block: Index) -> Span:
        start, live = block * self.size, self.live
        if live and not live[0].high and self.number > 1:
            number, units = self.live_number, (live[1] + (self.multiple - 1)) // self.multiple
            each = builder.divmod(units + number - 1, number)[0].at_most(self.size // self.multiple)
            start = builder.product(block, each) * self.multiple
            live = ZERO, minimum(live[1], start + each * self.multiple)
        return Span(start, (self.extent - start).at_most(self.size), self.extent, live)


class Span(NamedTuple):
    """One block of an axis of `extent`. Only the axis's last block may leave a remainder."""

    start: Index
    length: Index
    extent: int
    live: Live = None

    @classmethod
    def whole(cls, extent: int, live: Live = None) -> Span:
        return cls(ZERO, fixed(extent), extent, live)

    @property
    def is_live(self) -> list[Index]:
        """Conditions that some of it is."""
        return _reaches(self.live, self.start)

    @property
    def _own_live(self) -> Live:
        if not self.live:
            return None
        first, stop = ((end - self.start).clamped(0, self.length.high) for end in self.live)
        return first, stop

    def blocks(self, builder: Builder, name: str, size: int) -> Iterator[Span]:
        """Loop over this span in blocks of `size`, with no separate code for the remainder."""
        if size >= self.length.high:
            yield self
            return
        first, stop = _trimmed(ZERO, (self.length + (size - 1)) // size, self._own_live, size)
        with builder.loop(name, stop, start=first) as block:
            length = self.length - block * size
            is_even = self.length.low == self.length.high and self.length.low % size == 0
            length = fixed(size) if is_even else length.clamped(1, size)
            yield Span(self.start + block * size, length, self.extent, self.live)

    def strips(
        self, builder: Builder, name: str, step: int, unroll: int = 1
    ) -> Iterator[tuple[Index, int]]:
        """Strip-mine: yields the offset and size of a strip of `step`, then of any remainder."""
        first, stop = _trimmed(ZERO, self.length // step, self._own_live, step)
        if stop.high:
            with builder.loop(name, stop, start=first, unroll=unroll) as strip:
                yield strip * step, step
        yield from self._remainder(builder, step)

    def strips_with_tail(
        self, builder: Builder, name: str, step: int, tail: int
    ) -> Iterator[tuple[Index, int]]:
        """`strips`, of which the last live one is only `tail` long if that is enough."""
        live, whole = self._own_live, self.length // step
        if not (live and tail and whole.high) or live[0].high:
            yield from self.strips(builder, name, step)
            return
        full = (live[1] + (step - tail - 1)) // step
        is_short = whole - full - 1, live[1] - full * step - 1
        with builder.loop(name, minimum(whole, full)) as strip:
            yield strip * step, step
        for _ in builder.when(*is_short):
            yield full.at_most(whole.high - 1) * step, tail
        yield from self._remainder(builder, step)

    def _remainder(self, builder: Builder, step: int) -> Iterator[tuple[Index, int]]:
        if rest := self.extent % step:
            start = self.length // step * step
            for _ in builder.when(self.length % step - 1, *_reaches(self._own_live, start)):
                yield start, rest


def _reaches(live: Live, at: Index) -> list[Index]:
    return [live[1] - at - 1] if live else []


def per_vector(outer: Emitter, axes: Sequence[Variable], start: Index, count: int) -> list[Emitter]:
    """Emitters that cover `count` elements, a vector each."""
    lanes, offsets = outer.lanes, range(0, count, outer.lanes)
    return [outer.vectorized(axes, start + at, min(lanes, count - at)) for at in offsets]


def vector_loop(
    outer: Emitter, axis: Variable, unroll: int, share: Share = WHOLE
) -> Iterator[list[Emitter]]:
    """Covers `axis` with up to `unroll` vectors at a time. The last share takes the remainder."""
    builder, step = outer.builder, outer.lanes * unroll
    whole, rest = divmod(axis.extent, step)
    if whole:
        start, stop = share.of_live(builder, whole, live_range(axis), step)
        with builder.loop(axis.name, stop, start=start) as strip:
            yield per_vector(outer, [axis], strip * step, step)
    if rest:
        is_live = _reaches(live_range(axis), fixed(whole * step))
        for _ in builder.when(share.part - (share.parts - 1), *is_live):
            yield per_vector(outer, [axis], fixed(whole * step), rest)


def loop_nest(outer: Emitter, axes: Sequence[Variable], share: Share = WHOLE) -> Iterator[Emitter]:
    """One serial loop for each axis, the outermost limited to `share`."""
    if not axes:
        yield outer
        return
    start, stop = share.of_live(outer.builder, axes[0].extent, live_range(axes[0]))
    with outer.builder.loop(axes[0].name, stop, start=start) as step:
        yield from loop_nest(outer.at({axes[0]: step}), axes[1:])
