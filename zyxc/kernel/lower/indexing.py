"""Index maps: which element of each operand a node reads, in terms of its kernel's loops."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.kernel.ir.index import (
    ZERO,
    Index,
    Variable,
    flatten,
    ravel,
    unflatten,
    volume,
    weighted_sum,
)

Position: TypeAlias = tuple[Index, ...]
Layout: TypeAlias = tuple[int, ...]  # the axes of a stored value, from outermost to innermost


def offset_in(position: Position, shape: Shape, layout: Layout) -> Index:
    return flatten([position[axis] for axis in layout], [shape[axis] for axis in layout])


def variables_of(position: Position) -> set[Variable]:
    return {variable for index in position for variable in index.variables}


class LoopNest:
    """A kernel's loops: those over its root, and one set that all its reductions share."""

    def __init__(self, root: Node, layout: Layout) -> None:
        axes = [Variable("i", size) for size in root.shape]
        self.root: Position = tuple(axis.index for axis in axes)
        self.parallel_axes = [axes[axis] for axis in layout if root.shape[axis] > 1]
        self.reduction_axes: list[Variable] = []
        self.has_reduction = False

    def is_row(self, node: Node, position: Position) -> bool:
        """Whether `node` is read once per element, and only by the outermost loops."""
        used, axes = variables_of(position), self.parallel_axes
        outer = axes if self.has_reduction and used else axes[: len(used)]
        return used == set(outer) and node.size == volume(used)

    def reduction(self, node: Node, position: Position) -> list[Position] | None:
        """Where a reduction or contraction reads its operands, if it fits this kernel's loops."""
        if node.op is Op.REDUCE:
            axes, rank = node.attr.axes, len(node.inputs[0].shape)
            outer = itertools.count()
            labels = [[-1 - axes.index(a) if a in axes else next(outer) for a in range(rank)]]
        else:
            labels = list(node.attr)
        sizes = [size for at, size in zip(labels[0], node.inputs[0].shape, strict=True) if at < 0]
        used = variables_of(position)
        if not self.has_reduction:
            rest = [axis for axis in self.parallel_axes if axis not in used]
            if node.size < volume(used) or (rest and volume(rest) != math.prod(sizes)):
                return None
            self.parallel_axes = [axis for axis in self.parallel_axes if axis in used]
            self.reduction_axes = rest or [Variable("r", size) for size in sizes if size > 1]
            self.has_reduction = True
        elif used != set(self.parallel_axes) or volume(self.reduction_axes) != math.prod(sizes):
            return None
        # Negative labels count from the end of this list.
        by_label = [*position, *reversed(self._reduction_indices(sizes))]
        return [tuple(by_label[label] for label in operand) for operand in labels]

    def _reduction_indices(self, sizes: list[int]) -> list[Index]:
        return unflatten(ravel(self.reduction_axes), sizes)


def through_view(node: Node, position: Position) -> list[tuple[Position, list[Index]]]:
    """For each input of a view: the position read, and the guards that must not be negative."""
    source = node.inputs[0].shape
    if node.op is Op.RESHAPE:
        return [(_reshaped(position, node.shape, source), [])]
    if node.op is Op.EXPAND:
        return [(tuple(at if n > 1 else ZERO for at, n in zip(position, source, strict=True)), [])]
    if node.op is Op.PERMUTE:
        return [(tuple(position[node.attr.index(axis)] for axis in range(len(source))), [])]
    if node.op is Op.SLICE:
        axis, start, step = node.attr
        return [(set_axis(position, axis, position[axis] * step + start), [])]
    if node.op is Op.WINDOW:
        axis, step, dilation = node.attr
        read = weighted_sum([(position[axis], step), (position[-1], dilation)])
        return [(set_axis(position[:-1], axis, read), [])]
    if node.op is Op.PAD:
        axis, before, step, _ = node.attr
        inner = position[axis] - before
        conditions = [inner, (source[axis] - 1) * step - inner, inner % step * -1]
        return [(set_axis(position, axis, inner // step), conditions)]
    axis, start, parts = node.attr, 0, []
    for part in node.inputs:
        inner = position[axis] - start
        parts.append((set_axis(position, axis, inner), [inner, part.shape[axis] - 1 - inner]))
        start += part.shape[axis]
    return parts


def set_axis(position: Position, axis: int, index: Index) -> Position:
    return (*position[:axis], index, *position[axis + 1 :])


def reshape_groups(left: Shape, right: Shape) -> list[tuple[Sequence[int], Sequence[int]]]:
    """The shortest runs of axes, ignoring those of size one, that hold the same elements."""
    lefts, rights = ([a for a, n in enumerate(shape) if n > 1] for shape in (left, right))
    groups: list[tuple[Sequence[int], Sequence[int]]] = []
    while lefts:
        i, j, left_size, right_size = 1, 1, left[lefts[0]], right[rights[0]]
        while left_size != right_size:
            if left_size < right_size:
                left_size, i = left_size * left[lefts[i]], i + 1
            else:
                right_size, j = right_size * right[rights[j]], j + 1
        groups.append((lefts[:i], rights[:j]))
        lefts, rights = lefts[i:], rights[j:]
    return groups


def _reshaped(position: Position, shape: Shape, source: Shape) -> Position:
    read = [ZERO] * len(source)
    for own, theirs in reshape_groups(shape, source):
        if len(own) == len(theirs) == 1:
            read[theirs[0]] = position[own[0]]
            continue
        flat = flatten([position[axis] for axis in own], [shape[axis] for axis in own])
        for axis, index in zip(theirs, unflatten(flat, [source[a] for a in theirs]), strict=True):
            read[axis] = index
    return tuple(read)
