"""Layouts as a choice: candidates that store some values in another order of their axes."""

import copy
from collections.abc import Sequence

from zyxc.graph.node import Node
from zyxc.plan.fusion.candidates import Candidate, KernelFactory, find_candidates
from zyxc.plan.fusion.values import Values


def with_other_layouts(
    values: Values, kernels: KernelFactory, candidates: Sequence[Candidate]
) -> list[Candidate]:
    """Add those for the layouts in which no contraction's innermost axis is short of a vector.

    An image of three channels is such a case. Extraction keeps each value in one layout.
    """
    other = copy.copy(values)
    other.layouts = values.layouts_filling(kernels.lanes)
    differing = {value for value, own in other.layouts.items() if own != values.layouts[value]}

    def differs(candidate: Candidate) -> bool:
        return not differing.isdisjoint((*candidate.inputs, *candidate.outputs))

    if not any(map(differs, candidates)):
        return list(candidates)
    known: dict[Node, list[Candidate]] = {}
    for each in (each for each in candidates if not (each.is_tiled or each.pattern)):
        known.setdefault(each.outputs[0], []).append(each)
    same = {root: found for root, found in known.items() if not any(map(differs, found))}
    found = find_candidates(other, kernels, known=same)
    # Other layouts may cut regions at values that no candidate has stored so far.
    added = [x for x in found if differs(x) or not (x.is_tiled or x.outputs[0] in known)]
    for each in added:
        each.is_greedy, each.has_other_layouts = False, True
    return sorted([*candidates, *added], key=lambda each: each.position)
