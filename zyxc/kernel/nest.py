"""Loop patterns that templates share. Each generator yields from inside the loops it opens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zyxc.kernel.builder import Builder
from zyxc.kernel.index import ZERO, Index, Variable, ceil_div, fixed
from zyxc.kernel.site import Site


class Share(NamedTuple):
    """Number `part` of `parts` nearly equal runs of a loop's steps."""

    part: Index = ZERO
    parts: int = 1

    def of(self, steps: int) -> tuple[Index, Index]:
        return self.part * steps // self.parts, (self.part + 1) * steps // self.parts

    def within(self, outer: Share) -> Share:
        return Share(outer.part * self.parts + self.part, outer.parts * self.parts)


WHOLE = Share()


class Blocks(NamedTuple):
    """`extent` cut into blocks of `size`, the last perhaps shorter."""

    extent: int
    size: int

    @classmethod
    def even(cls, extent: int, count: int, multiple: int) -> Blocks:
        """About `count` blocks, each a `multiple` of some size."""
        return cls(extent, ceil_div(ceil_div(extent, multiple), count) * multiple)

    @property
    def number(self) -> int:
        return ceil_div(self.extent, self.size)

    def span(self, block: Index) -> Span:
        length = (self.extent - block * self.size).at_most(self.size)
        return Span(block * self.size, length, self.extent)


class Span(NamedTuple):
    """One block of an axis of `extent`. Only the last may be no multiple of a step within it."""

    start: Index
    length: Index
    extent: int

    @classmethod
    def whole(cls, extent: int) -> Span:
        return cls(ZERO, fixed(extent), extent)

    def blocks(self, builder: Builder, name: str, size: int) -> Iterator[Span]:
        """This span in smaller ones of `size`, all from one loop."""
        if size >= self.length.high:
            yield self
            return
        with builder.loop(name, (self.length + (size - 1)) // size) as block:
            length = self.length - block * size
            is_even = self.length.low == self.length.high and self.length.low % size == 0
            length = fixed(size) if is_even else length.clamped(1, size)
            yield Span(self.start + block * size, length, self.extent)

    def strips(
        self, builder: Builder, name: str, step: int, unroll: int = 1
    ) -> Iterator[tuple[Index, int]]:
        """The offset and size of each strip of `step`, and of the shorter one that may remain."""
        whole = self.length // step
        if whole.high:
            with builder.loop(name, whole, unroll=unroll) as strip:
                yield strip * step, step
        if rest := self.extent % step:
            for _ in builder.when(self.length % step - 1):
                yield whole * step, rest


def vectors(site: Site, axes: Sequence[Variable], start: Index, count: int) -> list[Site]:
    """Sites that cover `count` elements, a vector each."""
    lanes = site.lanes
    return [site.across(axes, start + at, min(lanes, count - at)) for at in range(0, count, lanes)]


def sweep(site: Site, axis: Variable, unroll: int, share: Share = WHOLE) -> Iterator[list[Site]]:
    """Covers `axis` with up to `unroll` vectors at a time. The last share takes the remainder."""
    builder, step = site.builder, site.lanes * unroll
    whole, rest = divmod(axis.extent, step)
    if whole:
        start, stop = share.of(whole)
        with builder.loop(axis.name, stop, start=start) as strip:
            yield vectors(site, [axis], strip * step, step)
    if rest:
        for _ in builder.when(share.part - (share.parts - 1)):
            yield vectors(site, [axis], fixed(whole * step), rest)


def nest(site: Site, axes: Sequence[Variable], share: Share = WHOLE) -> Iterator[Site]:
    """One serial loop for each axis, the outermost limited to `share`."""
    if not axes:
        yield site
        return
    start, stop = share.of(axes[0].extent)
    with site.builder.loop(axes[0].name, stop, start=start) as step:
        yield from nest(site.at({axes[0]: step}), axes[1:])
