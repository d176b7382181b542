"""The GPU template for contractions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from zyxc.kernel.computation import Computation, Output
from zyxc.kernel.gpu.grid import GpuBuilder, grid
from zyxc.kernel.gpu.panels import Matrices, Panel, Stage
from zyxc.kernel.gpu.registers import RegisterTile, Spread
from zyxc.kernel.gpu.rows import MOST_PARTS, GpuRows, finishing_load
from zyxc.kernel.gpu.target import GpuTarget, Load, operations
from zyxc.kernel.gpu.template import GpuTemplate, covering, powers_of_two
from zyxc.kernel.gpu.tensor_cores import LEAST, CorePanel, CoreTile, narrow_operands
from zyxc.kernel.index import ZERO, Index, Variable, ceil_div, unravel, volume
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
_MOST_HELD_ELEMENTS, _MOST_HELD_LOADS = 32, 16  # of the next panels, in one thread
_FETCHING_OPERATIONS = 800  # the most that those may unroll to by default
_TENSOR_GAIN = 4  # over the other multipliers, on the GPUs where it is least
_WORST_CACHE_MISSES = 0.25  # of the loads that fill panels


class GpuContraction(GpuTemplate):
    """A group computes a block of the result from panels in its memory, each thread a tile.

    down, across: the group's threads along the rows and along the columns
    rows, columns: the size of each thread's tile
    depth: steps in a panel
    vector: the most elements for a thread to load at once
    split: groups that share a block's depth; a second function adds their parts
    ahead: 1 to fetch the next panels while these are multiplied, and keep two of each
    tensor: 1 to stage narrow operands as they are, and multiply them on tensor cores
    """

    name = "gpu-contraction"

    def __init__(self, computation: Computation, target: GpuTarget, matrices: Matrices) -> None:
        super().__init__(computation, target)
        self._matrices = matrices
        self._height, self._width = volume(matrices.left.axes), volume(matrices.right.axes)
        self._depth = volume(computation.reduced)
        self._narrow = narrow_operands(matrices) if target.has_tensor_cores else None

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        return {
            "down": powers_of_two(1, 32),
            "across": powers_of_two(1, 32),
            "rows": powers_of_two(1, 8),
            "columns": powers_of_two(1, 16),
            "depth": powers_of_two(4, 64 if self._narrow else 32),
            "vector": (1, 4, 8) if self._narrow else (1, 4),
            "split": powers_of_two(1, MOST_PARTS),
            "ahead": (0, 1),
            "tensor": (0, 1) if self._narrow else (0,),
        }

    @property
    def sizes(self) -> tuple[int, ...]:
        _, batch, *sides = self._matrices
        traits = (16**side.lies_along_depth for side in sides)
        return volume(batch), self._height, self._width, self._depth, *traits

    def _settle(self, schedule: Schedule) -> Schedule | None:
        least = LEAST if schedule["tensor"] else {name: x[0] for name, x in self.space.items()}

        def limit(name: str, most: int) -> None:
            schedule[name] = max(least[name], min(schedule[name], most))

        for side, each, extent in (
            ("down", "rows", self._height),
            ("across", "columns", self._width),
        ):
            limit(side, covering(extent))
            limit(each, covering(extent) // schedule[side])
        limit("depth", covering(self._depth))
        fewest = min(MOST_PARTS, covering(ceil_div(self._depth, _LONGEST_SUM)))
        most = covering(ceil_div(self._depth, schedule["depth"]))
        schedule["split"] = max(fewest, min(schedule["split"], most))
        panels, threads = self._panels(schedule), schedule["down"] * schedule["across"]
        widest = max(panel.lanes for panel in panels)
        schedule["vector"] = next(lanes for lanes in self.space["vector"] if lanes >= widest)
        nbytes = sum(panel.nbytes for panel in panels)
        schedule["ahead"] &= (
            self._blocks(schedule)[-1].extent > 1
            and 2 * nbytes <= self.target.group_bytes
            and sum(panel.trips(threads) for panel in panels) <= _MOST_HELD_LOADS
            and sum(panel.trips(threads) * panel.lanes for panel in panels) <= _MOST_HELD_ELEMENTS
        )
        sums = schedule["rows"] * schedule["columns"] * max(4, self._matrices.fold.dtype.itemsize)
        is_legal = (
            threads <= self.target.group_threads
            and sums <= _MOST_SUM_BYTES
            and threads * (sums // 2) <= _MOST_REGISTERS
            and nbytes <= self.target.group_bytes
        )
        return schedule if is_legal else None

    def _guesses(self) -> Iterable[Schedule]:
        space, (left, right, finishing) = self.space, self._operations
        for tile, split, tensor in itertools.product(_TILES, space["split"][::2], space["tensor"]):
            down, across, rows, columns = tile
            if rows * columns > 1 and rows * columns * finishing > _FINISHING_OPERATIONS:
                continue
            depth = 32 if tensor else 8 if rows * columns > 16 else 16
            fetching = depth * (rows * left / across + columns * right / down)
            yield dict(zip(("down", "across", "rows", "columns"), tile, strict=True)) | {
                "depth": depth,
                "vector": 8 if tensor else 4,
                "split": split,
                "ahead": int(fetching <= _FETCHING_OPERATIONS),
                "tensor": tensor,
            }

    def _spreads(self, schedule: Schedule) -> tuple[Spread, Spread]:
        return (
            Spread(schedule["down"], schedule["rows"]),
            Spread(schedule["across"], schedule["columns"]),
        )

    def _panels(self, schedule: Schedule) -> list[Panel]:
        kind, operands = Panel, self._matrices[2:]
        if schedule["tensor"] and self._narrow:
            kind, operands = CorePanel, self._narrow
        sides = zip(operands, self._spreads(schedule), strict=True)
        return [kind(x, by.extent, schedule["depth"], schedule["vector"]) for x, by in sides]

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
        multiplying: float = max(area, 2 * (rows.each + columns.each))
        if schedule["tensor"]:
            multiplying /= _TENSOR_GAIN
        work = steps * (multiplying + staging) + area * finishing
        groups = volume([*self._matrices.batch, *blocks])
        staged = groups * steps * (rows.extent + columns.extent) * 4
        moved = max(self._traffic, _WORST_CACHE_MISSES * staged)
        yield Load(groups, threads, work, 1 + (2 - schedule["ahead"]) * turns.extent, moved)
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
            kind = CoreTile if schedule["tensor"] else RegisterTile
            tile = kind(thread, self._matrices.fold, rows, columns)
            left, right = (
                Stage(panel, 1 + schedule["ahead"], thread, site, first)
                for panel, first in zip(panels, (top, side), strict=True)
            )
            multiply = _multiply_fetching_ahead if schedule["ahead"] else _multiply
            multiply(builder, tile, left, right, site.axes[part] * turns.extent, turns.extent)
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


_Tile: TypeAlias = RegisterTile | CoreTile


def _multiply(
    builder: GpuBuilder, tile: _Tile, left: Stage, right: Stage, first: Index, turns: int
) -> None:
    """Add the products of `turns` pairs of panels, from the pair `first` on."""
    with builder.loop("turn", turns) as turn:
        for stage in (left, right):
            stage.fill(turn, (first + turn) * stage.panel.steps)
        builder.barrier()
        tile.add_product(left, right, turn)
        builder.barrier()


def _multiply_fetching_ahead(
    builder: GpuBuilder, tile: _Tile, left: Stage, right: Stage, first: Index, turns: int
) -> None:
    for stage in (left, right):
        stage.fill(ZERO, first * stage.panel.steps)
    builder.barrier()
    with builder.loop("turn", turns) as turn:
        # The last turn fetches its own panels again, since a branch would wait for the loads.
        start = (first + (turn + 1).at_most(turns - 1)) * left.panel.steps
        fetched = {stage: stage.fetch(start) for stage in (left, right)}
        tile.add_product(left, right, turn)
        for stage, values in fetched.items():
            stage.put(turn + 1, values)
        builder.barrier()
