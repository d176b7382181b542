"""The GPU's GEMM template: shared-memory tiling, double buffering, split-K and tensor cores."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from zyxc.kernel.emitter import Emitter
from zyxc.kernel.gpu.grid import GpuBuilder, Thread, grid
from zyxc.kernel.gpu.live_space import LiveSpace, divided_up
from zyxc.kernel.gpu.map_reduce import MAX_SPLITS, GpuMapReduce, combining_launch
from zyxc.kernel.gpu.register_tile import RegisterTile, ThreadLayout
from zyxc.kernel.gpu.shared_tiles import GpuGemmView, SharedTile, TileLayout
from zyxc.kernel.gpu.target import GpuTarget, LaunchCost, count_operations
from zyxc.kernel.gpu.template import GpuTemplate, next_power_of_two, powers_of_two
from zyxc.kernel.gpu.tensor_cores import MIN_MMA_SCHEDULE, MmaTile, SwizzledLayout, narrow_operands
from zyxc.kernel.ir.computation import Computation, Output
from zyxc.kernel.ir.index import ZERO, Index, Variable, ceil_div, minimum, unravel, volume
from zyxc.kernel.ir.loops import Value
from zyxc.kernel.loop_nests import live_count
from zyxc.kernel.reductions import split_reductions
from zyxc.kernel.template import LoopModule, Schedule

_MAX_ACCUMULATOR_BYTES = 256  # in one thread's registers
_MAX_REGISTERS = 1 << 15  # of a group, at two for each word of accumulators and a few dozen more
_MAX_SUM_LENGTH = 1 << 14  # steps for one float accumulator, where split-K can keep to that
_MAX_EPILOGUE_OPERATIONS = 2400  # that a default tile's epilogue may unroll to
# Threads along M and N, and each thread's rows and columns.
_TILES = ((16, 16, 8, 8), (16, 16, 4, 4), (32, 8, 4, 4), (8, 8, 4, 4), (16, 16, 2, 2), (8, 8, 1, 1))
_MAX_PREFETCHED_ELEMENTS, _MAX_PREFETCHED_LOADS = 32, 16  # in one thread's registers
_MAX_PREFETCH_OPERATIONS = 800  # that prefetching may unroll to by default
_TENSOR_CORE_SPEEDUP = 4  # over plain FMAs, on the GPUs where it is least
_WORST_CACHE_MISSES = 0.25  # of the loads that fill shared memory
_MAX_LANES = 8  # of any load or store

_Tile: TypeAlias = RegisterTile | MmaTile


class GpuGemm(GpuTemplate):
    """A group computes a block of the result from tiles of A and B in shared memory.

    down, across: the group's threads along M and along N
    rows, columns: each thread's register tile, along M and along N
    depth: the K of a shared-memory tile
    vector: the most elements for a thread to load at once
    split: split-K over this many groups; a second function adds their partial sums
    ahead: 1 for double buffering: the next tiles are prefetched while these are multiplied
    tensor: 1 to keep F16 or BF16 operands narrow, and multiply them on tensor cores
    """

    name = "gpu-contraction"

    def __init__(self, computation: Computation, target: GpuTarget, view: GpuGemmView) -> None:
        super().__init__(computation, target)
        self._view = view
        self._m, self._n = volume(view.a.axes), volume(view.b.axes)
        self._k = volume(computation.reduction_axes)
        self._narrow = narrow_operands(view) if target.has_tensor_cores else None

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        return {
            "down": powers_of_two(1, 32),
            "across": powers_of_two(1, 32),
            "rows": powers_of_two(1, 8),
            "columns": powers_of_two(1, 16),
            "depth": powers_of_two(4, 64 if self._narrow else 32),
            "vector": (1, 4, 8) if self._narrow else (1, 4),
            "split": powers_of_two(1, MAX_SPLITS),
            "ahead": (0, 1),
            "tensor": (0, 1) if self._narrow else (0,),
        }

    @property
    def sizes(self) -> tuple[int, ...]:
        _, batch_axes, *operands = self._view
        traits = (16 if operand.is_k_innermost else 1 for operand in operands)
        return volume(batch_axes), self._m, self._n, self._k, *traits

    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        least = MIN_MMA_SCHEDULE if schedule["tensor"] else {k: x[0] for k, x in self.space.items()}

        def limit(name: str, most: int) -> None:
            schedule[name] = max(least[name], min(schedule[name], most))

        for side, each, extent in (("down", "rows", self._m), ("across", "columns", self._n)):
            limit(side, next_power_of_two(extent))
            limit(each, next_power_of_two(extent) // schedule[side])
        limit("depth", next_power_of_two(self._k))
        fewest = min(MAX_SPLITS, next_power_of_two(ceil_div(self._k, _MAX_SUM_LENGTH)))
        most = next_power_of_two(ceil_div(self._k, schedule["depth"]))
        schedule["split"] = max(fewest, min(schedule["split"], most))
        layouts, threads = self._tile_layouts(schedule), schedule["down"] * schedule["across"]
        widest = max(layout.lanes for layout in layouts)
        schedule["vector"] = next(lanes for lanes in self.space["vector"] if lanes >= widest)
        nbytes = sum(layout.nbytes for layout in layouts)
        schedule["ahead"] &= (
            self._blocks(schedule)[-1].extent > 1
            and 2 * nbytes <= self.target.group_bytes
            and sum(x.loads(threads) for x in layouts) <= _MAX_PREFETCHED_LOADS
            and sum(x.loads(threads) * x.lanes for x in layouts) <= _MAX_PREFETCHED_ELEMENTS
        )
        sums = schedule["rows"] * schedule["columns"] * max(4, self._view.reduction.dtype.itemsize)
        is_legal = (
            threads <= self.target.group_threads
            and sums <= _MAX_ACCUMULATOR_BYTES
            and threads * (sums // 2) <= _MAX_REGISTERS
            and nbytes <= self.target.group_bytes
        )
        return schedule if is_legal else None

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        space, (per_a, per_b, epilogue) = self.space, self._operations
        for tile, split, tensor in itertools.product(_TILES, space["split"][::2], space["tensor"]):
            m_threads, n_threads, rows, columns = tile
            if rows * columns > 1 and rows * columns * epilogue > _MAX_EPILOGUE_OPERATIONS:
                continue
            k = 32 if tensor else 8 if rows * columns > 16 else 16
            prefetching = k * (rows * per_a / n_threads + columns * per_b / m_threads)
            yield dict(zip(("down", "across", "rows", "columns"), tile, strict=True)) | {
                "depth": k,
                "vector": 8 if tensor else 4,
                "split": split,
                "ahead": int(prefetching <= _MAX_PREFETCH_OPERATIONS),
                "tensor": tensor,
            }

    def _thread_layouts(self, schedule: Schedule) -> tuple[ThreadLayout, ThreadLayout]:
        return (
            ThreadLayout(schedule["down"], schedule["rows"]),
            ThreadLayout(schedule["across"], schedule["columns"]),
        )

    def _tile_layouts(self, schedule: Schedule) -> list[TileLayout]:
        kind, operands = TileLayout, self._view[2:]
        if schedule["tensor"] and self._narrow:
            kind, operands = SwizzledLayout, self._narrow
        sides = zip(operands, self._thread_layouts(schedule), strict=True)
        return [kind(x, by.extent, schedule["depth"], schedule["vector"]) for x, by in sides]

    def _blocks(self, schedule: Schedule) -> tuple[Variable, Variable, Variable, Variable]:
        """The grid's axes besides the batch (split-K part, M, N), and one group's K tiles."""
        m, n = self._thread_layouts(schedule)
        return (
            Variable("part", schedule["split"]),
            Variable("m", ceil_div(self._m, m.extent)),
            Variable("n", ceil_div(self._n, n.extent)),
            Variable("k", ceil_div(self._k, schedule["depth"] * schedule["split"])),
        )

    @functools.cached_property
    def _operations(self) -> tuple[int, int, int]:
        """For one element of A, of B, and of the epilogue."""
        _, _, a, b = self._view
        epilogue = count_operations(output.value for output in self.computation.outputs)
        return 4 + count_operations([a.value]), 4 + count_operations([b.value]), 4 + epilogue

    def _launches(self, schedule: Schedule) -> Iterator[LaunchCost]:
        (m, n), (*blocks, k_tiles) = self._thread_layouts(schedule), self._blocks(schedule)
        per_a, per_b, epilogue = self._operations
        threads, area = m.threads * n.threads, m.per_thread * n.per_thread
        steps = k_tiles.extent * schedule["depth"]
        loading = (m.extent * per_a + n.extent * per_b) / threads
        # Shared memory serves a quarter as many words a cycle as there are FMA units.
        multiplying: float = max(area, 2 * (m.per_thread + n.per_thread))
        if schedule["tensor"]:
            multiplying /= _TENSOR_CORE_SPEEDUP
        work = steps * (multiplying + loading) + area * epilogue
        groups = volume([*self._view.batch_axes, *blocks])
        loaded = groups * steps * (m.extent + n.extent) * 4
        traffic = max(self._traffic, _WORST_CACHE_MISSES * loaded)
        stalls = 1 + (2 - schedule["ahead"]) * k_tiles.extent
        yield LaunchCost(groups, threads, work, stalls, traffic)
        if schedule["split"] > 1:
            yield combining_launch(volume(self.parallel_axes), schedule["split"])

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        (m, n), (part, m_block, n_block, _) = self._thread_layouts(schedule), self._blocks(schedule)
        outputs, epilogue = list(self.computation.outputs), None
        if part.extent > 1:
            outputs, epilogue = split_reductions(self.computation, part, self.parallel_axes, module)
        blocks = [part, *self._view.batch_axes, m_block, n_block]
        with grid(module, volume(blocks), m.threads * n.threads) as thread:
            builder, axes = thread.builder, unravel(thread.group, blocks)
            starts = axes[m_block] * m.extent, axes[n_block] * n.extent
            sides = [LiveSpace(builder, each.axes, _MAX_LANES) for each in self._view[2:]]
            # These are the same for the whole group, which may have nothing live to compute.
            is_live = [side.count - 1 - start for side, start in zip(sides, starts, strict=True)]
            is_live += (live_count(axis) - 1 - axes[axis] for axis in self._view.batch_axes)
            for _ in builder.when(*is_live):
                emitter = Emitter(builder, 1, axes)
                tile = self._product(schedule, thread, emitter, axes[part], sides, starts)
                for row, column, sums in tile.results():
                    at = starts[0] + row, starts[1] + column
                    self._epilogue(emitter, sides, at, sums, outputs)
        if epilogue:
            GpuMapReduce(epilogue, self.target).build_default(module)

    def _product(
        self,
        schedule: Schedule,
        thread: Thread,
        block: Emitter,
        part: Index,
        sides: Sequence[LiveSpace],
        starts: Sequence[Index],
    ) -> _Tile:
        """One group's block of the result, summed over its part of K."""
        builder, kind = thread.builder, MmaTile if schedule["tensor"] else RegisterTile
        tile = kind(thread, self._view.reduction, *self._thread_layouts(schedule))
        k = LiveSpace(builder, self._view.a.k_axes, _MAX_LANES)
        a, b = (
            SharedTile(layout, 1 + schedule["ahead"], thread, block, start, (side, k))
            for layout, start, side in zip(self._tile_layouts(schedule), starts, sides, strict=True)
        )
        count = divided_up(k.count, schedule["depth"] * schedule["split"])
        main_loop = _double_buffered_loop if schedule["ahead"] else _main_loop
        main_loop(builder, tile, a, b, builder.product(part, count), count)
        return tile

    def _epilogue(
        self,
        block: Emitter,
        sides: Sequence[LiveSpace],
        position: Sequence[Index],
        sums: Value,
        outputs: Sequence[Output],
    ) -> None:
        builder, (reduction, _, _, b) = block.builder, self._view
        (rows, columns), (m, n) = sides, position
        is_whole = b.axes[-1].extent % sums.lanes == 0
        values = [sums] if is_whole else [builder.lane(sums, at) for at in range(sums.lanes)]
        for at, value in enumerate(values):
            for _ in builder.when(rows.count - 1 - m, columns.count - 1 - at - n):
                emitter = rows.at(Emitter(builder, value.lanes, block.axes), m)
                emitter = columns.at(emitter, n + at, value.lanes)
                emitter.known[reduction] = value
                emitter.write(outputs)


def _main_loop(
    builder: GpuBuilder, tile: _Tile, a: SharedTile, b: SharedTile, first: Index, count: Index
) -> None:
    """Accumulate the products of `count` K tiles, from number `first` on."""
    with builder.loop("turn", count) as k_tile:
        for shared in (a, b):
            shared.fill(k_tile, (first + k_tile) * shared.layout.k_extent)
        builder.barrier()
        tile.add_product(a, b, k_tile)
        builder.barrier()


def _double_buffered_loop(
    builder: GpuBuilder, tile: _Tile, a: SharedTile, b: SharedTile, first: Index, count: Index
) -> None:
    for shared in (a, b):
        shared.fill(ZERO, first * shared.layout.k_extent)
    builder.barrier()
    with builder.loop("turn", count) as k_tile:
        # The last iteration prefetches its own tiles again: a branch would wait for the loads.
        last = (count - 1).clamped(0, count.high - 1)
        ahead = minimum(k_tile + 1, last) if count.terms else (k_tile + 1).at_most(last.offset)
        start = (first + ahead) * a.layout.k_extent
        prefetched = {shared: shared.prefetch(start) for shared in (a, b)}
        tile.add_product(a, b, k_tile)
        for shared, values in prefetched.items():
            shared.commit(k_tile + 1, values)
        builder.barrier()
