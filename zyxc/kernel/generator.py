"""The generated kernel for a piece of the graph, under any schedule."""

from zyxc.graph.dtypes import DType
from zyxc.kernel.computation import Computation
from zyxc.kernel.contraction import Contraction, roles_of
from zyxc.kernel.gpu.choice import gpu_template
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.loops import LoopKernel
from zyxc.kernel.lowering import Piece, lower
from zyxc.kernel.rows import Rows
from zyxc.kernel.target import Target
from zyxc.kernel.template import Built, Schedule, Template


class Generator:
    """A schedule applies to the piece's last computation. Any before it only set the scene."""

    def __init__(self, piece: Piece, target: Target | GpuTarget) -> None:
        if isinstance(target, GpuTarget):
            running_sums = DType.F64 if target.has_f64 else DType.F32
            self.lowered = lower(piece, running_sums, target.arguments)
        else:
            self.lowered = lower(piece)
        *self._before, self.template = (_template(c, target) for c in self.lowered.computations)

    def seconds(self, schedule: Schedule) -> float:
        before = sum(template.seconds(template.default) for template in self._before)
        return before + self.template.seconds(schedule)

    def kernel(self, schedule: Schedule) -> LoopKernel:
        built = Built()
        for template in self._before:
            template.build(template.default, built)
        self.template.build(schedule, built)
        return LoopKernel((*self.lowered.arguments, *built.workspaces), tuple(built.functions))


def _template(computation: Computation, target: Target | GpuTarget) -> Template:
    if isinstance(target, GpuTarget):
        return gpu_template(computation, target)
    return (Contraction if roles_of(computation) else Rows)(computation, target)
