"""The generator for a CPU."""

from dataclasses import replace

from zyxc.graph.dtypes import DType
from zyxc.kernel.cpu.gemm import Gemm, gemm_views
from zyxc.kernel.cpu.holes import without_holes
from zyxc.kernel.cpu.map_reduce import MapReduce
from zyxc.kernel.cpu.target import Target
from zyxc.kernel.generator import Generator
from zyxc.kernel.ir.computation import Computation
from zyxc.kernel.ir.index import ceil_div
from zyxc.kernel.ir.loops import Function, Intrinsic, Kind, LoopKernel, loops_in
from zyxc.kernel.lower.fused_op import FusedOp, Lowered, lower
from zyxc.kernel.template import Schedule, Template
from zyxc.kernel.tiled.lowering import TiledOp
from zyxc.kernel.tiled.template import Tiled

_SHARE_SECONDS, _MOST_SHARES_PER_THREAD = 1e-5, 16


class CpuGenerator(Generator):
    def __init__(self, fused_op: FusedOp, target: Target) -> None:
        super().__init__(fused_op)
        if fused_op.keeps_subnormals:
            target = replace(target, dots=target.dots - {Intrinsic.DOT_BF16})
        self._target = target

    def _lower(self) -> Lowered:
        return lower(self.fused_op)

    def _templates(self) -> list[Template]:
        if self.fused_op.is_tiled:
            op = TiledOp(self.fused_op, self.lowered.arguments, DType.F64)
            return [Tiled(op, self._target, _template)]
        return [_template(each, self._target) for each in self.lowered.computations]

    def kernel(self, schedule: Schedule) -> LoopKernel:
        kernel = super().kernel(schedule)
        seconds = self.seconds(schedule) / max(1, len(kernel.functions))
        # A prepack's code may not depend on the rest, or plans could not share its results.
        for function in (each for each in kernel.functions if not each.is_invariant):
            function.shares_per_thread = _shares_per_thread(function, seconds)
        return kernel


def _template(computation: Computation, target: Target) -> Template:
    if not gemm_views(computation):
        return MapReduce(computation, target)
    return Gemm(without_holes(computation), target)


def _shares_per_thread(function: Function, seconds: float) -> int:
    tasks = min((loop.stop.high for loop in loops_in(function.body, Kind.PARALLEL)), default=0)
    most = ceil_div(tasks, function.threads) if function.threads > 1 else 1
    return max(1, min(most, int(seconds / _SHARE_SECONDS), _MOST_SHARES_PER_THREAD))
