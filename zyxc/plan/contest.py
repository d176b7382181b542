"""Checking and timing the patterns' kernels against the generated ones for the same work."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence

from zyxc.graph.node import Node
from zyxc.plan.candidates import Candidate
from zyxc.plan.costs import Cost, Costs
from zyxc.plan.entrants import Entrant
from zyxc.tune.tunable import Tunable
from zyxc.tune.tuner import Tuner

# Shares of the budget. A user who wrote a kernel wants to know how it does.
_FOR_USERS, _FOR_BUILT_INS = 0.7, 0.3
_LEAST_SHARE = 0.02  # of the plan's time, for a built-in pattern to be worth a trial
_HOPELESS = 1.5  # times the generated kernels, for an estimate
_WITHIN_REACH = 2.0  # times a pattern's kernel, for tuning to give generated ones a chance


class Contest:
    """Picks the entrants that could improve `plan`, which has generated kernels only."""

    def __init__(
        self, entrants: Iterable[Entrant], plan: Sequence[Candidate], costs: Costs, tuner: Tuner
    ) -> None:
        self.entrants = list(entrants)
        self.costs = costs
        self.tuner = tuner
        self._plan = plan
        self._offers = {each: each.offer for each in self.entrants if each.offer}
        covering: dict[Node, list[Candidate]] = {}
        for candidate in plan if self._offers else ():
            for value in (*candidate.covers, *candidate.outputs):
                covering.setdefault(value, []).append(candidate)
        self._rivals = {
            entrant: [
                list(dict.fromkeys(c for value in site.work for c in covering.get(value, ())))
                for site in entrant.sites
            ]
            for entrant in self._offers
        }

    def own(self, entrant: Entrant) -> Cost:
        return self.costs.of(self._offers[entrant])

    def generated(self, entrant: Entrant) -> Cost:
        """At the site where they take longest. They may do other work too, so no gain is more."""
        sites = [list(map(self.costs.of_candidate, site)) for site in self._rivals[entrant]]
        slowest = max(sites, key=lambda costs: sum(cost.seconds for cost in costs))
        return Cost({}, sum(c.seconds for c in slowest), all(c.measured for c in slowest))

    def contenders(self, began: float, budget: float, stop_early: bool) -> list[Entrant]:
        """Those that are forced or faster. A user's kernel among them has passed its check."""
        if budget and self._offers:
            self._audition(began, budget, stop_early)
        unchecked = [each for each in self._offers if not self._may_run(each)]
        wanted = [each for each in unchecked if each.entry.is_forced or self._is_faster(each)]
        self._measure([self._offers[each] for each in wanted], math.inf)
        return [
            each
            for each in self._offers
            if self._may_run(each) and (each.entry.is_forced or self._is_faster(each))
        ]

    def _may_run(self, entrant: Entrant) -> bool:
        cost = self.own(entrant)
        return cost.measured or (entrant.entry.is_built_in and math.isfinite(cost.seconds))

    def _is_faster(self, entrant: Entrant, by: float = 1.0) -> bool:
        is_repeated = self._stake(entrant) > 0
        return is_repeated and self.own(entrant).seconds < by * self.generated(entrant).seconds

    def _stake(self, entrant: Entrant) -> float:
        """The seconds of each replay that go to the entrant's work."""
        rivals = {rival for site in self._rivals[entrant] for rival in site}
        return sum(self.costs.of_candidate(c).seconds for c in rivals if not c.is_steady)

    def _has_hope(self, entrant: Entrant, total: float) -> bool:
        offer = self._offers[entrant]
        if entrant.entry.is_forced:
            return True
        if self._stake(entrant) <= entrant.entry.is_built_in * _LEAST_SHARE * total:
            return False
        return offer.estimated_seconds is None or self._is_faster(entrant, _HOPELESS)

    def _audition(self, began: float, budget: float, stop_early: bool) -> None:
        total = sum(self.costs.of_candidate(c).seconds for c in self._plan if not c.is_steady)
        hopeful = [each for each in self._offers if self._has_hope(each, total)]
        hopeful.sort(key=self._stake, reverse=True)
        users = [each for each in hopeful if not each.entry.is_built_in]
        # However short the budget, each of the user's patterns is timed where it matters most.
        self._time({each.entry: each for each in reversed(users)}.values(), math.inf)
        deadline = began + _FOR_USERS * budget
        self._time(users, deadline)
        self._search([[self._offers[each]] for each in users], deadline, stop_early)
        built_in = [each for each in hopeful if each.entry.is_built_in]
        self._time(built_in, min(began + budget, time.monotonic() + _FOR_BUILT_INS * budget))
        close = [
            each
            for each in users
            if self._is_faster(each) and not self._is_faster(each, 1 / _WITHIN_REACH)
            if not each.entry.is_forced
        ]
        self._search(list(map(self._rival_kernels, close)), deadline, stop_early=True)

    def _rival_kernels(self, entrant: Entrant) -> list[Tunable]:
        rivals = (rival for site in self._rivals[entrant] for rival in site)
        return list(dict.fromkeys(c.kernel for c in rivals if c.kernel and not c.is_steady))

    def _time(self, entrants: Iterable[Entrant], deadline: float) -> None:
        kernels = [k for e in entrants for k in (self._offers[e], *self._rival_kernels(e))]
        self._measure(kernels, deadline)

    def _measure(self, kernels: Sequence[Tunable], deadline: float) -> None:
        self.tuner.measure(kernels, deadline)
        self.costs.forget(kernels)

    def _search(self, groups: list[list[Tunable]], deadline: float, stop_early: bool) -> None:
        """Each group in turn, in an equal part of the time that is left."""
        groups = [group for group in groups if any(kernel.space for kernel in group)]
        for done, group in enumerate(groups):
            now = time.monotonic()
            until = now + (deadline - now) / (len(groups) - done)
            self.tuner.search([(kernel, 1) for kernel in group], until, stop_early=stop_early)
            self.costs.forget(group)
