"""How a contraction's operands reach its register tile: in place, or copied into better order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from zyxc.graph.memory import CACHE_LINE
from zyxc.kernel.builder import Builder
from zyxc.kernel.computation import Element, Expression
from zyxc.kernel.dots import WORD, narrow_source, word_of
from zyxc.kernel.index import (
    Index,
    Variable,
    ceil_div,
    fixed,
    flatten,
    ravel,
    unravel,
    volume,
)
from zyxc.kernel.loops import Access, Buffer, Kind, Space, Value
from zyxc.kernel.nest import Span, nest, vectors
from zyxc.kernel.site import Site, Tile
from zyxc.kernel.template import Built
from zyxc.kernel.tiling import AHEAD, BY_BLOCK, Tiling

# Rows that lie across memory are staged this many at a time, so that whole lines are used.
_STAGED_ROWS = 48

# The steps of depth that the tile takes at once: one, or as many as a dot product has in a word.
Word: TypeAlias = Sequence[Site]


class Depth:
    """The loops over one block of depth, at a site that has a value for `tiling.depth_block`."""

    def __init__(self, site: Site, tiling: Tiling) -> None:
        depth, chunk = tiling.roles.depth, Variable("chunk", tiling.steps.number)
        self.site = site.at(unravel(site.axes[tiling.depth_block], [*depth[: tiling.cut], chunk]))
        self._span = tiling.steps.span(self.site.axes[chunk])
        self._cut, *self._inner = depth[tiling.cut :]
        self._step = Variable("k", tiling.steps.size)
        self._roles = tiling.roles
        self._extents = [axis.extent for axis in (self._step, *self._inner)]
        self._extents[-1] += -self._extents[-1] % tiling.roles.per_word

    def offset(self, site: Site) -> Index:
        """How many steps into the block `site` is, if every word is whole."""
        steps = [axis.index for axis in (self._step, *self._inner)]
        return flatten(steps, self._extents).substitute(site.axes)

    def position(self, site: Site) -> Index:
        """How many words into the block `site` is."""
        return self.offset(site) // self._roles.per_word

    def joined(self, word: Word, operand: Expression) -> Value:
        """The values of `operand` at the steps of `word`, as the tile multiplies them."""
        values = [site.value(operand) for site in word]
        return word_of(word[0].builder, values) if self._roles.dot else values[0]

    def joined_vectors(
        self, word: Word, operand: Expression, axes: Sequence[Variable], start: Index, count: int
    ) -> Iterator[Value]:
        """Likewise for `count` elements along `axes`."""
        for sites in zip(*(vectors(step, axes, start, count) for step in word), strict=True):
            yield word[0].builder.splat(self.joined(sites, operand), word[0].lanes)

    def _at_step(self, site: Site, step: Index, tile: Tile | None = None) -> Site:
        return site.at({self._step: step, self._cut: self._span.start + step}, tile)

    def at_innermost(self, site: Site, offset: Index, tile: Tile | None = None) -> Site:
        if self._inner:
            return site.at({self._inner[-1]: offset}, tile)
        return self._at_step(site, offset, tile)

    def _around_innermost(self, site: Site) -> Iterator[tuple[Site, Span]]:
        if not self._inner:
            yield site, self._span
            return
        with site.builder.loop("k", self._span.length) as step:
            for outer in nest(self._at_step(site, step), self._inner[:-1]):
                yield outer, Span.whole(self._inner[-1].extent)

    def words(self, site: Site, unroll: int = 1) -> Iterator[Word]:
        for outer, span in self._around_innermost(site):
            for offset, count in span.strips(site.builder, "k", self._roles.per_word, unroll):
                yield [self.at_innermost(outer, offset + at) for at in range(count)]

    def strips(self, site: Site) -> Iterator[tuple[Site, Index, int]]:
        """The same steps, as an offset and a count along the innermost axis, a vector at a time."""
        for outer, span in self._around_innermost(site):
            for offset, count in span.strips(site.builder, "k", site.lanes):
                yield outer, offset, count


class Right:
    """The operand that is read in vectors. Packed, it is one panel for each column of tiles."""

    def __init__(self, tiling: Tiling, builder: Builder, built: Built) -> None:
        self._tiling = tiling
        roles, pack = tiling.roles, tiling.schedule["pack"]
        self._block_size = tiling.columns.size * tiling.block_depth
        # What tells the blocks of the buffer apart, in the order that a thread comes to them.
        self._blocks: list[Variable] = []
        self._panels = None
        # Weights come from main memory, so they stay narrow even if the tile has to widen them.
        narrow = narrow_source(roles.right) if pack == AHEAD and roles.is_right_steady else None
        self._packed = narrow or roles.right
        dtype = WORD if roles.dot else self._packed.dtype
        if pack == BY_BLOCK:
            self._panels = builder.local("panels", dtype, self._block_size)
        elif pack == AHEAD:
            outer = [axis for axis in roles.outer if axis in roles.right.axes]
            self._blocks = [*outer, tiling.column_block, tiling.depth_block]
            size, is_steady = volume(self._blocks) * self._block_size, roles.is_right_steady
            self._panels = Buffer("panels", dtype, size, Space.WORKSPACE, is_steady)
            built.workspaces.append(self._panels)
            ahead = Builder(tiling.schedule["threads"], is_steady)
            built.functions.append(ahead.function)
            with ahead.loop("task", volume(self._blocks), Kind.PARALLEL) as task:
                site = Site(ahead, tiling.lanes, unravel(task, self._blocks))
                self._pack(Depth(site, tiling), self._panels)

    def prepare(self, depth: Depth) -> None:
        if self._panels and not self._blocks:
            self._pack(depth, self._panels)

    def _panel(self, site: Site, across: Index) -> Index:
        block = ravel(self._blocks).substitute(site.axes)
        return block * self._block_size + across * self._tiling.block_depth

    def _pack(self, depth: Depth, panels: Buffer) -> None:
        tiling, site = self._tiling, depth.site
        builder, roles, lanes = site.builder, tiling.roles, tiling.lanes
        columns = tiling.columns_at(site)

        def store(value: Value, word: Word, across: Index, offset: Index) -> None:
            index = self._panel(site, across) + depth.position(word[0]) * tiling.width + offset
            builder.store(Access(panels, index, lanes), builder.splat(value, lanes))

        if not roles.is_right_transposed:
            for word in depth.words(site):
                for across, width in columns.strips(builder, "panel", tiling.width):
                    start = columns.start + across
                    values = depth.joined_vectors(word, self._packed, [roles.column], start, width)
                    for at, value in enumerate(values):
                        store(value, word, across, fixed(at * lanes))
            return
        for across, width in columns.strips(builder, "panel", tiling.width):
            for offset, count in Span.whole(width).strips(builder, "vector", lanes):
                strip = site.across([roles.column], columns.start + across + offset, count)
                for square, first, steps in depth.strips(strip):
                    sites = [
                        depth.at_innermost(square, first + at, Tile(roles.depth[-1], at, steps))
                        for at in range(steps)
                    ]
                    for at in range(0, steps, roles.per_word):
                        word = sites[at : at + roles.per_word]
                        store(depth.joined(word, self._packed), word, across, offset)

    def read(self, depth: Depth, word: Word, across: Index, width: int) -> list[Value]:
        tiling, roles, lanes, step = self._tiling, self._tiling.roles, self._tiling.lanes, word[0]
        if not self._panels:
            start = tiling.columns_at(step).start + across
            return list(depth.joined_vectors(word, roles.right, [roles.column], start, width))
        index = self._panel(step, across) + depth.position(step) * tiling.width
        accesses = (Access(self._panels, index + at, lanes) for at in range(0, width, lanes))
        values = [step.builder.load(access, lanes) for access in accesses]
        return values if roles.dot else [step.builder.cast(x, roles.fold.dtype) for x in values]

    def fetch_next_block(self, depth: Depth, step: Site, down: Index, across: Index) -> None:
        """Weights come from main memory, so each row of tiles asks for a share of the next ones."""
        tiling = self._tiling
        if self._panels and self._blocks and self._panels.nbytes > tiling.target.level2_bytes:
            pace = ceil_div(tiling.width * tiling.height, tiling.rows.size)
            walked = down // tiling.height * tiling.block_depth + depth.position(step)
            following = self._panel(step, across) + self._block_size
            step.builder.prefetch(self._panels, following + walked * pace)


class Left:
    """The operand whose elements are spread over the lanes, one for each row of a tile."""

    def __init__(self, tiling: Tiling, builder: Builder) -> None:
        self._tiling = tiling
        roles = tiling.roles
        self._is_across = bool(tiling.schedule["stage"]) and roles.is_left_transposed
        dtype = WORD if roles.dot and self._is_across else roles.left.dtype
        # The rows that are staged together: a tile's, or several tiles' if they lie across memory.
        tiles = ceil_div(min(_STAGED_ROWS, tiling.rows.size), tiling.height)
        self.group = tiles * tiling.height if self._is_across else tiling.rows.size
        # An odd number of lines, so that the staged strips fall in different sets of the cache.
        line = CACHE_LINE // dtype.itemsize
        strip = tiling.block_depth * (tiling.height if self._is_across else roles.per_word)
        self._pitch = (ceil_div(strip + tiling.lanes, line) | 1) * line
        size = self._pitch * (tiles if self._is_across else tiling.height)
        self._staged = builder.local("staged", dtype, size) if tiling.schedule["stage"] else None

    def prepare_group(self, depth: Depth, rows: Span) -> None:
        """Whole vectors are stored: what spills past one step is overwritten by the next."""
        if not (self._staged and self._is_across):
            return
        tiling, roles, builder = self._tiling, self._tiling.roles, depth.site.builder
        for word in depth.words(depth.site):
            for down, height in rows.strips(builder, "row", tiling.height):
                values = depth.joined_vectors(
                    word, roles.left, roles.rows, rows.start + down, height
                )
                for at, value in enumerate(values):
                    index = self._index(depth, word[0], down, fixed(at * tiling.lanes))
                    builder.store(Access(self._staged, index, tiling.lanes), value)

    def prepare_tile(self, depth: Depth, top: Index, height: int) -> None:
        if not self._staged or self._is_across:
            return
        roles, builder = self._tiling.roles, depth.site.builder
        with builder.loop("row", height) as row:
            for outer, offset, count in depth.strips(depth.site.at(unravel(top + row, roles.rows))):
                lane = Variable("lane", count)
                source = depth.at_innermost(outer, offset + lane.index)
                source.lane = lane
                index = self._index(depth, depth.at_innermost(outer, offset), top, row)
                value = source.vector(roles.left)
                if count % roles.per_word:  # The rest of the last word is multiplied too.
                    value = source.mask(value, builder.constant(0, value.dtype))
                builder.store(Access(self._staged, index, outer.lanes), value)

    def _index(self, depth: Depth, step: Site, down: Index, row: Index) -> Index:
        height = self._tiling.height
        if self._is_across:
            return down // height * self._pitch + depth.position(step) * height + row
        return row * self._pitch + depth.offset(step)

    def read(self, depth: Depth, word: Word, group: Span, down: Index, row: int) -> Value:
        """The element, or the word, for `row` of the tile that starts `down` rows into `group`."""
        roles, builder = self._tiling.roles, word[0].builder
        if self._staged:
            index = self._index(depth, word[0], down, fixed(row))
            if roles.dot and not self._is_across:
                return builder.load_words(Access(self._staged, index, roles.per_word))
            return builder.load(Access(self._staged, index))
        left = roles.left
        assert isinstance(left, Element)
        word = [step.at(unravel(group.start + down + row, roles.rows)) for step in word]
        if roles.dot and len(word) == roles.per_word:
            return builder.load_words(Access(left.buffer, word[0].address(left), roles.per_word))
        return depth.joined(word, left)
