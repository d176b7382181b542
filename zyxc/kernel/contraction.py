"""The CPU template for contractions: its parameters, its first guesses and their estimated cost."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable

from zyxc.kernel.computation import Computation, Element
from zyxc.kernel.dots import WORD, dot_for
from zyxc.kernel.index import ceil_div, volume
from zyxc.kernel.loops import Intrinsic
from zyxc.kernel.product import Product
from zyxc.kernel.target import Target, step_cycles, traffic
from zyxc.kernel.template import Built, CpuTemplate, Schedule
from zyxc.kernel.tiling import (
    AHEAD,
    BY_BLOCK,
    BY_COLUMNS,
    BY_DEPTH,
    BY_ROWS,
    IN_PLACE,
    Roles,
    Tiling,
    widest_stride,
)

_DEPTHS = (64, 128, 256, 384, 512, 768, 1024, 2048)
_WIDTHS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
_HEIGHTS = (64, 128, 256, 512, 1024)
_FMA_LATENCY, _BF16_LATENCY = 4, 6
_TILES_PER_THREAD = 4
_PREFETCH_RUN_BYTES = 128
_BYTES_PER_SHARED_CYCLE = 16


class Contraction(CpuTemplate):
    """A register tile of sums, fed from packed panels, with the kernel's other work around it.

    column: which axis the vectors lie along
    rows, vectors: the size of the register tile
    height, width, depth: bounds on a block, in elements; `depth` counts words under `dot`
    pack: the vector operand is read in place (0), or packed by block (1) or ahead of all tiles (2)
    stage: 1 to copy each tile's rows of the other operand together first
    divide: threads share out rows (0), columns (1) or depth (2)
    unroll: steps of depth per trip of the innermost loop
    dot: 1 for the target's dot-product instruction, 0 to widen first; only where there is one
    """

    name = "contraction"

    def __init__(self, computation: Computation, target: Target) -> None:
        super().__init__(computation, target)
        self._roles = roles_of(computation)
        fills_register = self.lanes * WORD.itemsize == target.vector_bytes
        self._dotted = [
            roles.using(dot)
            for roles in self._roles
            if fills_register and (dot := dot_for(roles.left, roles.right, target.dots))
        ]
        self._known_cycles: dict[int, tuple[float, float, float]] = {}

    def _roles_in(self, schedule: Schedule) -> Roles:
        return (self._dotted if schedule.get("dot") else self._roles)[schedule["column"]]

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        return {
            "column": tuple(range(len(self._roles))),
            "rows": tuple(range(1, self.target.registers // 2)),
            "vectors": tuple(range(1, self.target.registers // 4 + 1)),
            "height": _HEIGHTS,
            "width": _WIDTHS,
            "depth": _DEPTHS,
            "pack": (IN_PLACE, BY_BLOCK, AHEAD),
            "stage": (0, 1),
            "divide": (BY_ROWS, BY_COLUMNS, BY_DEPTH),
            "unroll": (1, 2, 4),
            "threads": self._thread_counts,
            **({"dot": (0, 1)} if self._dotted else {}),
        }

    @property
    def sizes(self) -> tuple[int, ...]:
        roles = self._roles[0]
        extents = volume(roles.outer), volume(roles.rows), roles.column.extent, volume(roles.depth)
        traits = roles.is_left_transposed, roles.is_right_transposed, roles.is_right_steady
        return *extents, *(16**trait for trait in traits)

    def _settle(self, schedule: Schedule) -> Schedule | None:
        roles = self._roles_in(schedule)
        rows = schedule["rows"] = min(schedule["rows"], volume(roles.rows))
        vectors = min(schedule["vectors"], ceil_div(roles.column.extent, self.lanes))
        schedule["vectors"] = vectors
        if rows * vectors + vectors > self._registers(roles):
            return None
        schedule["stage"] |= not roles.is_left_readable
        is_readable = (
            isinstance(roles.right, Element) and widest_stride(roles.right, roles.column) == 1
        )
        if schedule["pack"] == IN_PLACE and not is_readable:
            schedule["pack"] = BY_BLOCK
        if schedule["threads"] == 1:
            schedule["divide"] = BY_ROWS
        elif not self._keeps_data_local(roles, schedule):
            return None
        # Bounds that give the same blocks are the same schedule; keep the least of them.
        for name, choices, extent in (
            ("depth", _DEPTHS, math.prod(roles.depth_words)),
            ("width", _WIDTHS, roles.column.extent),
            ("height", _HEIGHTS, volume(roles.rows)),
        ):
            enough = next((choice for choice in choices if choice >= extent), choices[-1])
            schedule[name] = min(schedule[name], enough)
        if not self._tiling(schedule).is_summed_in_memory:
            schedule["height"] = _HEIGHTS[0]
        return schedule

    def _registers(self, roles: Roles) -> int:
        """For the tile's sums and vectors. Without VNNI, integer products need one of their own."""
        has_vnni = Intrinsic.DOT_U8_I8 in self.target.dots
        takes_two_steps = roles.dot and roles.dot.op is Intrinsic.DOT_I16 and not has_vnni
        return self.target.registers - (2 if takes_two_steps else 1)

    def _keeps_data_local(self, roles: Roles, schedule: Schedule) -> bool:
        """Whether threads divide the work much as other kernels do, by the outermost axis.

        Otherwise data crosses between the cores' caches, at a cost that one kernel's trial hides.
        """
        height, width, depth = volume(roles.rows), roles.column.extent, volume(roles.depth)
        tiles = volume(roles.outer) * ceil_div(height, schedule["rows"])
        if schedule["divide"] == BY_ROWS or tiles < _TILES_PER_THREAD * schedule["threads"]:
            return True
        if schedule["divide"] == BY_DEPTH:
            return roles.is_depth_outermost and depth > min(height, width)
        return width * depth > height * (depth + width * len(self.computation.outputs))

    def _guesses(self) -> Iterable[Schedule]:
        target = self.target
        for column, roles in (*enumerate(self._dotted), *enumerate(self._roles)):
            itemsize = roles.fold.dtype.itemsize
            # Packing once for all threads pays only when there are many of them.
            packs = [IN_PLACE, BY_BLOCK, *[AHEAD] * (target.threads > 2)]
            packs = [AHEAD] if roles.is_right_steady else packs
            stages = (0, 1) if roles.is_left_transposed else (0,)
            depth = 256 if roles.is_left_transposed else 1024
            block = min(depth, math.prod(roles.depth_words)) * itemsize
            width = max((w for w in _WIDTHS if w * block <= target.level2_bytes // 2), default=16)
            sharing = [
                (1, BY_ROWS),
                *itertools.product(self._thread_counts[1:], self.space["divide"]),
            ]
            for (rows, vectors), pack, stage, (threads, divide) in itertools.product(
                self._best_tiles(roles), packs, stages, sharing
            ):
                yield {
                    "column": column,
                    "rows": rows,
                    "vectors": vectors,
                    "height": 512,
                    "width": width,
                    "depth": depth,
                    "pack": pack,
                    "stage": stage,
                    "divide": divide,
                    "unroll": 4,
                    "threads": threads,
                    "dot": int(bool(roles.dot)),
                }

    def _best_tiles(self, roles: Roles) -> list[tuple[int, int]]:
        registers, most_rows = self._registers(roles), self.space["rows"][-1]
        tiles = {
            (min(rows, volume(roles.rows)), min(vectors, ceil_div(roles.column.extent, self.lanes)))
            for vectors in self.space["vectors"]
            for rows in range(1, min(most_rows, (registers - vectors) // vectors) + 1)
        }
        return sorted(sorted(tiles), key=lambda tile: self._tile_cycles(roles, *tile))[:2]

    def _tile_cycles(self, roles: Roles, rows: int, vectors: int) -> float:
        """For one step of depth, over all the tiles of one product."""

        def sizes(extent: int, size: int) -> list[tuple[int, int]]:
            return [(size, extent // size), *([(extent % size, 1)] if extent % size else [])]

        is_plain_integer = roles.fold.dtype.is_integer and not roles.dot
        is_bf16 = roles.dot and roles.dot.op is Intrinsic.DOT_BF16
        latency = _BF16_LATENCY if is_bf16 else _FMA_LATENCY

        def cycles(rows: int, vectors: int) -> float:
            # Rows that are read in place each take an address register, and a way of the cache.
            crowding = 1 + 0.04 * max(0, rows - 6)
            issue = max(rows * vectors * (1 + is_plain_integer), rows + vectors, 2 * latency) / 2
            return crowding * (issue + 0.03 * rows + 0.2 * vectors)

        return sum(
            cycles(height, width) * down * across
            for height, down in sizes(volume(roles.rows), rows)
            for width, across in sizes(ceil_div(roles.column.extent, self.lanes), vectors)
        )

    def _vector_cycles(self, roles: Roles) -> tuple[float, float, float]:
        """To stage, to pack, and to finish one vector of elements."""
        lanes = self.lanes
        if id(roles) not in self._known_cycles:
            along = roles.rows[-1] if roles.is_left_transposed else roles.depth[-1]
            stage = 1 + step_cycles([roles.left], [], along, lanes)
            # A tile's rows may straddle several axes, and then each is loaded on its own.
            stage += 2 * lanes * (roles.is_left_transposed and len(roles.rows) > 1)
            along = roles.depth[-1] if roles.is_right_transposed else roles.column
            pack = 2 + 3 * roles.is_right_transposed + step_cycles([roles.right], [], along, lanes)
            finish = 1 + step_cycles([], self.computation.outputs, roles.column, lanes)
            self._known_cycles[id(roles)] = stage, pack, finish
        return self._known_cycles[id(roles)]

    @functools.cached_property
    def _traffic(self) -> int:
        return traffic(self.computation)

    def seconds(self, schedule: Schedule) -> float:
        roles, lanes = self._roles_in(schedule), self.lanes
        tiling = self._tiling(schedule)
        height, depth = volume(roles.rows), volume(roles.depth)
        across = ceil_div(roles.column.extent, lanes)
        stage, pack, finish = self._vector_cycles(roles)

        words = math.prod(roles.depth_words)
        cycles = words * self._tile_cycles(roles, schedule["rows"], schedule["vectors"])
        if schedule["pack"] == IN_PLACE:
            stride = widest_stride(roles.right, roles.depth[-1])
            # Vectors that straddle cache lines take two loads each.
            cycles *= self._conflicts(roles, tiling, stride) * (1.15 if stride % lanes else 1)
            cycles += tiling.rows.number * depth * across
            # Each row of tiles puts the words together again.
            cycles += bool(roles.dot) * ceil_div(height, schedule["rows"]) * depth * across
        elif schedule["pack"] == BY_BLOCK:
            cycles += tiling.rows.number * depth * across * pack
        elif not roles.is_right_steady:
            cycles += depth * across * (pack + 4)
        if schedule["stage"]:
            filled = min(lanes, schedule["rows"]) if roles.is_left_transposed else lanes
            cycles += tiling.columns.number * height * depth / filled * (stage + 1)
        else:
            cycles *= self._conflicts(roles, tiling, widest_stride(roles.left, roles.depth[-1]))
            # A word that is not whole is read an element at a time.
            loose = volume(roles.depth[:-1]) * (roles.depth[-1].extent % roles.per_word)
            cycles += loose * height * ceil_div(across, schedule["vectors"])
        cycles += (
            height * across * (finish + 1.5 * (tiling.depth_block.extent + 2 * tiling.depth_parts))
        )
        cycles += tiling.columns.number * height * words / lanes / 2

        threads = schedule["threads"]
        if threads > 1 and tiling.depth_parts == 1 and volume(roles.outer) < threads:
            # Each thread reads all of one operand. Rows are also how other kernels divide their
            # work, so dividing columns sends the result from one core's cache to another's.
            by_rows = schedule["divide"] == BY_ROWS
            shared = roles.column.extent * depth if by_rows else height * depth
            shared += 0 if by_rows else height * roles.column.extent * len(self.computation.outputs)
            shared += roles.is_depth_outermost * depth * (height + roles.column.extent) // 2
            cycles += (threads - 1) * shared * roles.fold.dtype.itemsize / _BYTES_PER_SHARED_CYCLE
        # Short runs of memory, far apart, defeat the hardware's prefetcher.
        run = tiling.columns.size * roles.fold.dtype.itemsize
        moved = self._traffic * (1 + (tiling.columns.number > 1) * _PREFETCH_RUN_BYTES / run)
        seconds = self.target.seconds(cycles * volume(roles.outer), moved, threads, tiling.busy)
        if schedule["pack"] == AHEAD and not roles.is_right_steady:
            seconds += self.target.seconds(0, 0, threads)
        if tiling.depth_parts > 1:
            parts = volume(self.computation.kept) * tiling.depth_parts * roles.fold.dtype.itemsize
            seconds += self.target.seconds(0, 3 * parts, threads)
        return seconds

    def _tiling(self, schedule: Schedule) -> Tiling:
        return Tiling(self._roles_in(schedule), schedule, self.target, self.lanes)

    def _conflicts(self, roles: Roles, tiling: Tiling, stride: float) -> float:
        """The slowdown from walking the depth in place, `stride` elements a step."""
        step = min(stride, 1 << 20) * roles.fold.dtype.itemsize
        if step <= 64:
            return 1.0
        # Lines a power of two apart crowd into a few sets of the cache.
        spread = max(64, int(step) & -int(step)) * tiling.block_depth
        if spread <= self.target.level1_bytes:
            return 1.01
        return 1.1 if spread <= self.target.level2_bytes // 2 else 1.5

    def build(self, schedule: Schedule, built: Built) -> None:
        Product(self.computation, self._tiling(schedule), built).emit()


def roles_of(computation: Computation) -> list[Roles]:
    """Each way to see the computation as one product of matrices with work on its result."""
    folds = computation.folds
    if len(folds) != 1 or len(folds[0].factors) != 2 or not computation.reduced:
        return []
    if any(map(computation.is_per_step, computation.outputs)):
        return []
    options = (Roles.along(computation, axis) for axis in reversed(computation.kept))
    return [roles for roles in options if roles]
