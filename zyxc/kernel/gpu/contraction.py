"""The GPU template for contractions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from zyxc.kernel.computation import Computation, Output
from zyxc.kernel.gpu.grid import grid
from zyxc.kernel.gpu.panels import Matrices, Panel
from zyxc.kernel.gpu.registers import RegisterTile, Spread
from zyxc.kernel.gpu.rows import MOST_PARTS, GpuRows, finishing_load
from zyxc.kernel.gpu.target import GpuTarget, Load, operations
from zyxc.kernel.gpu.template import GpuTemplate, covering, powers_of_two
from zyxc.kernel.index import Index, Variable, ceil_div, unravel, volume
from zyxc.kernel.loops import Value
from zyxc.kernel.passes import split_folds
from zyxc.kernel.site import Site
from zyxc.kernel.template import Built, Schedule

_MOST_SUM_BYTES = 256  # in one thread's registers
_MOST_REGISTERS = 1 << 15  # of a group, at two for each word of sums and a few dozen more
_LONGEST_SUM = 1 << 14  # steps for one float accumulator, where splitting can keep to that
_FINISHING_OPERATIONS = 2400  # the most that a default tile's results may unroll to
# Threads down and across, and the rows and columns of each.
_TILES = ((16, 16, 8, 8), (16, 16, 4, 4), (32, 8, 4, 4), (8, 8, 4, 4), (16, 16, 2, 2), (8, 8, 1, 1))
_WORST_CACHE_MISSES = 0.25  # of the loads that fill panels


class GpuContraction(GpuTemplate):
    """A group computes a block of the result from panels in its memory, each thread a tile.

    down, across: the group's threads along the rows and along the columns
    rows, columns: the size of each thread's tile
    depth: steps in a panel
    vector: the most elements for a thread to load at once
    split: groups that share a block's depth; a second function adds their parts
    """

    name = "gpu-contraction"

    def __init__(self, computation: Computation, target: GpuTarget, matrices: Matrices) -> None:
        super().__init__(computation, target)
        self._matrices = matrices
        self._height, self._width = volume(matrices.left.axes), volume(matrices.right.axes)
        self._depth = volume(computation.reduced)

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        return {
            "down": powers_of_two(1, 32),
            "across": powers_of_two(1, 32),
            "rows": powers_of_two(1, 8),
            "columns": powers_of_two(1, 16),
            "depth": powers_of_two(4, 32),
            "vector": (1, 4),
            "split": powers_of_two(1, MOST_PARTS),
        }

    @property
    def sizes(self) -> tuple[int, ...]:
        _, batch, *sides = self._matrices
        traits = (16**side.lies_along_depth for side in sides)
        return volume(batch), self._height, self._width, self._depth, *traits

    def _settle(self, schedule: Schedule) -> Schedule | None:
        for side, each, extent in (
            ("down", "rows", self._height),
            ("across", "columns", self._width),
        ):
            schedule[side] = min(schedule[side], covering(extent))
            schedule[each] = min(schedule[each], covering(extent) // schedule[side])
        schedule["depth"] = min(schedule["depth"], max(4, covering(self._depth)))
        fewest = min(MOST_PARTS, covering(ceil_div(self._depth, _LONGEST_SUM)))
        most = covering(ceil_div(self._depth, schedule["depth"]))
        schedule["split"] = max(fewest, min(schedule["split"], most))
        panels, threads = self._panels(schedule), schedule["down"] * schedule["across"]
        if all(panel.lanes == 1 for panel in panels):
            schedule["vector"] = 1
        sums = schedule["rows"] * schedule["columns"] * max(4, self._matrices.fold.dtype.itemsize)
        is_legal = (
            threads <= self.target.group_threads
            and sums <= _MOST_SUM_BYTES
            and threads * (sums // 2) <= _MOST_REGISTERS
            and sum(panel.nbytes for panel in panels) <= self.target.group_bytes
        )
        return schedule if is_legal else None

    def _guesses(self) -> Iterable[Schedule]:
        names = "down", "across", "rows", "columns"
        for tile, split in itertools.product(_TILES, self.space["split"][::2]):
            area = tile[2] * tile[3]
            if area == 1 or area * self._operations[2] <= _FINISHING_OPERATIONS:
                rest = {"depth": 8 if area > 16 else 16, "vector": 4, "split": split}
                yield dict(zip(names, tile, strict=True)) | rest

    def _spreads(self, schedule: Schedule) -> tuple[Spread, Spread]:
        return (
            Spread(schedule["down"], schedule["rows"]),
            Spread(schedule["across"], schedule["columns"]),
        )

    def _panels(self, schedule: Schedule) -> list[Panel]:
        sides = zip(self._matrices[2:], self._spreads(schedule), strict=True)
        return [Panel(x, by.extent, schedule["depth"], schedule["vector"]) for x, by in sides]

    def _blocks(self, schedule: Schedule) -> tuple[Variable, Variable, Variable, Variable]:
        """What the groups count through, apart from the batch; and last, one group's panels."""
        rows, columns = self._spreads(schedule)
        return (
            Variable("part", schedule["split"]),
            Variable("m", ceil_div(self._height, rows.extent)),
            Variable("n", ceil_div(self._width, columns.extent)),
            Variable("k", ceil_div(self._depth, schedule["depth"] * schedule["split"])),
        )

    @functools.cached_property
    def _operations(self) -> tuple[int, int, int]:
        """For an element of the left operand, of the right one, and of the result."""
        _, _, left, right = self._matrices
        finishing = operations(output.value for output in self.computation.outputs)
        return 4 + operations([left.value]), 4 + operations([right.value]), 4 + finishing

    def _loads(self, schedule: Schedule) -> Iterator[Load]:
        (rows, columns), (*blocks, turns) = self._spreads(schedule), self._blocks(schedule)
        left, right, finishing = self._operations
        threads, area = rows.threads * columns.threads, rows.each * columns.each
        steps = turns.extent * schedule["depth"]
        staging = (rows.extent * left + columns.extent * right) / threads
        # A group's memory serves a quarter as many words a cycle as there are multipliers.
        work = steps * (max(area, 2 * (rows.each + columns.each)) + staging) + area * finishing
        groups = volume([*self._matrices.batch, *blocks])
        staged = groups * steps * (rows.extent + columns.extent) * 4
        moved = max(self._traffic, _WORST_CACHE_MISSES * staged)
        yield Load(groups, threads, work, 1 + 2 * turns.extent, moved)
        if schedule["split"] > 1:
            yield finishing_load(volume(self.kept), schedule["split"])

    def build(self, schedule: Schedule, built: Built) -> None:
        (rows, columns), panels = self._spreads(schedule), self._panels(schedule)
        part, row_block, column_block, turns = self._blocks(schedule)
        outputs, finish = list(self.computation.outputs), None
        if part.extent > 1:
            outputs, finish = split_folds(self.computation, part, self.kept, built)
        blocks = [part, *self._matrices.batch, row_block, column_block]
        with grid(built, volume(blocks), rows.threads * columns.threads) as thread:
            builder = thread.builder
            site = Site(builder, 1, unravel(thread.group, blocks))
            top, side = site.axes[row_block] * rows.extent, site.axes[column_block] * columns.extent
            tile = RegisterTile(thread, self._matrices.fold, rows, columns)
            left, right = (panel.declared(thread) for panel in panels)
            with builder.loop("turn", turns.extent) as turn:
                start = (site.axes[part] * turns.extent + turn) * schedule["depth"]
                panels[0].fill(left, thread, site, top, start)
                panels[1].fill(right, thread, site, side, start)
                builder.barrier()
                tile.add_product(left, right, schedule["depth"])
                builder.barrier()
            for row, column, sums in tile.results():
                self._write(site, top + row, side + column, sums, outputs)
        if finish:
            finishing = GpuRows(finish, self.target)
            finishing.build(finishing.default, built)

    def _write(
        self, block: Site, row: Index, column: Index, sums: Value, outputs: Sequence[Output]
    ) -> None:
        builder, (fold, _, left, right) = block.builder, self._matrices
        is_whole = right.axes[-1].extent % sums.lanes == 0
        pieces = [sums] if is_whole else [builder.lane(sums, at) for at in range(sums.lanes)]
        for at, value in enumerate(pieces):
            for _ in builder.when(self._height - 1 - row, self._width - 1 - at - column):
                site = Site(builder, value.lanes, {**block.axes, **unravel(row, left.axes)})
                site = site.across(right.axes, column + at, value.lanes)
                site.known[fold] = value
                site.write(outputs)
