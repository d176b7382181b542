"""Choosing a computation's axes so that its indices are as plain as they can be."""

import itertools

from zyxc.kernel.computation import Computation, Lookup
from zyxc.kernel.index import ZERO, Index, Quotient, Remainder, Variable


def simplify_axes(computation: Computation) -> Computation:
    """Split axes to get rid of divisions, then merge those that every index walks as one."""
    while split := _find_split(computation):
        axis, inner_extent = split
        outer = Variable(axis.name, axis.extent // inner_extent)
        inner = Variable(axis.name, inner_extent)
        values = {axis: outer.index * inner_extent + inner.index}
        computation = _replaced(computation, {axis: [outer, inner]}, values)
    while pair := _find_merge(computation):
        outer, inner = pair
        merged = Variable(inner.name, outer.extent * inner.extent)
        values = {outer: ZERO, inner: merged.index}
        computation = _replaced(computation, {outer: [], inner: [merged]}, values)
    return computation


def _replaced(
    computation: Computation, axes: dict[Variable, list[Variable]], values: dict[Variable, Index]
) -> Computation:
    kept, reduced = (
        [new for old in group for new in axes.get(old, [old])]
        for group in (computation.kept, computation.reduced)
    )
    return computation.rewritten(kept, reduced, values)


def _find_split(computation: Computation) -> tuple[Variable, int] | None:
    """An axis that some index divides evenly, and the steps along it that make one quotient."""
    atoms = (atom for index in computation.indices() for atom in index.terms)
    for division in (atom for atom in atoms if isinstance(atom, Quotient | Remainder)):
        for axis, weight in division.operand.terms.items():
            if not isinstance(axis, Variable) or isinstance(axis, Lookup):
                continue
            period, misfit = divmod(division.divisor, abs(weight))
            if not misfit and 1 < period < axis.extent and axis.extent % period == 0:
                return axis, period
    return None


def _find_merge(computation: Computation) -> tuple[Variable, Variable] | None:
    indices = list(computation.indices())
    pairs = itertools.chain(
        itertools.permutations(computation.kept, 2),
        itertools.pairwise(computation.reduced)
        if computation.is_ordered
        else itertools.permutations(computation.reduced, 2),
    )
    for outer, inner in pairs:
        if all(i.terms.get(outer, 0) == i.terms.get(inner, 0) * inner.extent for i in indices):
            return outer, inner
    return None
