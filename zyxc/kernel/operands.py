"""How a contraction's operands reach its register tile: in place, or copied into better order."""

from __future__ import annotations

from collections.abc import Iterator

from zyxc.graph.memory import CACHE_LINE
from zyxc.kernel.builder import Builder
from zyxc.kernel.index import (
    Index,
    Variable,
    ceil_div,
    fixed,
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


class Depth:
    """The loops over one block of depth, at a site that has a value for `tiling.depth_block`."""

    def __init__(self, site: Site, tiling: Tiling) -> None:
        depth, chunk = tiling.roles.depth, Variable("chunk", tiling.steps.number)
        self.site = site.at(unravel(site.axes[tiling.depth_block], [*depth[: tiling.cut], chunk]))
        self._span = tiling.steps.span(self.site.axes[chunk])
        self._cut, *self._inner = depth[tiling.cut :]
        self._step = Variable("k", tiling.steps.size)

    def position(self, site: Site) -> Index:
        """How many steps into the block `site` is."""
        return ravel([self._step, *self._inner]).substitute(site.axes)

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

    def steps(self, site: Site, unroll: int = 1) -> Iterator[Site]:
        for outer, span in self._around_innermost(site):
            with site.builder.loop("k", span.length, unroll=unroll) as offset:
                yield self.at_innermost(outer, offset)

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
        if pack == BY_BLOCK:
            self._panels = builder.local("panels", roles.fold.dtype, self._block_size)
        elif pack == AHEAD:
            outer = [axis for axis in roles.outer if axis in roles.right.axes]
            self._blocks = [*outer, tiling.column_block, tiling.depth_block]
            size, is_steady = volume(self._blocks) * self._block_size, roles.is_right_steady
            self._panels = Buffer("panels", roles.fold.dtype, size, Space.WORKSPACE, is_steady)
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

        def copy(source: Site, across: Index, offset: Index) -> None:
            index = self._panel(site, across) + depth.position(source) * tiling.width + offset
            builder.store(Access(panels, index, lanes), source.vector(roles.right))

        if not roles.is_right_transposed:
            for step in depth.steps(site):
                for across, width in columns.strips(builder, "panel", tiling.width):
                    sources = vectors(step, [roles.column], columns.start + across, width)
                    for at, source in enumerate(sources):
                        copy(source, across, fixed(at * lanes))
            return
        for across, width in columns.strips(builder, "panel", tiling.width):
            for offset, count in Span.whole(width).strips(builder, "vector", lanes):
                strip = site.across([roles.column], columns.start + across + offset, count)
                for square, first, steps in depth.strips(strip):
                    for at in range(steps):
                        tile = Tile(roles.depth[-1], at, steps)
                        copy(depth.at_innermost(square, first + at, tile), across, offset)

    def read(self, depth: Depth, step: Site, across: Index, width: int) -> list[Value]:
        tiling, lanes = self._tiling, self._tiling.lanes
        if not self._panels:
            start = tiling.columns_at(step).start + across
            sites = vectors(step, [tiling.roles.column], start, width)
            return [site.vector(tiling.roles.right) for site in sites]
        index = self._panel(step, across) + depth.position(step) * tiling.width
        accesses = (Access(self._panels, index + at, lanes) for at in range(0, width, lanes))
        return [step.builder.load(access, lanes) for access in accesses]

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
        roles, dtype = tiling.roles, tiling.roles.fold.dtype
        self._is_across = bool(tiling.schedule["stage"]) and roles.is_left_transposed
        # The rows that are staged together: a tile's, or several tiles' if they lie across memory.
        tiles = ceil_div(min(_STAGED_ROWS, tiling.rows.size), tiling.height)
        self.group = tiles * tiling.height if self._is_across else tiling.rows.size
        # An odd number of lines, so that the staged strips fall in different sets of the cache.
        line = CACHE_LINE // dtype.itemsize
        strip = tiling.block_depth * (tiling.height if self._is_across else 1)
        self._pitch = (ceil_div(strip + tiling.lanes, line) | 1) * line
        size = self._pitch * (tiles if self._is_across else tiling.height)
        self._staged = builder.local("staged", dtype, size) if tiling.schedule["stage"] else None

    def prepare_group(self, depth: Depth, rows: Span) -> None:
        """Whole vectors are stored: what spills past one step is overwritten by the next."""
        if not (self._staged and self._is_across):
            return
        tiling, builder = self._tiling, depth.site.builder
        for step in depth.steps(depth.site):
            for down, height in rows.strips(builder, "row", tiling.height):
                sources = vectors(step, tiling.roles.rows, rows.start + down, height)
                for at, source in enumerate(sources):
                    index = self._index(depth, step, down, fixed(at * tiling.lanes))
                    access = Access(self._staged, index, tiling.lanes)
                    builder.store(access, source.vector(tiling.roles.left))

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
                builder.store(Access(self._staged, index, outer.lanes), source.vector(roles.left))

    def _index(self, depth: Depth, step: Site, down: Index, row: Index) -> Index:
        height = self._tiling.height
        if self._is_across:
            return down // height * self._pitch + depth.position(step) * height + row
        return row * self._pitch + depth.position(step)

    def read(self, depth: Depth, step: Site, group: Span, down: Index, row: int) -> Value:
        """The element for `row` of the tile that starts `down` rows into `group`."""
        if self._staged:
            index = self._index(depth, step, down, fixed(row))
            return step.builder.load(Access(self._staged, index))
        roles = self._tiling.roles
        return step.at(unravel(group.start + down + row, roles.rows)).value(roles.left)
