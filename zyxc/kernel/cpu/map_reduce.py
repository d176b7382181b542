"""The CPU's map-reduce template: elementwise ops, reductions, scans and scatters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from zyxc.kernel.cpu.strided import packed_along
from zyxc.kernel.cpu.target import Target, load_balance, step_cycles, stride_along
from zyxc.kernel.emitter import Emitter, Transpose
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.computation import Apply, Computation, Output
from zyxc.kernel.ir.index import LiveAxis, Variable, ceil_div, fixed, unravel, volume
from zyxc.kernel.loop_nests import WHOLE, Share, Span, live_range, loop_nest, tasks, vector_loop
from zyxc.kernel.reductions import (
    Pass,
    RowReducer,
    is_short,
    passes_of,
    split_reductions,
    unroll_factors,
)
from zyxc.kernel.template import CpuTemplate, LoopModule, Schedule

_PREFETCH_RUN, _SMALL_TASK = 32, 4096  # elements
_SHORT_REDUCTION = 48  # steps
_MAX_TRANSPOSE_OPERATIONS = 640  # that a transposed block may unroll to by default
# A prefetcher follows this many rows of a matrix at once, but no strip down all of them.
_SLAB_ROWS = 8
_IN_SLABS = 2  # a value of `split`
_MIN_SLAB_BYTES, _MAX_SLABS = 1 << 20, 2048  # Slabs are added in turn, so errors grow with them.
_CACHED_VISIT = 0.25  # the time to read from a core's own cache, against the shared one
_SPARE_REGISTERS = 5


class MapReduce(CpuTemplate):
    """Loops over the parallel axes, around one loop over the reduction axes for each pass.

    vector: the vectorized axis, counted through the parallel and then the reduction axes
    unroll: vectors per iteration, each with accumulators of its own
    transpose: 1 to transpose blocks in registers, for an input contiguous along another axis
    split: 1 to split the reduction among the threads, and combine their results afterwards;
        2 for each thread to also take a few whole rows at a time, and keep its totals in memory
    threads: how many of the pool's threads run it
    jam: 1 to unroll and jam the short parallel axes, like a filter's taps, that reuse an operand;
        only where there are some
    """

    name = "rows"

    def __init__(self, computation: Computation, target: Target) -> None:
        super().__init__(computation, target)
        self._packed = functools.cache(self._with_packing)

    def _with_packing(self, vector: Variable | None) -> list[MapReduce]:
        """Templates that pack strided operands, and one for the rest. None if there are none."""
        in_tile = self.cached != ()  # Threads that run their own tiles share no workspace.
        packed = vector and packed_along(self.computation, vector, self.lanes, in_tile)
        if not packed:
            return []
        rest = MapReduce(packed.computation, self.target)
        rest.cached = self.cached
        return [*(MapReduce(each, self.target) for each in packed.copies), rest]

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        computation = self.computation
        choices = len(computation.parallel_axes) if computation.is_ordered else len(self._axes)
        can_split = (
            computation.reduction_axes
            and computation.reductions
            and not computation.is_ordered
            and len(self._passes) == 1
        )
        return {
            "vector": tuple(range(max(1, choices))),
            "unroll": (1, 2, 4, 8, 16),
            "transpose": (0, 1),
            "threads": self._thread_counts,
            "split": (0, 1, _IN_SLABS)[: 2 + self._may_use_slabs] if can_split else (0,),
            **({"jam": (0, 1)} if self._reusing_axes else {}),
        }

    @property
    def _may_use_slabs(self) -> bool:
        """For a long reduction that is read from main memory, and is in no tiled kernel."""
        if self.cached != () or any(isinstance(axis, LiveAxis) for axis in self._axes):
            return False
        slabs = self.computation.reduction_axes[0].extent // self._slab_steps
        is_large = self._traffic >= _MIN_SLAB_BYTES and self.target.threads < slabs <= _MAX_SLABS
        return is_large and not self._passes[0].outputs

    @property
    def _slab_steps(self) -> int:
        """Along the outermost reduction axis."""
        return ceil_div(_SLAB_ROWS, volume(self.computation.reduction_axes[1:]))

    @functools.cached_property
    def _reusing_axes(self) -> list[Variable]:
        """Short parallel axes, at each step of which a long reduction reads an operand again."""
        computation, summed = self.computation, set(self.computation.reduction_axes)
        if computation.is_ordered or volume(summed) <= _SHORT_REDUCTION:
            return []
        operands = [each for each in computation.accesses if each.axes > summed]
        return [
            axis
            for axis in computation.parallel_axes
            if type(axis) is Variable and axis.extent <= self.target.registers // 4
            if any(axis not in each.axes for each in operands)
        ]

    def _jammed(self, schedule: Schedule) -> list[Variable]:
        """As many as there are registers for."""
        if not (schedule.get("jam") and self._is_vector_parallel(schedule)):
            return []
        axes = [axis for axis in self._reusing_axes if axis is not self._vector(schedule)]
        each = schedule["unroll"] * len(self.computation.reductions)
        while axes and volume(axes) * each > self.target.registers - _SPARE_REGISTERS:
            del axes[0]
        return axes

    @property
    def sizes(self) -> tuple[int, ...]:
        parallel, length = self.computation.parallel_axes, volume(self.computation.reduction_axes)
        work = len(self.computation.expressions)
        return volume(parallel), volume(parallel[-1:]), length, work, 4 ** len(self._axes)

    @property
    def _axes(self) -> tuple[Variable, ...]:
        return *self.computation.parallel_axes, *self.computation.reduction_axes

    def _vector(self, schedule: Schedule) -> Variable | None:
        choices = self.computation.parallel_axes if self.computation.is_ordered else self._axes
        return choices[schedule["vector"]] if choices else None

    def _transposed_axis(self, vector: Variable | None) -> Variable | None:
        """A parallel axis along which some input is contiguous, while strided along `vector`."""
        computation = self.computation
        if computation.reduction_axes or computation.reductions:
            return None
        for access in computation.accesses[len(computation.outputs) :]:
            if stride_along(access, vector) not in (0, 1, None):
                for axis in computation.parallel_axes:
                    if stride_along(access, axis) == 1 and axis.extent >= 4:
                        return axis
        return None

    @functools.cached_property
    def _passes(self) -> list[Pass]:
        return passes_of(self.computation)

    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        vector = self._vector(schedule)
        vectors = ceil_div(vector.extent, self.lanes) if vector else 1
        if vector and vector in (axes := self.computation.reduction_axes):
            vectors *= math.prod(
                unroll_factors(vector, axes, self.lanes, schedule["unroll"]).values()
            )
        schedule["transpose"] &= self._transposed_axis(vector) is not None
        if schedule["transpose"]:
            schedule["unroll"] = 1
        while schedule["unroll"] >= 2 * vectors:
            schedule["unroll"] //= 2
        if schedule["split"] != _IN_SLABS or not self._is_vector_parallel(schedule):
            schedule["split"] = int(schedule["split"] > 0 and schedule["threads"] > 1)
        if "jam" in schedule:
            schedule["jam"] = int(bool(self._jammed(schedule)))
        return schedule

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        size = len(self.computation.expressions)
        unroll = 4 if size <= 24 else 2 if size <= 48 else 1
        space = self.space
        for vector, threads, split, transpose, is_wide in itertools.product(
            reversed(space["vector"]), space["threads"], space["split"], (0, 1), (False, True)
        ):
            schedule = {
                "vector": vector,
                "unroll": unroll if self.computation.reductions else 1,
                "transpose": transpose if size * self.lanes <= _MAX_TRANSPOSE_OPERATIONS else 0,
                "threads": threads,
                "split": split,
            }
            if is_wide and self._is_column_reduction(schedule):
                schedule["unroll"] *= 4
            yield schedule | {"jam": 0}
            if "jam" in space:
                yield schedule | {"jam": 1, "unroll": 4 if is_wide else 2}

    def _is_vector_parallel(self, schedule: Schedule) -> bool:
        return self._vector(schedule) in self.computation.parallel_axes

    def _is_column_reduction(self, schedule: Schedule) -> bool:
        return self._is_vector_parallel(schedule) and volume(self.computation.reduction_axes) > 64

    def _outer(self, schedule: Schedule) -> list[Variable]:
        vector = self._vector(schedule)
        transposed = self._transposed_axis(vector) if schedule["transpose"] else None
        inner = (vector, transposed, *self._jammed(schedule))
        return [axis for axis in self.computation.parallel_axes if axis not in inner]

    def _thread_division(self, schedule: Schedule) -> tuple[int, int]:
        """How many outer axes the threads divide, and into how many parts the next is split."""
        outer, threads = self._outer(schedule), schedule["threads"]
        if schedule["split"]:
            return 0, threads
        # An axis whose size varies may have a single step, so it cannot be relied on.
        live = [at for at, axis in enumerate(outer) if isinstance(axis, LiveAxis) and threads > 1]
        for count in range(live[-1] + 1 if live else 0, len(outer) + 1):
            sure = volume(axis for axis in outer[:count] if not isinstance(axis, LiveAxis))
            if load_balance(sure, threads) >= 0.94 or (
                live and self._is_small(outer[count:], schedule)
            ):
                return count, 1
        return len(outer), threads if self._is_vector_parallel(schedule) else 1

    def _is_small(self, inner: Sequence[Variable], schedule: Schedule) -> bool:
        """Whether a task over the `inner` axes is too little work to divide."""
        vector = [self._vector(schedule)] if self._is_vector_parallel(schedule) else []
        return (
            volume(filter(None, [*inner, *vector, *self.computation.reduction_axes])) < _SMALL_TASK
        )

    def seconds(self, schedule: Schedule) -> float:
        computation, lanes, vector = self.computation, self.lanes, self._vector(schedule)
        if packed := self._packed(vector):
            copies = (x.seconds(x.default) for x in packed[:-1] if not _is_prepack(x))
            return sum(copies) + packed[-1].seconds(schedule)
        is_row_reduction = vector in (inner_axes := computation.reduction_axes)

        def steps(axes: Sequence[Variable]) -> int:
            return math.prod(ceil_div(a.extent, lanes) if a is vector else a.extent for a in axes)

        rows = steps(computation.parallel_axes)
        epilogue_axis = None if is_row_reduction else vector
        per_row = 1 + step_cycles([], computation.epilogue, epilogue_axis, lanes)
        if schedule["transpose"]:
            per_row -= lanes / 2
        innermost = None if is_row_reduction else next(reversed(inner_axes), None)
        is_whole = vector and vector.extent <= lanes * schedule["unroll"] and not is_row_reduction
        if is_unrolled := is_whole and is_short(computation, schedule["unroll"]):
            innermost = next(reversed(self._outer(schedule)), None)
        for current in self._passes:
            cycles = step_cycles(current.roots, current.outputs, vector, lanes, innermost)
            latency = 4 / self._copies(schedule) if current.reductions and not is_unrolled else 0
            per_row += steps(inner_axes) * max(cycles + len(current.reductions) / 2, latency)
            per_row += 8 * len(current.reductions) if is_row_reduction else 0
        traffic = self._traffic * self._traffic_factor(schedule)
        count, parts = self._thread_division(schedule)
        cut = computation.reduction_axes[0] if schedule["split"] else vector
        strips = ceil_div(steps([cut]), schedule["unroll"] if cut is vector else 1) if cut else 1
        parts = min(parts, strips)
        threads = schedule["threads"]
        balance = load_balance(volume(self._outer(schedule)[:count]) * parts, threads)
        seconds = self.target.seconds(rows * per_row, traffic, threads, balance)
        return seconds + bool(schedule["split"]) * self.target.seconds(rows * 8, 0, 1)

    def _traffic_factor(self, schedule: Schedule) -> float:
        """A column reduction walks down strips, perhaps several times each."""
        vector, is_in_slabs = self._vector(schedule), schedule["split"] == _IN_SLABS
        if not (vector and self._is_column_reduction(schedule)):
            return 1.0
        strip, outer = self.lanes * schedule["unroll"], self._outer(schedule)
        reusing = [axis for axis in outer if axis in self._reusing_axes]
        visits = len(self._passes) * volume(reusing)
        strips = ceil_div(vector.extent, strip) * volume(outer) // volume(reusing)
        nbytes = self._traffic / strips / (schedule["threads"] if schedule["split"] else 1)
        is_cached = is_in_slabs or nbytes <= self.target.level2_bytes // 2
        factor = 1 + (visits - 1) * (_CACHED_VISIT if is_cached else 1)
        if strip >= vector.extent:
            return factor
        # A strip that is narrower than the row defeats the prefetcher.
        return factor * (1 + (1 / _SLAB_ROWS if is_in_slabs else _PREFETCH_RUN / strip))

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        if packed := self._packed(self._vector(schedule)):
            for copy in packed[:-1]:
                module.workspaces.append(copy.computation.outputs[0].target.buffer)
                copy.build_default(module)
                module.functions[-1].is_invariant = _is_prepack(copy)
            packed[-1].build(schedule, module)
            return
        if not schedule["split"]:
            self._emit(schedule, self.computation.epilogue, None, module)
            return
        part, vector = Variable("part", schedule["threads"]), self._vector(schedule)
        order = sorted(self.computation.parallel_axes, key=lambda axis: axis is vector)
        outputs, epilogue = split_reductions(self.computation, part, order, module)
        emit = self._emit_slabs if schedule["split"] == _IN_SLABS else self._emit
        emit(schedule, outputs, part, module)
        if epilogue.outputs:
            MapReduce(epilogue, self.target).build_unsplit(module)

    def build_unsplit(self, module: LoopModule) -> None:
        """For combining partial results, where another split would only leave the same work."""
        self.build(next(each for each in self.default_schedules if not each["split"]), module)

    def _emit(
        self, schedule: Schedule, outputs: list[Output], part: Variable | None, module: LoopModule
    ) -> None:
        vector, outer = self._vector(schedule), self._outer(schedule)
        count, parts = self._thread_division(schedule)
        builder = Builder(schedule["threads"])
        module.functions.append(builder.function)
        chunk = part or Variable("part", parts)
        divided = [*outer[:count], chunk]
        with tasks(builder, divided) as task:
            top = Emitter(builder, self.lanes if vector else 1, task)
            share = Share(top.axes[chunk], parts)
            reducer = RowReducer(
                self.computation, builder, vector, self._copies(schedule), share if part else WHOLE
            )
            for emitter in loop_nest(top, outer[count:]):
                for emitters in self._vector_loops(emitter, schedule, WHOLE if part else share):
                    reducer.run(emitters)
                    for each in emitters:
                        each.write(outputs)

    def _emit_slabs(
        self, schedule: Schedule, outputs: list[Output], part: Variable, module: LoopModule
    ) -> None:
        computation, vector = self.computation, self._vector(schedule)
        slabs = ceil_div(computation.reduction_axes[0].extent, self._slab_steps * part.extent)
        added = [
            Output(total, Apply(total.dtype, reduction.combine, (total, reduction)))
            for (total, _), reduction in zip(outputs, computation.reductions, strict=True)
        ]
        builder = Builder(schedule["threads"])
        module.functions.append(builder.function)
        with tasks(builder, [part]) as task:
            top = Emitter(builder, self.lanes, task)
            for start, stop, written in ((0, 1, outputs), (1, slabs, added)):
                with builder.loop("slab", stop, start=fixed(start)) as slab:
                    share = Share(slab, slabs).within(Share(top.axes[part], part.extent))
                    reducer = RowReducer(
                        computation, builder, vector, self._copies(schedule), share
                    )
                    for emitter in loop_nest(top, self._outer(schedule)):
                        for emitters in self._vector_loops(emitter, schedule, WHOLE):
                            reducer.run(emitters)
                            for each in emitters:
                                each.write(written)

    def _copies(self, schedule: Schedule) -> int:
        """Of the body of the innermost loop."""
        return schedule["unroll"] * volume(self._jammed(schedule))

    def _vector_loops(
        self, emitter: Emitter, schedule: Schedule, share: Share
    ) -> Iterator[list[Emitter]]:
        vector = self._vector(schedule)
        if vector is None or vector not in self.computation.parallel_axes:
            yield [emitter]
        elif schedule["transpose"] and (transposed := self._transposed_axis(vector)):
            span = Span.whole(transposed.extent, live_range(transposed))
            for start, count in span.strips(emitter.builder, "j", self.lanes):
                for (block,) in vector_loop(emitter, vector, 1, share):
                    yield [
                        block.at({transposed: start + at}, Transpose(transposed, at, count))
                        for at in range(count)
                    ]
        else:
            jammed = self._jammed(schedule)
            points = [unravel(fixed(at), jammed) for at in range(volume(jammed))]
            for emitters in vector_loop(emitter, vector, schedule["unroll"], share):
                yield [each.at(point) for point in points for each in emitters]


def _is_prepack(copy: MapReduce) -> bool:
    return copy.computation.outputs[0].target.buffer.is_invariant
