"""Digits of an axis, and where each op reads them in its operands."""

from collections.abc import Sequence
from typing import NamedTuple

from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.kernel.ir.index import strides_of


class Digit(NamedTuple):
    """`position[axis] // stride % extent`. A negative axis is the label of a reduced one."""

    axis: int
    stride: int


class Straddles(Exception):
    """A reshape spreads a digit over two axes. Its argument is the extent of the inner part."""


def operand_labels(node: Node, at: int) -> Sequence[int | None]:
    """For each axis of an operand: the result's axis, or a negative label if it is reduced."""
    shape = node.inputs[at].shape
    axes = range(len(shape))
    if node.op is Op.CONTRACT:
        return list(node.attr[at])
    if node.op is Op.REDUCE:
        reduced, kept = node.attr.axes, iter(axes)
        return [-1 - reduced.index(axis) if axis in reduced else next(kept) for axis in axes]
    if node.op is Op.PERMUTE:
        return [node.attr.index(axis) for axis in axes]
    if node.op is Op.EXPAND:
        return [axis if shape[axis] > 1 else None for axis in axes]
    return axes


def mixed_axes(node: Node) -> Sequence[int]:
    """Those along which an element of the result reads another position."""
    if node.op in (Op.CONCAT, Op.GATHER):
        return [node.attr]
    if node.op is Op.WINDOW:
        return [node.attr.axis, len(node.shape) - 1]
    return [node.attr.axis] if node.op in (Op.SLICE, Op.PAD, Op.SCAN, Op.SCATTER) else []


def reshaped(digit: Digit, extent: int, old: Shape, new: Shape) -> Digit | None:
    flat = strides_of(old)[digit.axis] * digit.stride
    for axis, stride in enumerate(strides_of(new)):
        if stride <= flat < stride * new[axis] and flat % stride == stride * new[axis] % flat == 0:
            room = stride * new[axis] // flat
            if room % extent == 0:
                return Digit(axis, flat // stride)
            if extent % room == 0:
                raise Straddles(room)
    return None
