"""The loops of a contraction: packing, the register tile, and the work on its result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from zyxc.kernel.builder import Builder
from zyxc.kernel.computation import Computation, Output
from zyxc.kernel.index import (
    ZERO,
    Index,
    Variable,
    ceil_div,
    fixed,
    ravel,
    unravel,
    volume,
)
from zyxc.kernel.loops import Access, Buffer, Kind, Space, Value
from zyxc.kernel.nest import Share, Span, nest, vectors
from zyxc.kernel.passes import accumulated, split_folds
from zyxc.kernel.rows import Rows
from zyxc.kernel.site import Site, Tile
from zyxc.kernel.target import Target, step_cycles
from zyxc.kernel.template import Built, Schedule
from zyxc.kernel.tiling import AHEAD, BY_BLOCK, BY_COLUMNS, Roles, Tiling

# Work on the result that takes at most this many cycles a vector is done straight from registers.
_LIGHT_FINISH = 3.0


class Product:
    """One schedule of one contraction.

    for each task: a block of rows by a block of columns
        for each block of depth
            pack the block of the right operand into panels, one per column of tiles
            for each row of tiles
                stage those rows of the left operand
                for each panel: sum one register tile
                after the last block of depth: finish those rows and store them
    """

    def __init__(
        self,
        computation: Computation,
        target: Target,
        roles: Roles,
        schedule: Schedule,
        built: Built,
    ) -> None:
        self._computation = computation
        self._target = target
        self._roles = roles
        self._schedule = schedule
        self._built = built
        self._lanes = lanes = target.lanes(computation)
        self._tiling = tiling = Tiling.of(roles, schedule, lanes)
        self._panel_width = schedule["vectors"] * lanes
        self._block_depth = tiling.block_depth(roles)
        self._outputs: Sequence[Output] = computation.outputs
        self._builder = builder = Builder(schedule["threads"])
        # Counts through the part of the cut depth axis that is in a block.
        self._step = Variable("k", tiling.steps.size)
        self._block_axes = [self._step, *roles.depth[tiling.cut + 1 :]]

        dtype, rows = roles.fold.dtype, schedule["rows"]
        self._panels = self._staged = self._sums = None
        if schedule["pack"] == BY_BLOCK:
            self._panels = builder.local("panels", dtype, tiling.columns.size * self._block_depth)
        if schedule["stage"]:
            self._staged = builder.local("staged", dtype, rows * self._staged_pitch + lanes)
        is_light = step_cycles([], computation.outputs, roles.column, lanes) <= _LIGHT_FINISH
        if tiling.is_summed_in_memory or not (is_light or tiling.depth_parts > 1):
            height = tiling.rows.size if tiling.is_summed_in_memory else rows
            self._sums = builder.local("sums", dtype, height * tiling.columns.size)

    @property
    def _staged_pitch(self) -> int:
        """An odd number of vectors, so that staged rows fall in different sets of the cache."""
        return (ceil_div(self._block_depth, self._lanes) | 1) * self._lanes

    def emit(self) -> None:
        roles, tiling, built, builder = self._roles, self._tiling, self._built, self._builder
        if self._schedule["pack"] == AHEAD:
            self._pack_ahead()
        part, finish = Variable("part", tiling.depth_parts), None
        if part.extent > 1:
            order = [*roles.outer, *roles.rows, roles.column]
            self._outputs, finish = split_folds(self._computation, part, order, built)
        down, across = Variable("m", tiling.rows.number), Variable("n", tiling.columns.number)
        blocks = [across, down] if self._schedule["divide"] == BY_COLUMNS else [down, across]
        built.functions.append(builder.function)
        with builder.loop("task", tiling.tasks, Kind.PARALLEL) as task:
            site = Site(builder, self._lanes, unravel(task, [part, *roles.outer, *blocks]))
            rows, columns = (
                tiling.rows.span(site.axes[down]),
                tiling.columns.span(site.axes[across]),
            )
            first, stop = Share(site.axes[part], part.extent).of(tiling.depth_blocks)
            if not tiling.is_summed_in_memory:
                stop = first + 1
            with builder.loop("depth", stop, start=first) as block:
                self._block(site, rows, columns, block, first - block, block + 1 - stop)
        if finish:
            finishing = Rows(finish, self._target)
            finishing.build(finishing.default, built)

    def _block(
        self, site: Site, rows: Span, columns: Span, block: Index, is_first: Index, is_last: Index
    ) -> None:
        """`is_first` and `is_last` hold where they are not negative."""
        builder, tiling = self._builder, self._tiling
        site, steps = self._enter_block(site, block)
        if self._schedule["pack"] == BY_BLOCK:
            self._pack(site, steps, columns)
        for down, height in rows.strips(builder, "row", self._schedule["rows"]):
            if self._staged:
                self._stage(site, steps, rows.start + down, height, self._staged)
            line = down if tiling.is_summed_in_memory else ZERO
            for across, width in columns.strips(builder, "panel", self._panel_width):
                sums = self._tile(site, steps, rows.start + down, height, columns, across, width)
                if self._sums:
                    self._keep(sums, line * tiling.columns.size + across, is_first, self._sums)
                    continue
                for row, row_sums in enumerate(sums):
                    at_row = site.at(unravel(rows.start + down + row, self._roles.rows))
                    sites = vectors(at_row, [self._roles.column], columns.start + across, width)
                    for each, total in zip(sites, row_sums, strict=True):
                        self._finish(each, builder.snapshot(total))
            for is_done in builder.branches([is_last]) if self._sums else ():
                if is_done:
                    self._finish_rows(site, rows.start + down, height, columns, line)

    def _enter_block(self, site: Site, block: Index) -> tuple[Site, Span]:
        chunk = Variable("chunk", self._tiling.steps.number)
        site = site.at(unravel(block, [*self._roles.depth[: self._tiling.cut], chunk]))
        return site, self._tiling.steps.span(site.axes[chunk])

    def _at_step(self, site: Site, steps: Span, step: Index, tile: Tile | None = None) -> Site:
        return site.at(
            {self._step: step, self._roles.depth[self._tiling.cut]: steps.start + step}, tile
        )

    def _depth(self, site: Site, steps: Span, unroll: int = 1) -> Iterator[Site]:
        """Every step of a block of depth."""
        builder, (_, *inner) = site.builder, self._block_axes
        with builder.loop("k", steps.length, unroll=1 if inner else unroll) as step:
            for outer in nest(self._at_step(site, steps, step), inner[:-1]):
                if not inner:
                    yield outer
                    continue
                with builder.loop("k", inner[-1].extent, unroll=unroll) as last:
                    yield outer.at({inner[-1]: last})

    def _depth_strips(self, site: Site, steps: Span) -> Iterator[tuple[Site, Index, int]]:
        """The same steps, as an offset and a count along the innermost axis, a vector at a time."""
        builder, (_, *inner) = site.builder, self._block_axes
        if not inner:
            for offset, count in steps.strips(builder, "k", self._lanes):
                yield site, offset, count
            return
        with builder.loop("k", steps.length) as step:
            for outer in nest(self._at_step(site, steps, step), inner[:-1]):
                for offset, count in Span.whole(inner[-1].extent).strips(builder, "k", self._lanes):
                    yield outer, offset, count

    def _at_innermost(
        self, site: Site, steps: Span, offset: Index, tile: Tile | None = None
    ) -> Site:
        if len(self._block_axes) == 1:
            return self._at_step(site, steps, offset, tile)
        return site.at({self._block_axes[-1]: offset}, tile)

    def _panel_index(self, site: Site, columns: Span, across: Index) -> Index:
        """Where the panel that starts `across` into the block is, at the site's step of depth."""
        if self._schedule["pack"] == BY_BLOCK:
            start, depth = across * self._block_depth, self._block_axes
        else:
            depth = self._roles.depth
            matrix = ravel(self._right_outer).substitute(site.axes) * self._padded_width
            start = (matrix + columns.start + across) * volume(depth)
        return start + ravel(depth).substitute(site.axes) * self._panel_width

    @property
    def _right_outer(self) -> list[Variable]:
        return [axis for axis in self._roles.outer if axis in self._roles.right.axes]

    @property
    def _padded_width(self) -> int:
        return ceil_div(self._roles.column.extent, self._panel_width) * self._panel_width

    def _pack_ahead(self) -> None:
        roles, tiling, outer = self._roles, self._tiling, self._right_outer
        size = volume(outer) * self._padded_width * volume(roles.depth)
        self._panels = Buffer(
            "panels", roles.fold.dtype, size, Space.WORKSPACE, roles.is_right_steady
        )
        builder = Builder(self._schedule["threads"], roles.is_right_steady)
        self._built.workspaces.append(self._panels)
        self._built.functions.append(builder.function)
        across, block = Variable("n", tiling.columns.number), Variable("k", tiling.depth_blocks)
        with builder.loop("task", volume([*outer, across, block]), Kind.PARALLEL) as task:
            site = Site(builder, self._lanes, unravel(task, [*outer, across, block]))
            self._pack(
                *self._enter_block(site, site.axes[block]), tiling.columns.span(site.axes[across])
            )

    def _pack(self, site: Site, steps: Span, columns: Span) -> None:
        builder, roles, lanes = site.builder, self._roles, self._lanes

        def copy(source: Site, across: Index, vector: Index) -> None:
            assert self._panels
            index = self._panel_index(source, columns, across) + vector * lanes
            builder.store(Access(self._panels, index, lanes), source.vector(roles.right))

        if not roles.is_right_transposed:
            for step in self._depth(site, steps):
                for across, width in columns.strips(builder, "panel", self._panel_width):
                    for at, source in enumerate(
                        vectors(step, [roles.column], columns.start + across, width)
                    ):
                        copy(source, across, fixed(at))
            return
        for across, width in columns.strips(builder, "panel", self._panel_width):
            for offset, count in Span.whole(width).strips(builder, "vector", lanes):
                strip = site.across([roles.column], columns.start + across + offset, count)
                for square, first, depth in self._depth_strips(strip, steps):
                    for at in range(depth):
                        tile = Tile(roles.depth[-1], at, depth)
                        copy(
                            self._at_innermost(square, steps, first + at, tile),
                            across,
                            offset // lanes,
                        )

    def _staged_index(self, site: Site, row: Index) -> Index:
        step = ravel(self._block_axes).substitute(site.axes)
        if self._roles.is_left_transposed:
            return step * self._schedule["rows"] + row
        return row * self._staged_pitch + step

    def _stage(self, site: Site, steps: Span, top: Index, height: int, staged: Buffer) -> None:
        """Whole vectors are stored: what spills past one strip is overwritten by the next."""
        builder, roles, lanes = self._builder, self._roles, self._lanes
        if roles.is_left_transposed:
            for step in self._depth(site, steps):
                for at, source in enumerate(vectors(step, roles.rows, top, height)):
                    index = self._staged_index(step, fixed(at * lanes))
                    builder.store(Access(staged, index, lanes), source.vector(roles.left))
            return
        with builder.loop("row", height) as row:
            for outer, offset, count in self._depth_strips(
                site.at(unravel(top + row, roles.rows)), steps
            ):
                lane = Variable("lane", count)
                source = self._at_innermost(outer, steps, offset + lane.index)
                source.lane = lane
                index = self._staged_index(self._at_innermost(outer, steps, offset), row)
                builder.store(Access(staged, index, lanes), source.vector(roles.left))

    def _tile(
        self,
        site: Site,
        steps: Span,
        top: Index,
        height: int,
        columns: Span,
        across: Index,
        width: int,
    ) -> list[list[Value]]:
        builder, roles, lanes = self._builder, self._roles, self._lanes
        zero = builder.constant(0, roles.fold.dtype, lanes)
        sums = [[builder.mutable(zero) for _ in range(0, width, lanes)] for _ in range(height)]
        for step in self._depth(site, steps, self._schedule["unroll"]):
            if self._panels:
                panel = self._panel_index(step, columns, across)
                accesses = (
                    Access(self._panels, panel + at, lanes) for at in range(0, width, lanes)
                )
                rights = [builder.load(access, lanes) for access in accesses]
            else:
                sites = vectors(step, [roles.column], columns.start + across, width)
                rights = [each.vector(roles.right) for each in sites]
            for row, row_sums in enumerate(sums):
                if self._staged:
                    left = builder.load(Access(self._staged, self._staged_index(step, fixed(row))))
                else:
                    left = step.at(unravel(top + row, roles.rows)).value(roles.left)
                for total, right in zip(row_sums, rights, strict=True):
                    builder.assign(total, accumulated(builder, roles.fold, total, [left, right]))
        return sums

    def _keep(self, sums: list[list[Value]], corner: Index, is_first: Index, kept: Buffer) -> None:
        builder, lanes = self._builder, self._lanes
        for starts in builder.branches([is_first]):
            for row, row_sums in enumerate(sums):
                for at, total in enumerate(row_sums):
                    access = Access(
                        kept, corner + (row * self._tiling.columns.size + at * lanes), lanes
                    )
                    if not starts:
                        total = builder.apply(
                            self._roles.fold.combine, builder.load(access, lanes), total
                        )
                    builder.store(access, total)

    def _finish_rows(self, site: Site, top: Index, height: int, columns: Span, line: Index) -> None:
        builder, roles, lanes = self._builder, self._roles, self._lanes
        assert self._sums
        with builder.loop("row", height) as row:
            at_row = site.at(unravel(top + row, roles.rows))
            for across, count in columns.strips(builder, "column", lanes):
                access = Access(
                    self._sums, (line + row) * self._tiling.columns.size + across, lanes
                )
                each = at_row.across([roles.column], columns.start + across, count)
                self._finish(each, builder.load(access, lanes))

    def _finish(self, site: Site, total: Value) -> None:
        site.known[self._roles.fold] = total
        site.write(self._outputs)
