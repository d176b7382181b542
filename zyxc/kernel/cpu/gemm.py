"""The CPU's GEMM template: its schedule space, its default schedules and its cost model."""

import functools
import itertools
import math
from collections.abc import Iterable

from zyxc.graph.host.memory import CACHE_LINE
from zyxc.kernel.cpu.microkernel import GemmLoops
from zyxc.kernel.cpu.target import Target, step_cycles
from zyxc.kernel.cpu.tiling import (
    PER_BLOCK,
    SPLIT_K,
    SPLIT_M,
    SPLIT_N,
    UNPACKED,
    UP_FRONT,
    GemmView,
    Tiling,
    elements_of,
    max_stride,
    streamed_by_epilogue,
)
from zyxc.kernel.dot_instructions import WORD, dot_for
from zyxc.kernel.ir.computation import Computation, Expression
from zyxc.kernel.ir.index import LiveAxis, Variable, ceil_div, volume
from zyxc.kernel.ir.loops import Intrinsic
from zyxc.kernel.template import MAIN_MEMORY, SHARED_CACHE_BYTES, CpuTemplate, LoopModule, Schedule

_M_BLOCKS = (64, 128, 256, 512, 1024)
_N_BLOCKS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
_K_BLOCKS = (64, 128, 256, 384, 512, 768, 1024, 2048)
_FMA_LATENCY, _BF16_LATENCY = 4, 6
_TILES_PER_THREAD = 4
_TYPICAL_SHARE = 0.33  # of its upper bound, for a size that varies
_PREFETCH_RUN_BYTES = 128
_BYTES_PER_SHARED_CYCLE = 16
_MISS_CYCLES = 8
_TRANSPOSED_EPILOGUE_CYCLES = 9.0  # for each vector


class Gemm(CpuTemplate):
    """A register-tiled GEMM. Producers fuse into packing, consumers into the epilogue.

    column: which parallel axis is N, the vectorized one
    rows, vectors: the register tile: MR, and NR in vectors
    height, width, depth: bounds on a cache block's M, N and K; `depth` counts words under `dot`
    pack: B is read unpacked (0), packed per block (1), or packed whole up front (2)
    stage: 1 to pack A
    divide: threads split M (0), N (1) or K (2, split-K)
    unroll: steps of K per iteration of the microkernel's loop
    dot: 1 for the target's dot-product instruction, 0 to widen first; only where there is one
    prefetch: 1 to fetch the epilogue's operands during the microkernel; only if they are large
    """

    name = "contraction"

    def __init__(self, computation: Computation, target: Target) -> None:
        super().__init__(computation, target)
        self._views = gemm_views(computation)
        fills_register = self.lanes * WORD.itemsize == target.vector_bytes
        # A word of K that is only partly live would add garbage.
        fills_register &= not any(isinstance(x, LiveAxis) for x in computation.reduction_axes)
        self._dot_views = [
            view.using(dot)
            for view in self._views
            if fills_register and (dot := dot_for(view.a, view.b, target.dots))
        ]
        self._known_cycles: dict[tuple[int, bool], tuple[float, float, float]] = {}

    def _view(self, schedule: Schedule) -> GemmView:
        return (self._dot_views if schedule.get("dot") else self._views)[schedule["column"]]

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        return {
            "column": tuple(range(len(self._views))),
            "rows": tuple(range(1, self.target.registers // 2)),
            "vectors": tuple(range(1, self.target.registers // 4 + 1)),
            "height": _M_BLOCKS,
            "width": _N_BLOCKS,
            "depth": _K_BLOCKS,
            "pack": (UNPACKED, PER_BLOCK, UP_FRONT),
            "stage": (0, 1),
            "divide": (SPLIT_M, SPLIT_N, SPLIT_K),
            "unroll": (1, 2, 4),
            "threads": self._thread_counts,
            **({"dot": (0, 1)} if self._dot_views else {}),
            **({"prefetch": (0, 1)} if any(map(self._may_prefetch, self._views)) else {}),
        }

    def _may_prefetch(self, view: GemmView) -> bool:
        streamed = sum(each.buffer.nbytes for each in streamed_by_epilogue(self.computation, view))
        is_long = len(view.k_axes) == 1 and view.mnk[2] >= _K_BLOCKS[0]
        return is_long and streamed > self.target.level2_bytes

    @property
    def sizes(self) -> tuple[int, ...]:
        view = self._views[0]
        traits = view.is_a_transposed, view.is_b_transposed, view.is_b_invariant
        return volume(view.batch_axes), *view.mnk, *(16 if trait else 1 for trait in traits)

    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        view = self._view(schedule)
        m, n, _ = view.mnk
        rows = schedule["rows"] = min(schedule["rows"], m)
        vectors = schedule["vectors"] = min(schedule["vectors"], ceil_div(n, self.lanes))
        if rows * vectors + vectors > self._registers(view):
            return None
        schedule["stage"] |= not view.can_read_a_unpacked
        if schedule["pack"] == UNPACKED and not view.can_read_b_unpacked:
            schedule["pack"] = PER_BLOCK
        if schedule["threads"] == 1:
            schedule["divide"] = SPLIT_M
        elif not self._keeps_data_local(view, schedule):
            return None
        # Bounds that give the same blocks are the same schedule; keep the least of them.
        for name, choices, extent in (
            ("depth", _K_BLOCKS, math.prod(view.k_words)),
            ("width", _N_BLOCKS, n),
            ("height", _M_BLOCKS, m),
        ):
            enough = next((choice for choice in choices if choice >= extent), choices[-1])
            schedule[name] = min(schedule[name], enough)
        if not self._tiling(schedule).accumulates_in_memory:
            schedule["height"] = _M_BLOCKS[0]
        if schedule.get("prefetch") and (
            schedule["divide"] == SPLIT_K or not self._may_prefetch(view)
        ):
            schedule["prefetch"] = 0
        return schedule

    def _registers(self, view: GemmView) -> int:
        """Those free for accumulators and B. Without VNNI, an integer dot needs a temporary."""
        has_vnni = Intrinsic.DOT_U8_I8 in self.target.dots
        takes_two_steps = view.dot and view.dot.op is Intrinsic.DOT_I16 and not has_vnni
        return self.target.registers - (2 if takes_two_steps else 1)

    def _keeps_data_local(self, view: GemmView, schedule: Schedule) -> bool:
        """Whether threads split the work much as other kernels do, by the outermost axis.

        Otherwise data moves between the cores' caches, a cost that timing one kernel does not show.
        """
        m, n, k = view.mnk
        tiles = volume(view.batch_axes) * ceil_div(m, schedule["rows"])
        if schedule["divide"] == SPLIT_M or tiles < _TILES_PER_THREAD * schedule["threads"]:
            return True
        if schedule["divide"] == SPLIT_K:
            return view.is_k_outermost and k > min(m, n)
        return n * k > m * (k + n * len(self.computation.outputs))

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        target = self.target
        for column, view in (*enumerate(self._dot_views), *enumerate(self._views)):
            # Packing once for all threads pays only when there are many of them.
            packs_b = self.space["pack"] if target.threads > 2 else (UNPACKED, PER_BLOCK)
            packs_b = (UP_FRONT,) if view.is_b_invariant else packs_b
            packs_a = (0, 1) if view.is_a_transposed else (0,)
            blocks = self._blocks(view)
            splits = [
                (1, SPLIT_M),
                *itertools.product(self._thread_counts[1:], self.space["divide"]),
            ]
            for (rows, vectors), pack_b, pack_a, (threads, divide), (
                mc,
                nc,
                kc,
            ) in itertools.product(self._best_tiles(view), packs_b, packs_a, splits, blocks):
                yield {
                    "column": column,
                    "rows": rows,
                    "vectors": vectors,
                    "height": mc,
                    "width": nc,
                    "depth": kc,
                    "pack": pack_b,
                    "stage": pack_a,
                    "divide": divide,
                    "unroll": 4,
                    "threads": threads,
                    "dot": int(bool(view.dot)),
                    "prefetch": 1,
                }

    def _blocks(self, view: GemmView) -> list[tuple[int, int, int]]:
        """Bounds on M, N and K, with which B's block takes half of the core's cache."""
        room = self.target.level2_bytes // 2 // view.reduction.dtype.itemsize

        def fitting(choices: tuple[int, ...], other: int) -> int:
            return max((each for each in choices if each * other <= room), default=choices[0])

        n, k = view.mnk[1], math.prod(view.k_words)
        wide, narrow = (fitting(_N_BLOCKS, min(k, kc)) for kc in (256, 1024))
        if view.is_a_transposed:  # Its block stays in the first cache, and the sums in the second.
            return [(fitting(_M_BLOCKS[1:4], min(n, wide)), wide, 128)]
        is_reread = narrow < n and self._nbytes(view.a) > SHARED_CACHE_BYTES
        return [(512, narrow, 1024), (512, wide, 256)][: 1 + is_reread]

    @staticmethod
    def _nbytes(operand: Expression) -> int:
        return sum(each.buffer.nbytes for each in elements_of(operand))

    def _best_tiles(self, view: GemmView) -> list[tuple[int, int]]:
        registers, max_rows, (m, n, _) = self._registers(view), self.space["rows"][-1], view.mnk
        tiles = {
            (min(rows, m), min(vectors, ceil_div(n, self.lanes)))
            for vectors in self.space["vectors"]
            for rows in range(1, min(max_rows, (registers - vectors) // vectors) + 1)
        }
        return sorted(sorted(tiles), key=lambda tile: self._microkernel_cycles(view, *tile))[:2]

    def _microkernel_cycles(self, view: GemmView, rows: int, vectors: int) -> float:
        """For one step of K, over all the register tiles of one matrix of the batch."""

        def sizes(extent: int, size: int, axis: Variable) -> list[tuple[int, float]]:
            if _varies(axis):
                # The last tile is half wasted, which counts for more at a smaller size.
                return [(size, (extent + (size - 1) / 2 / _TYPICAL_SHARE) / size)]
            return [(size, extent // size), *([(extent % size, 1)] if extent % size else [])]

        m, n, _ = view.mnk
        is_plain_integer = view.reduction.dtype.is_integer and not view.dot
        is_bf16 = view.dot and view.dot.op is Intrinsic.DOT_BF16
        latency = _BF16_LATENCY if is_bf16 else _FMA_LATENCY

        def cycles(rows: int, vectors: int) -> float:
            # Unpacked rows of A each take an address register, and a way of the cache.
            pressure = 1 + 0.04 * max(0, rows - 6)
            issue = max(rows * vectors * (1 + is_plain_integer), rows + vectors, 2 * latency) / 2
            return pressure * (issue + 0.03 * rows + 0.2 * vectors)

        return sum(
            cycles(height, width) * m_tiles * n_tiles
            for height, m_tiles in sizes(m, rows, view.m_axes[0])
            for width, n_tiles in sizes(ceil_div(n, self.lanes), vectors, view.n_axis)
        )

    def _vector_cycles(self, tiling: Tiling) -> tuple[float, float, float]:
        """Cycles per vector to pack A, to pack B, and to run the epilogue."""
        view, lanes = tiling.view, self.lanes
        if (key := (id(view), tiling.transposes_c)) not in self._known_cycles:
            along = view.m_axes[-1] if view.is_a_transposed else view.k_axes[-1]
            pack_a = 1 + step_cycles([view.a], [], along, lanes)
            along = view.k_axes[-1] if view.is_b_transposed else view.n_axis
            pack_b = (5 if view.is_b_transposed else 2) + step_cycles([view.b], [], along, lanes)
            along = view.m_axes[0] if tiling.transposes_c else view.n_axis
            epilogue = _TRANSPOSED_EPILOGUE_CYCLES if tiling.transposes_c else 1.0
            epilogue += step_cycles([], self.computation.outputs, along, lanes)
            for target, _ in self.computation.outputs:
                stride = max_stride(target, along) * target.dtype.itemsize
                if stride >= CACHE_LINE and target.buffer.nbytes > self.target.level1_bytes:
                    epilogue += _MISS_CYCLES * lanes  # Each lane goes to a line of its own.
            self._known_cycles[key] = pack_a, pack_b, epilogue
        return self._known_cycles[key]

    def seconds(self, schedule: Schedule) -> float:
        view, tiling, lanes = self._view(schedule), self._tiling(schedule), self.lanes
        (m, n, k), batch = view.mnk, volume(view.batch_axes)
        n_vectors, itemsize = ceil_div(n, lanes), view.reduction.dtype.itemsize
        pack_a, pack_b, epilogue = self._vector_cycles(tiling)

        words = math.prod(view.k_words)
        cycles = words * self._microkernel_cycles(view, schedule["rows"], schedule["vectors"])
        if schedule["pack"] == UNPACKED:
            stride = max_stride(view.b, view.k_axes[-1])
            # Vectors that straddle cache lines take two loads each.
            cycles *= self._cache_conflicts(tiling, stride) * (1.15 if stride % lanes else 1)
            cycles += tiling.m_blocks.number * k * n_vectors
            if view.dot:  # Each row of tiles assembles B's words again.
                cycles += ceil_div(m, schedule["rows"]) * k * n_vectors
        elif schedule["pack"] == PER_BLOCK:
            # It takes as long however few rows are live, so it counts for more at a smaller size.
            share = _TYPICAL_SHARE if _varies(view.m_axes[0]) and not _varies(view.n_axis) else 1
            cycles += tiling.m_blocks.number * k * n_vectors * pack_b / share
        elif not view.is_b_invariant:
            cycles += k * n_vectors * (pack_b + 4)
        if schedule["stage"]:
            if (
                view.is_a_transposed
                and view.m_axes[1:]
                and view.m_axes[-1].extent % schedule["rows"]
            ):
                pack_a += 2 * lanes  # A tile's rows straddle axes, so each loads on its own.
            run = schedule["rows"] if view.is_a_transposed else view.k_axes[-1].extent
            filled = min(lanes, run)
            cycles += tiling.n_blocks.number * m * k / filled * (pack_a + 1)
        else:
            cycles *= self._cache_conflicts(tiling, max_stride(view.a, view.k_axes[-1]))
            # A partial word is read an element at a time.
            leftover = volume(view.k_axes[:-1]) * (view.k_axes[-1].extent % view.per_word)
            cycles += leftover * m * ceil_div(n_vectors, schedule["vectors"])
        cycles += m * n_vectors * (epilogue + 1.5 * (tiling.k_block.extent + 2 * tiling.k_splits))
        cycles += tiling.n_blocks.number * m * words / lanes / 2

        threads = schedule["threads"]
        if threads > 1 and tiling.k_splits == 1 and batch < threads:
            # Each thread reads all of one operand. Other kernels split their work along M too,
            # so splitting N also sends the result from one core's cache to another's.
            outputs = len(self.computation.outputs)
            shared = n * k if schedule["divide"] == SPLIT_M else m * k + m * n * outputs
            shared += k * (m + n) // 2 if view.is_k_outermost else 0
            cycles += (threads - 1) * shared * itemsize / _BYTES_PER_SHARED_CYCLE
        traffic: float = self._traffic
        if self._nbytes(view.a) > SHARED_CACHE_BYTES * batch:
            traffic += MAIN_MEMORY * (tiling.n_blocks.number - 1) * self._nbytes(view.a)
        if tiling.n_blocks.number > 1:  # Short runs of memory, far apart, defeat the prefetcher.
            traffic *= 1 + _PREFETCH_RUN_BYTES / (tiling.n_blocks.size * itemsize)
        seconds = self.target.seconds(cycles * batch, traffic, threads, tiling.utilization)
        if schedule["pack"] == UP_FRONT and not view.is_b_invariant:
            seconds += self.target.seconds(0, 0, threads)
        if tiling.k_splits > 1:
            partial_bytes = volume(self.computation.parallel_axes) * tiling.k_splits * itemsize
            seconds += self.target.seconds(0, 3 * partial_bytes, threads)
        return seconds

    def _tiling(self, schedule: Schedule) -> Tiling:
        return Tiling(self._view(schedule), schedule, self.target, self.lanes)

    def _cache_conflicts(self, tiling: Tiling, stride: float) -> float:
        """The slowdown from reading an unpacked operand whose stride along K is `stride`."""
        step = min(stride, 1 << 20) * tiling.view.reduction.dtype.itemsize
        if step <= 64:
            return 1.0
        # Lines a power of two apart map to only a few sets of the cache.
        footprint = max(64, int(step) & -int(step)) * tiling.kc
        if footprint <= self.target.level1_bytes:
            return 1.01
        return 1.1 if footprint <= self.target.level2_bytes // 2 else 1.5

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        GemmLoops(self.computation, self._tiling(schedule), module).emit()


def _varies(axis: Variable) -> bool:
    return isinstance(axis, LiveAxis) and not axis.start.high


def gemm_views(computation: Computation) -> list[GemmView]:
    """Each way to see the computation as one GEMM with an epilogue: one per choice of N."""
    if not computation.contraction:
        return []
    views = (GemmView.along(computation, axis) for axis in reversed(computation.parallel_axes))
    return [view for view in views if view]
