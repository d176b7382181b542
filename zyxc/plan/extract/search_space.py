"""The search space of extraction: the candidates for one choice of patterns."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence

from zyxc.graph import build
from zyxc.graph.node import Node, constant
from zyxc.plan.extract.costs import Costs
from zyxc.plan.extract.integer_program import Extraction
from zyxc.plan.fusion.candidates import Candidate, find_candidates
from zyxc.plan.fusion.layouts import with_other_layouts
from zyxc.plan.fusion.saturated import Problem
from zyxc.plan.fusion.values import Values
from zyxc.plan.patterns.matches import MatchSite, PatternMatch
from zyxc.tune.verify.checker import argument_types

# Forcing goes through the costs, so that there is a plan even where forced matches conflict.
_FORCED_DISCOUNT = 1e-6
_BYPASS_PENALTY = 10.0  # times the cost of a whole plan


class SearchSpace:
    def __init__(
        self, problem: Problem, candidates: Sequence[Candidate], forced: dict[Candidate, MatchSite]
    ) -> None:
        self.problem = problem
        self.candidates = candidates
        for candidate in candidates:
            candidate.runs = problem.saturated.runs(candidate.position)
        self.extraction = Extraction(problem.values, candidates)
        self.forced = forced
        sites_at = {
            v: site
            for site in forced.values()
            for v in (*site.exits, *site.path, *site.usable_outputs)
        }
        self._bypassing = [
            candidate
            for candidate in (candidates if forced else ())
            if candidate not in forced
            and any(
                value in sites_at and sites_at[value].is_bypassed_by(candidate)
                for value in (*candidate.covers, *candidate.outputs)
            )
        ]

    @classmethod
    def generated(cls, problem: Problem) -> SearchSpace:
        candidates = find_candidates(problem.values, problem.kernels)
        return cls(problem, with_other_layouts(problem.values, problem.kernels, candidates), {})

    def with_patterns(self, matches: Sequence[PatternMatch], values: Values) -> SearchSpace:
        """Add pattern kernels. In `values`, the patterns' arguments must be laid out row-major."""
        sites = {_candidate(each, site): (each, site) for each in matches for site in each.sites}
        # A cheap producer is always fused, so grow the regions again with a cut at these values.
        stored = {v for _, site in sites.values() for v in (*site.usable_outputs, *site.exits)}
        cut = copy.copy(values)
        cut.fusible = {edge for edge in values.fusible if edge[0] not in stored}
        before = self.problem.values.layouts
        known: dict[Node, list[Candidate]] = {}
        changed, crossing = set(), []
        for each in (
            each for each in self.candidates if not (each.is_tiled or each.has_other_layouts)
        ):
            known.setdefault(root := each.outputs[0], []).append(each)
            if any(values.layouts[v] != before[v] for v in (*each.inputs, *each.outputs)):
                changed.add(root)
            elif any(member in stored and member is not root for member in each.members):
                changed.add(root)
                crossing.append(dataclasses.replace(each, is_greedy=False))
        known = {root: found for root, found in known.items() if root not in changed}
        candidates = find_candidates(cut, self.problem.kernels, [*sites, *crossing], known)
        candidates = with_other_layouts(cut, self.problem.kernels, candidates)
        for candidate, (match, site) in sites.items():
            candidate.outputs = _stored_outputs(match, site)
        return SearchSpace(
            dataclasses.replace(self.problem, values=values),
            candidates,
            {c: site for c, (match, site) in sites.items() if match.entry.is_forced},
        )

    def best(
        self, costs: Costs, bias: float, penalty: Callable[[Candidate], float] | None = None
    ) -> list[Candidate]:
        """`penalty` adds to each candidate's seconds."""
        table = costs.table(self.candidates, bias)
        if penalty:
            table = {candidate: cost + penalty(candidate) for candidate, cost in table.items()}
        return self.cheapest(table)

    def cheapest(self, table: dict[Candidate, float]) -> list[Candidate]:
        if self.forced:
            both = (*self.extraction.greedy(), *self.forced)
            whole = sum(filter(math.isfinite, map(table.__getitem__, both)))
            table |= {c: _FORCED_DISCOUNT * table[c] for c in self.forced}
            table |= {c: table[c] + _BYPASS_PENALTY * whole for c in self._bypassing}
        return self.extraction.best(table)


def _stored_outputs(match: PatternMatch, site: MatchSite) -> tuple[Node, ...]:
    """A value for each output of the kernel. Those that the plan cannot use are read by nothing."""
    assert match.kernel
    _, types = argument_types(match.kernel.fused_op)
    outputs = [build.alias(constant(0, *each)) for each in types]
    for at, value in zip(site.positions, site.outputs, strict=True):
        outputs[at] = value if value in site.usable_outputs else build.alias(value)
    return tuple(outputs)


def _candidate(match: PatternMatch, site: MatchSite) -> Candidate:
    return Candidate(
        site.inputs,
        site.outputs,
        site.members,
        match.kernel,
        is_invariant=site.is_invariant,
        covers=site.members,
        pattern=match.entry.name,
    )
