"""The generated kernel for a piece of the graph, under any schedule."""

from zyxc.kernel.computation import Computation
from zyxc.kernel.contraction import Contraction, roles_of
from zyxc.kernel.loops import LoopKernel
from zyxc.kernel.lowering import Piece, lower
from zyxc.kernel.rows import Rows
from zyxc.kernel.target import Target
from zyxc.kernel.template import Built, Schedule, Template


class Generator:
    """A schedule applies to the piece's last computation. Any before it only set the scene."""

    def __init__(self, piece: Piece, target: Target) -> None:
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


def _template(computation: Computation, target: Target) -> Template:
    return (Contraction if roles_of(computation) else Rows)(computation, target)
