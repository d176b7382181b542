"""Lowering a fused op of several reductions to expressions in which they nest.

The matmuls that start it, such as attention's scores, are computed again wherever they are read.
Reductions that other reductions read, such as a row's maximum, may be stored instead.
"""

import functools
from collections.abc import Collection, Iterable, Sequence

from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.kernel.ir.computation import Expression, Reduce
from zyxc.kernel.ir.index import Variable
from zyxc.kernel.ir.loops import Buffer, Space
from zyxc.kernel.lower.digits import operand_labels
from zyxc.kernel.lower.fused_op import FusedOp, Source, Target, cast, elements, expressions
from zyxc.kernel.lower.indexing import Position, variables_of


class Nesting:
    """Axes of one extent are the same variable where they can be, so equal values are one."""

    def __init__(self, fused_op: FusedOp, arguments: Sequence[Buffer]) -> None:
        program = fused_op.program
        self.nodes = nodes = program.nodes()
        self.outputs = [nodes[at] for at in program.outputs]
        given = [*nodes[: program.input_count], *self.outputs]
        places = list(map(elements, arguments, given, fused_op.layouts))
        self.workspaces: list[Buffer] = []
        self.targets = places[program.input_count :]
        self.reductions = [node for node in nodes if node.op in (Op.REDUCE, Op.CONTRACT)]
        self._sources = dict[Node, Source](zip(nodes[: program.input_count], places, strict=False))
        self._sources |= {x: functools.partial(self.reduced, x) for x in self.reductions}
        self._variables: dict[int, list[Variable]] = {}
        self._known: dict[tuple[Node, Position], Expression] = {}
        self._values = functools.cache(lambda node: expressions(node, self._sources))
        self.order: dict[Reduce, tuple[Variable, ...]] = {}  # of each reduction's axes

    def axes(self, shape: Iterable[int], taken: Collection[Variable] = ()) -> list[Variable]:
        axes: list[Variable] = []
        for extent in shape:
            pool = self._variables.setdefault(extent, [])
            if not (free := [each for each in pool if each not in taken and each not in axes]):
                pool += (free := [Variable("i", extent)])
            axes.append(free[0])
        return axes

    def value(self, node: Node, position: Position) -> Expression:
        return self._values(node)(position)

    def store(self, node: Node) -> Target:
        """Have `node` read from a workspace, before anything is lowered. Returns its elements."""
        buffer = Buffer(f"stored{len(self.workspaces)}", node.dtype, node.size, Space.WORKSPACE)
        self.workspaces.append(buffer)
        self._sources[node] = place = elements(buffer, node, tuple(range(len(node.shape))))
        return place

    def reduced(self, node: Node, position: Position) -> Expression:
        if (node, position) not in self._known:
            labels = [[x or 0 for x in operand_labels(node, at)] for at in range(len(node.inputs))]
            pairs = zip(labels[0], node.inputs[0].shape, strict=True)
            sizes = [size for label, size in pairs if label < 0]
            axes = self.axes(sizes, variables_of(position))
            # Negative labels count from the end of this list.
            by_label = [*position, *(axis.index for axis in reversed(axes))]
            wide = node.dtype.accumulator
            factors = tuple(
                cast(self.value(operand, tuple(by_label[label] for label in own)), wide)
                for operand, own in zip(node.inputs, labels, strict=True)
            )
            looped = tuple(axis for axis in axes if axis.extent > 1)
            combine = node.attr.combine if node.op is Op.REDUCE else Op.ADD
            self.order[total := Reduce(wide, combine, factors, frozenset(looped))] = looped
            self._known[node, position] = cast(total, node.dtype)
        return self._known[node, position]


def are_equal(one: Expression, other: Expression) -> bool:
    """In structure. Reductions are equal only if they are the same object."""
    if one is other or isinstance(one, Reduce):
        return one is other
    fields = {name: getattr(one, name) for name in one.__dataclass_fields__}
    return type(one) is type(other) and all(
        _are_alike(own, getattr(other, name)) for name, own in fields.items()
    )


def _are_alike(one: object, other: object) -> bool:
    if isinstance(one, Expression) and isinstance(other, Expression):
        return are_equal(one, other)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_are_alike, one, other))
    return one == other
