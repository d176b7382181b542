"""The templates that write Triton: a matmul with its prologue and epilogue, and a tiled kernel."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.kernel.gpu.gemm import GpuGemm
from zyxc.kernel.gpu.map_reduce import MAX_SPLITS, GpuMapReduce, combining_launch
from zyxc.kernel.gpu.shared_tiles import GpuGemmView
from zyxc.kernel.gpu.target import GpuTarget, LaunchCost, MatrixUnits
from zyxc.kernel.gpu.template import next_power_of_two, powers_of_two
from zyxc.kernel.gpu.tensor_cores import narrow_operands
from zyxc.kernel.ir.computation import Computation, Reduce
from zyxc.kernel.ir.index import Variable, ceil_div, unravel, volume
from zyxc.kernel.lower.nesting import Nesting
from zyxc.kernel.reductions import split_reductions
from zyxc.kernel.template import LoopModule, Schedule, Template
from zyxc.kernel.triton.emitter import MIN_BLOCK, BlockEmitter, Frame, Tiling, block_size
from zyxc.kernel.triton.stages import Stage, stages_of
from zyxc.kernel.triton.writer import Writer

_GROUPED_ROWS = 8  # blocks that take the same columns in turn, while those are in the L2 cache
_MAX_SUM_LENGTH = 1 << 14  # steps for one accumulator, where split-K can keep to that
_MAX_UNROLLED = 16  # multiply-adds for each accumulator, in a `tl.dot` that has no tensor cores
_DOUBT = 0.05
_CACHE_MISSES = 0.25  # of the loads


class TritonTarget(NamedTuple):
    gpu: GpuTarget
    shared_bytes: int  # that a group can ask for
    version: str
    matrix: MatrixUnits
    has_tf32: bool = False  # The device has it, and the math allows it.


class _Triton(Template):
    """rows, columns: of a program's block
    depth: the steps of a reduction that are taken at a time
    warps: in a program
    stages: of the pipeline that loads operands into shared memory
    """

    def __init__(
        self,
        target: TritonTarget,
        stages: Sequence[Stage],
        order: Mapping[Reduce, Sequence[Variable]],
    ) -> None:
        self._target, self._stages, self._order = target, stages, order
        self._extents = {
            "rows": max(volume(each.rows) for each in stages),
            "columns": max(volume(each.columns) for each in stages),
            "depth": max(volume(each.reductions[0].reduction_axes) for each in stages),
        }
        self._costs: dict[tuple[int, ...], list[LaunchCost] | None] = {}

    @property
    def space(self) -> dict[str, tuple[int, ...]]:
        sides = powers_of_two(MIN_BLOCK, 256)
        depths = powers_of_two(MIN_BLOCK, 128)
        space = {"rows": sides, "columns": sides, "depth": depths, "warps": (2, 4, 8)}
        return space | {"stages": (1, 2, 3, 4, 5)}

    @property
    def sizes(self) -> tuple[int, ...]:
        return volume(self._stages[0].batch), *self._extents.values(), len(self._stages)

    @abc.abstractmethod
    def _guesses(self) -> Iterable[Schedule]: ...

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        matrix, legal = self._target.matrix, list[Schedule]()
        for guess in self._guesses():
            guess["depth"] = min(guess["depth"], matrix.most_depth)
            guess["stages"] = min(guess["stages"], matrix.most_stages)
            guess["warps"] = max(guess["warps"], matrix.fewest_warps)
            legal += filter(None, [self.canonicalize(guess)])
        return [each for each in legal if each["rows"] >= matrix.rows] or legal

    @abc.abstractmethod
    def _other_seconds(self, schedule: Schedule) -> float:
        """Of the launches that are not Triton's."""

    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        for name, extent in self._extents.items():
            schedule[name] = block_size(schedule[name], extent)
        if self._extents["depth"] <= schedule["depth"]:
            schedule["stages"] = 1
        return schedule if self._launches(schedule) else None

    def _launches(self, schedule: Schedule) -> list[LaunchCost] | None:
        """None if a program would not fit in shared memory or in registers."""
        if (key := tuple(schedule.values())) not in self._costs:
            threads, found = schedule["warps"] * self._target.gpu.warp, []
            accumulators = threads * self._target.matrix.accumulators
            for stage in self._stages:
                writer, programs = self._written(stage, schedule)
                work = writer.work
                if (
                    work.shared_bytes <= self._target.shared_bytes
                    and work.accumulators <= accumulators
                    and work.unrolled <= _MAX_UNROLLED * accumulators
                ):
                    operations = (work.operations + work.multiply_adds) / threads
                    stalls = 2 + work.trips / schedule["stages"]
                    traffic = _CACHE_MISSES * programs * work.loaded_bytes
                    found.append(LaunchCost(programs, threads, operations, stalls, traffic))
            self._costs[key] = found if len(found) == len(self._stages) else None
        return self._costs[key]

    def seconds(self, schedule: Schedule) -> float:
        launches = map(self._target.gpu.seconds, self._launches(schedule) or ())
        return sum(launches) + self._other_seconds(schedule)

    def _written(
        self, stage: Stage, schedule: Schedule, part: Variable | None = None
    ) -> tuple[Writer, int]:
        """With the number of its programs."""
        part = part or Variable("part", schedule.get("split", 1))
        tiling = Tiling(schedule["depth"], schedule["stages"], self._target.has_tf32, part)
        emitter = BlockEmitter(writer := Writer(), tiling, self._order)
        height = block_size(schedule["rows"], volume(stage.rows))
        width = block_size(schedule["columns"], volume(stage.columns))
        row_blocks = ceil_div(volume(stage.rows), height)
        member = Variable("member", math.gcd(row_blocks, _GROUPED_ROWS))
        group = Variable("group", row_blocks // member.extent)
        column = Variable("column", ceil_div(volume(stage.columns), width))
        grid = [part, *stage.batch, group, column, member]
        emitter.scalar(program := Variable("program", volume(grid)), "tl.program_id(0)")
        axes = unravel(program.index, grid)
        rows = emitter.lanes(
            stage.rows, height, (axes[group] * member.extent + axes[member]) * height
        )
        axes |= unravel(rows.flat.index, stage.rows)
        columns = None
        if stage.columns:
            columns = emitter.lanes(stage.columns, width, axes[column] * width)
            axes |= unravel(columns.flat.index, stage.columns)
        frame = Frame(axes, rows, columns)
        emitter.reduce(stage.reductions, frame, stage.softmax)
        emitter.write(stage.outputs, frame)
        return writer, program.extent

    def _add(
        self, stage: Stage, schedule: Schedule, module: LoopModule, part: Variable | None = None
    ) -> None:
        writer, programs = self._written(stage, schedule, part)
        options = schedule["warps"], schedule["stages"], self._target.version
        function = writer.function(programs, *options)
        function.threads = schedule["warps"] * self._target.gpu.warp
        module.functions.append(function)


class TritonGemm(_Triton):
    """split: split-K over this many programs; a second function adds their partial sums"""

    name = "triton-contraction"

    def __init__(self, computation: Computation, view: GpuGemmView, target: TritonTarget) -> None:
        reduction, batch, a, b = view
        stage = Stage(batch, a.axes, b.axes, computation.outputs, [reduction])
        super().__init__(target, [stage], {reduction: a.k_axes})
        self._plain = GpuGemm(computation, target.gpu, view)
        self._has_tensor_cores = target.has_tf32 or bool(narrow_operands(view))
        self.computation, self._axes = computation, [*batch, *a.axes, *b.axes]

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        return super().space | {"split": powers_of_two(1, MAX_SPLITS)}

    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        depth = self._extents["depth"]
        fewest = min(MAX_SPLITS, next_power_of_two(ceil_div(depth, _MAX_SUM_LENGTH)))
        most = next_power_of_two(ceil_div(depth, block_size(schedule["depth"], depth)))
        schedule["split"] = max(fewest, min(schedule["split"], most))
        return super()._canonicalize(schedule)

    def _guesses(self) -> Iterable[Schedule]:
        tiles = ((128, 128, 64, 8), (64, 64, 64, 4), (64, 64, 16, 4), (32, 32, 32, 4))
        for rows, columns, depth, warps in tiles:
            blocks = ceil_div(self._extents["rows"], rows) * ceil_div(
                self._extents["columns"], columns
            )
            idle = self._target.gpu.units // (blocks * volume(self._stages[0].batch))
            for split in {1, min(MAX_SPLITS, next_power_of_two(max(1, idle)))}:
                shape = {"rows": rows, "columns": columns, "depth": depth, "warps": warps}
                yield shape | {"stages": 3, "split": split}

    @functools.cached_property
    def _plain_seconds(self) -> float:
        return self._plain.seconds(self._plain.default)

    def seconds(self, schedule: Schedule) -> float:
        """Without tensor cores it has no edge over the other template, until it is measured."""
        own = super().seconds(schedule)
        return own if self._has_tensor_cores else max(own, self._plain_seconds) + own * _DOUBT

    def _other_seconds(self, schedule: Schedule) -> float:
        combining = combining_launch(volume(self._axes), schedule["split"])
        return self._target.gpu.seconds(combining) if schedule["split"] > 1 else 0.0

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        (stage,), part = self._stages, Variable("part", schedule["split"])
        if part.extent == 1:
            self._add(stage, schedule, module)
            return
        outputs, epilogue = split_reductions(self.computation, part, self._axes, module)
        self._add(stage._replace(outputs=outputs), schedule, module, part)
        GpuMapReduce(epilogue, self._target.gpu).build_default(module)


class TritonTiled(_Triton):
    """Large intermediates exist only in registers, and each pass over them computes them again."""

    name = "triton-tiled"

    def __init__(
        self,
        nesting: Nesting,
        target: TritonTarget,
        template_for: Callable[[Computation], Template],
    ) -> None:
        self._steps = [x if isinstance(x, Stage) else template_for(x) for x in stages_of(nesting)]
        super().__init__(target, [x for x in self._steps if isinstance(x, Stage)], nesting.order)
        self._workspaces = nesting.workspaces

    def _guesses(self) -> Iterable[Schedule]:
        tiles = ((128, 64, 8), (64, 64, 4), (64, 32, 4), (32, 32, 4), (16, 16, 4))
        for rows, depth, warps in tiles:
            yield {"rows": rows, "columns": 128, "depth": depth, "warps": warps, "stages": 2}

    def _other_seconds(self, schedule: Schedule) -> float:
        return sum(x.seconds(x.default) for x in self._steps if isinstance(x, Template))

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        module.workspaces += self._workspaces
        for step in self._steps:
            if isinstance(step, Stage):
                self._add(step, schedule, module)
            else:
                step.build_default(module)
