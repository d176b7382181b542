"""Closing the holes that varying sizes leave in a GEMM's M or K, such as in `batch × length`."""

import functools
from collections.abc import Sequence

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.cpu.target import stride_along
from zyxc.kernel.cpu.tiling import max_stride
from zyxc.kernel.ir.computation import Apply, Computation, Computed, Expression, IndexValue, Lookup
from zyxc.kernel.ir.index import ZERO, Index, LiveAxis, Variable, fixed, unravel, volume
from zyxc.kernel.loop_nests import live_count


def without_holes(computation: Computation) -> Computation:
    """The axes of each side become one that counts only live steps, and looks up their places.

    A contiguous axis is left alone, since vectors run along it.
    """
    assert computation.contraction
    a, b = computation.contraction.factors
    summed = set(computation.reduction_axes)  # A broadcast operand lacks some of them.
    sides = [(a, a.axes - b.axes - summed), (b, b.axes - a.axes - summed), (a, summed)]
    for operand, side in sides if any(isinstance(x, LiveAxis) for x in a.axes | b.axes) else ():
        every = (*computation.parallel_axes, *computation.reduction_axes)
        axes = [x for x in every if x in side and _may_look_up(computation, x)]
        axes.sort(key=lambda axis: -max_stride(operand, axis))
        while axes and not isinstance(axes[-1], LiveAxis):
            axes.pop()
        if len(axes) > 1 and volume(axes) < 2**30:
            computation = _joined(computation, axes)
    return computation


def _may_look_up(computation: Computation, axis: Variable) -> bool:
    ends = (axis.start, axis.stop) if isinstance(axis, LiveAxis) else ()
    is_known_early = all(isinstance(x, Computed) for end in ends for x in end.variables)
    return is_known_early and all(stride_along(x, axis) != 1 for x in computation.accesses)


def _joined(computation: Computation, axes: Sequence[Variable]) -> Computation:
    """A step beyond the live ones gets a place that is unused too: the last, if no other."""
    counts = [_value(live_count(axis)) for axis in axes]
    total = functools.reduce(functools.partial(_apply, Op.MUL), counts)
    extent = volume(axes)
    joined = LiveAxis("i", extent, ZERO, Computed("live", extent + 1, total).index)
    rest, place = _value(joined.index), _value(ZERO)
    for at in reversed(range(len(axes))):
        digit = _apply(Op.REM, rest, counts[at]) if at else rest
        place = _apply(Op.ADD, place, _apply(Op.MUL, digit, _value(fixed(volume(axes[at + 1 :])))))
        rest = _apply(Op.DIV, rest, counts[at])
    parallel, reduction = (
        [joined if axis is axes[0] else axis for axis in each if axis not in axes[1:]]
        for each in (computation.parallel_axes, computation.reduction_axes)
    )
    return computation.rewritten(
        parallel, reduction, unravel(Lookup("at", extent, place).index, axes)
    )


def _value(index: Index) -> Expression:
    return IndexValue(DType.I32, index)


def _apply(op: Op, left: Expression, right: Expression) -> Expression:
    return Apply(DType.I32, op, (left, right))
