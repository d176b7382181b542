"""The loops of a contraction: the register tile, and the work on its result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from zyxc.graph.memory import CACHE_LINE
from zyxc.kernel.builder import Builder
from zyxc.kernel.computation import Computation, Output
from zyxc.kernel.index import ZERO, Index, Variable, unravel
from zyxc.kernel.loops import Access, Buffer, Kind, Value
from zyxc.kernel.nest import Share, Span, vectors
from zyxc.kernel.operands import Depth, Left, Right
from zyxc.kernel.passes import accumulated, split_folds
from zyxc.kernel.rows import Rows
from zyxc.kernel.site import Site
from zyxc.kernel.target import step_cycles
from zyxc.kernel.template import Built
from zyxc.kernel.tiling import BY_COLUMNS, Tiling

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

    def __init__(self, computation: Computation, tiling: Tiling, built: Built) -> None:
        self._computation = computation
        self._tiling = tiling
        self._built = built
        self._outputs: Sequence[Output] = computation.outputs
        self._builder = builder = Builder(tiling.schedule["threads"])
        self._right, self._left = Right(tiling, builder, built), Left(tiling, builder)
        # Sums wait here for further blocks of depth, or for work that is too long to unroll.
        self._sums = None
        cycles = step_cycles([], computation.outputs, tiling.roles.column, tiling.lanes)
        if tiling.is_summed_in_memory or (cycles > _LIGHT_FINISH and tiling.depth_parts == 1):
            height = tiling.rows.size if tiling.is_summed_in_memory else tiling.height
            self._sums = builder.local("sums", tiling.roles.fold.dtype, height * self._sums_pitch)

    @property
    def _sums_pitch(self) -> int:
        return self._tiling.columns.size + CACHE_LINE // 4

    def emit(self) -> None:
        tiling, roles, builder = self._tiling, self._tiling.roles, self._builder
        part, finish = Variable("part", tiling.depth_parts), None
        if part.extent > 1:
            order = [*roles.outer, *roles.rows, roles.column]
            self._outputs, finish = split_folds(self._computation, part, order, self._built)
        blocks = [tiling.row_block, tiling.column_block]
        if tiling.schedule["divide"] == BY_COLUMNS:
            blocks.reverse()
        self._built.functions.append(builder.function)
        with builder.loop("task", tiling.tasks, Kind.PARALLEL) as task:
            site = Site(builder, tiling.lanes, unravel(task, [part, *roles.outer, *blocks]))
            first, stop = Share(site.axes[part], part.extent).of(tiling.depth_block.extent)
            if not tiling.is_summed_in_memory:
                stop = first + 1
            with builder.loop("depth", stop, start=first) as block:
                depth = Depth(site.at({tiling.depth_block: block}), tiling)
                self._block(depth, first - block, block + 1 - stop)
        if finish:
            finishing = Rows(finish, tiling.target)
            finishing.build(finishing.default, self._built)

    def _block(self, depth: Depth, is_first: Index, is_last: Index) -> None:
        """`is_first` and `is_last` hold where they are not negative."""
        builder, tiling, site = self._builder, self._tiling, depth.site
        rows, columns = tiling.rows_at(site), tiling.columns_at(site)
        self._right.prepare(depth)
        for group in rows.blocks(builder, "group", self._left.group):
            self._left.prepare_group(depth, group)
            for down, height in group.strips(builder, "row", tiling.height):
                top = group.start + down
                line = top - rows.start if tiling.is_summed_in_memory else ZERO
                self._left.prepare_tile(depth, top, height)
                for across, width in columns.strips(builder, "panel", tiling.width):
                    left = columns.start + across
                    sums = self._tile(depth, group, down, height, across, width)
                    if self._sums:
                        self._keep(sums, self._sums, line * self._sums_pitch + across, is_first)
                        continue
                    for at_row, totals in zip(self._rows(site, top, height), sums, strict=True):
                        sites = vectors(at_row, [tiling.roles.column], left, width)
                        for each, total in zip(sites, totals, strict=True):
                            self._finish(each, builder.snapshot(total))
                if self._sums:
                    for _ in builder.when(is_last):
                        self._finish_rows(site, top, height, self._sums, line)

    def _rows(self, site: Site, top: Index, height: int) -> Iterator[Site]:
        return (site.at(unravel(top + row, self._tiling.roles.rows)) for row in range(height))

    def _tile(
        self, depth: Depth, group: Span, down: Index, height: int, across: Index, width: int
    ) -> list[list[Value]]:
        builder, tiling = self._builder, self._tiling
        fold, dot = tiling.roles.fold, tiling.roles.dot
        zero = builder.constant(0, fold.dtype, tiling.lanes)
        sums = [[builder.mutable(zero) for _ in range(0, width, zero.lanes)] for _ in range(height)]
        into_block = group.start + down - tiling.rows_at(depth.site).start
        for word in depth.words(depth.site, tiling.schedule["unroll"]):
            rights = self._right.read(depth, word, across, width)
            self._right.fetch_next_block(depth, word[0], into_block, across)
            for row, totals in enumerate(sums):
                left = self._left.read(depth, word, group, down, row)
                for total, right in zip(totals, rights, strict=True):
                    if dot:
                        builder.assign(total, dot.accumulated(builder, total, left, right))
                    else:
                        builder.assign(total, accumulated(builder, fold, total, [left, right]))
        return sums

    def _keep(self, sums: list[list[Value]], kept: Buffer, corner: Index, is_first: Index) -> None:
        builder, lanes, combine = self._builder, self._tiling.lanes, self._tiling.roles.fold.combine
        for starts in builder.branches([is_first]):
            for row, totals in enumerate(sums):
                for at, total in enumerate(totals):
                    access = Access(kept, corner + (row * self._sums_pitch + at * lanes), lanes)
                    if not starts:
                        total = builder.apply(combine, builder.load(access, lanes), total)
                    builder.store(access, total)

    def _finish_rows(self, site: Site, top: Index, height: int, kept: Buffer, line: Index) -> None:
        builder, roles, lanes = self._builder, self._tiling.roles, self._tiling.lanes
        columns = self._tiling.columns_at(site)
        with builder.loop("row", height) as row:
            at_row = site.at(unravel(top + row, roles.rows))
            for across, count in columns.strips(builder, "column", lanes):
                access = Access(kept, (line + row) * self._sums_pitch + across, lanes)
                each = at_row.across([roles.column], columns.start + across, count)
                self._finish(each, builder.load(access, lanes))

    def _finish(self, site: Site, total: Value) -> None:
        site.known[self._tiling.roles.fold] = total
        site.write(self._outputs)
