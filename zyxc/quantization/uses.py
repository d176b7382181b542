"""Finding where a graph multiplies by a weight, or looks rows up in one."""

import math
from collections.abc import Container
from typing import NamedTuple

from zyxc.graph.editing import REARRANGING, strip_views
from zyxc.graph.node import Node
from zyxc.graph.ops import MARKERS, Op
from zyxc.kernel.ir.index import Variable
from zyxc.kernel.lower.indexing import through_view

_ON_THE_WAY = REARRANGING | MARKERS | {Op.SLICE, Op.CAST}
# Beyond this many terms, a sum of products of bytes could leave I32.
_DEEPEST = (2**31 - 1) // (255 * 127)


class Use(NamedTuple):
    """A contraction or a gather whose input number `side` is `views` of `weight`."""

    node: Node
    side: int
    weight: Node
    views: list[Node]

    @property
    def is_product(self) -> bool:
        return self.node.op is Op.CONTRACT

    @property
    def crossed(self) -> list[int]:
        """The operand's axes that one channel spans: those summed over, or a looked-up row's."""
        axes = range(len(self.node.inputs[self.side].shape))
        if self.is_product:
            return [axis for axis in axes if self.node.attr[self.side][axis] < 0]
        return [axis for axis in axes if axis != self.node.attr]

    @property
    def fits_integers(self) -> bool:
        shape = self.node.inputs[self.side].shape
        return math.prod(shape[axis] for axis in self.crossed) <= _DEEPEST

    def channel_axes(self) -> set[int]:
        """The weight's axes along which each channel stays in one place, so its scale may vary."""
        axes = [Variable("i", size) for size in self.node.inputs[self.side].shape]
        position = tuple(axis.index for axis in axes)
        for view in reversed(self.views):
            ((position, _),) = through_view(view, position)
        crossed = {axes[axis] for axis in self.crossed}
        return {axis for axis, index in enumerate(position) if crossed.isdisjoint(index.variables)}


def use_in(node: Node, weights: Container[Node]) -> Use | None:
    """The use that `node` makes of one of `weights`. A product of two weights is none."""
    if node.op not in (Op.CONTRACT, Op.GATHER) or not all(x.size for x in node.inputs):
        return None
    uses = []
    for side, operand in enumerate(node.inputs[: 2 if node.op is Op.CONTRACT else 1]):
        weight, steps = strip_views(operand, _ON_THE_WAY, weights)
        if weight in weights and all(step.dtype.is_float for step in steps):
            uses.append(Use(node, side, weight, [step for step in steps if step.op is not Op.CAST]))
    return uses[0] if len(uses) == 1 else None
