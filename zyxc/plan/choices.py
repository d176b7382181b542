"""The candidates under one choice of layouts, with or without the patterns' kernels."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Sequence

from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.plan.assembly import Problem
from zyxc.plan.candidates import Candidate, find_candidates
from zyxc.plan.costs import Costs
from zyxc.plan.entrants import Entrant, Site
from zyxc.plan.extraction import Extraction
from zyxc.plan.values import Values

SOLVER_SECONDS = 5.0
# Forcing goes through the costs, so that there is a plan even where forced matches conflict.
_FORCED_DISCOUNT = 1e-6
_AVOIDANCE_PENALTY = 10.0  # times the cost of a whole plan


class Choices:
    def __init__(
        self, problem: Problem, candidates: Sequence[Candidate], forced: dict[Candidate, Site]
    ) -> None:
        self.problem = problem
        self.candidates = candidates
        self.extraction = Extraction(problem.values, candidates)
        self.forced = forced
        sites_at = {value: site for site in forced.values() for value in (*site.ends, *site.useful)}
        self._avoiding = [
            candidate
            for candidate in (candidates if forced else ())
            if candidate not in forced
            and any(
                value in sites_at and sites_at[value].is_avoided_by(candidate)
                for value in (*candidate.covers, *candidate.outputs)
            )
        ]

    @classmethod
    def generated(cls, problem: Problem) -> Choices:
        return cls(problem, find_candidates(problem.values, problem.kernels), {})

    def with_patterns(self, entrants: Sequence[Entrant], values: Values) -> Choices:
        """`values` are this program's again, with the patterns' arguments laid out row-major."""
        sites = {_candidate(each, site): (each, site) for each in entrants for site in each.sites}
        # A consumer always takes in a cheap producer, so regions are grown again to stop at these.
        stored = {value for _, site in sites.values() for value in (*site.useful, *site.ends)}
        cut = copy.copy(values)
        cut.fusible = {edge for edge in values.fusible if edge[0] not in stored}
        before = self.problem.values.layouts
        known: dict[Node, list[Candidate]] = {}
        changed, crossing = set(), []
        for each in self.candidates:
            known.setdefault(root := each.outputs[0], []).append(each)
            if any(values.layouts[v] != before[v] for v in (*each.inputs, *each.outputs)):
                changed.add(root)
            elif any(member in stored and member is not root for member in each.members):
                changed.add(root)
                crossing.append(dataclasses.replace(each, is_greedy=False))
        known = {root: found for root, found in known.items() if root not in changed}
        candidates = find_candidates(cut, self.problem.kernels, [*sites, *crossing], known)
        for candidate, (_, site) in sites.items():
            outputs = (v if v in site.useful else build.alias(v) for v in site.outputs)
            candidate.outputs = tuple(outputs)
        return Choices(
            dataclasses.replace(self.problem, values=values),
            candidates,
            {c: site for c, (entrant, site) in sites.items() if entrant.entry.is_forced},
        )

    def best(self, costs: Costs, trust: float) -> list[Candidate]:
        table = costs.table(self.candidates, trust)
        if self.forced:
            whole = sum(filter(math.isfinite, map(table.__getitem__, self.extraction.greedy())))
            table |= {c: _FORCED_DISCOUNT * table[c] for c in self.forced}
            table |= {c: table[c] + _AVOIDANCE_PENALTY * whole for c in self._avoiding}
        return self.extraction.best(table, SOLVER_SECONDS)


def _candidate(entrant: Entrant, site: Site) -> Candidate:
    return Candidate(
        site.inputs,
        site.outputs,
        site.members,
        entrant.offer,
        is_steady=site.is_steady,
        covers=site.members,
        pattern=entrant.entry.name,
    )
