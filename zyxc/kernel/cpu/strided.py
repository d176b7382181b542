"""Packing a map-reduce's strided operands, such as a depthwise convolution's weights."""

from typing import NamedTuple

from zyxc.kernel.ir.computation import Computation, Element, Expression, Output
from zyxc.kernel.ir.index import Variable, ceil_div, flatten, volume
from zyxc.kernel.ir.loops import Buffer, Space

_MIN_READS = 4  # of each element


class Packed(NamedTuple):
    copies: list[Computation]  # Each fills a workspace.
    computation: Computation  # which reads those


def packed_along(
    computation: Computation, vector: Variable, lanes: int, only_invariant: bool
) -> Packed | None:
    """Operands that are read many times, a lane at a time, are first copied into whole vectors."""
    axes = (*computation.parallel_axes, *computation.reduction_axes)
    copies, swapped = list[Computation](), dict[Expression, Expression]()
    for element in computation.accesses[len(computation.outputs) :]:
        index, source = element.index, element.buffer
        is_plain = all(type(each) is Variable for each in index.variables)
        is_readable = source.space is Space.INPUT and index.low >= 0 and index.high < source.size
        is_reused = volume(element.axes) * _MIN_READS <= volume(axes)
        is_allowed = source.is_invariant or not only_invariant
        if index.stride(vector) in (0, 1) or not (
            is_plain and is_readable and is_reused and is_allowed
        ):
            continue
        order = [*(axis for axis in axes if axis in element.axes and axis is not vector), vector]
        pitch = ceil_div(vector.extent, lanes) * lanes
        size, name = volume(order[:-1]) * pitch, f"packed{len(copies)}"
        buffer = Buffer(name, element.dtype, size, Space.WORKSPACE, source.is_invariant)
        at = flatten([axis.index for axis in order], [*(x.extent for x in order[:-1]), pitch])
        swapped[element] = target = Element(element.dtype, buffer, at)
        copies.append(Computation(tuple(order), (), (Output(target, element),)))
    if not copies:
        return None
    parallel, reduction = computation.parallel_axes, computation.reduction_axes
    return Packed(copies, computation.rewritten(parallel, reduction, {}, swapped))
