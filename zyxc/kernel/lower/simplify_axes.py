"""Splitting and merging a computation's axes to simplify its index expressions."""

import itertools

from zyxc.kernel.ir.computation import Computation
from zyxc.kernel.ir.index import ZERO, Index, LiveAxis, Quotient, Remainder, Variable
from zyxc.kernel.lower.trimming import trimmed


def simplify_axes(computation: Computation) -> Computation:
    """Split axes to get rid of divisions, trim them, and merge those that are walked as one."""
    while split := _find_split(computation):
        axis, inner_extent = split
        outer = Variable(axis.name, axis.extent // inner_extent)
        inner = Variable(axis.name, inner_extent)
        values = {axis: outer.index * inner_extent + inner.index}
        computation = _replaced(computation, {axis: [outer, inner]}, values)
    computation = trimmed(computation)
    while pair := _find_merge(computation):
        outer, inner = pair
        merged = Variable(inner.name, outer.extent * inner.extent)
        if isinstance(outer, LiveAxis):
            merged = LiveAxis(inner.name, merged.extent, ZERO, outer.stop * inner.extent)
        values = {outer: ZERO, inner: merged.index}
        computation = _replaced(computation, {outer: [], inner: [merged]}, values)
    return computation


def _replaced(
    computation: Computation, axes: dict[Variable, list[Variable]], values: dict[Variable, Index]
) -> Computation:
    parallel_axes, reduction_axes = (
        [new for old in group for new in axes.get(old, [old])]
        for group in (computation.parallel_axes, computation.reduction_axes)
    )
    return computation.rewritten(parallel_axes, reduction_axes, values)


def _find_split(computation: Computation) -> tuple[Variable, int] | None:
    """An axis that some index divides evenly, and the steps along it that make one quotient."""
    atoms = (atom for index in computation.indices() for atom in index.terms)
    for division in (atom for atom in atoms if isinstance(atom, Quotient | Remainder)):
        for axis, weight in division.operand.terms.items():
            if type(axis) is not Variable:
                continue
            period, remainder = divmod(division.divisor, abs(weight))
            if not remainder and 1 < period < axis.extent and axis.extent % period == 0:
                return axis, period
    return None


def _find_merge(computation: Computation) -> tuple[Variable, Variable] | None:
    indices = list(computation.indices())
    pairs = itertools.chain(
        itertools.permutations(computation.parallel_axes, 2),
        itertools.pairwise(computation.reduction_axes)
        if computation.is_ordered
        else itertools.permutations(computation.reduction_axes, 2),
    )
    for outer, inner in pairs:
        if isinstance(inner, LiveAxis) or (isinstance(outer, LiveAxis) and outer.start.high):
            continue
        if all(i.terms.get(outer, 0) == i.terms.get(inner, 0) * inner.extent for i in indices):
            return outer, inner
    return None
