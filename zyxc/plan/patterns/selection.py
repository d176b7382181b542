"""Selecting pattern kernels, by checking them and timing them against generated kernels."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from zyxc.graph.node import Node
from zyxc.graph.program import Program
from zyxc.plan.extract.costs import Cost, Costs
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.patterns.matches import PatternMatch
from zyxc.tune.tunable import Tunable
from zyxc.tune.tuner import Tuner

# Shares of the tuning budget. Users' patterns get more, since their authors want to see a time.
_USER_SHARE, _BUILT_IN_SHARE = 0.7, 0.05
_QUICK_SHARE = 0.03  # for built-in patterns in the default search
_MIN_PLAN_SHARE = 0.02  # A built-in pattern is tried only if it replaces this much of the time.
_MAX_ESTIMATE_RATIO = 1.5  # A pattern whose estimate is this much slower is not tried.
_CLOSE_RATIO = 2.0  # Generated kernels within this factor of a pattern's are tuned as well.


class PatternSelection:
    """Picks the matches that could improve `plan`, which has generated kernels only."""

    def __init__(
        self,
        matches: Iterable[PatternMatch],
        plan: Sequence[Candidate],
        costs: Costs,
        tuner: Tuner,
        generate: Callable[[Program], Sequence[Candidate]],
    ) -> None:
        """`generate` plans a program with generated kernels only."""
        self._generate = functools.cache(generate)
        self.matches = list(matches)
        self.costs = costs
        self.tuner = tuner
        self._plan = plan
        self._kernels = {each: each.kernel for each in self.matches if each.kernel}
        covering: dict[Node, list[Candidate]] = {}
        for candidate in plan if self._kernels else ():
            for value in (*candidate.covers, *candidate.outputs):
                covering.setdefault(value, []).append(candidate)
        self._replaced = {
            match: [
                list(dict.fromkeys(c for value in site.replaced for c in covering.get(value, ())))
                for site in match.sites
            ]
            for match in self._kernels
        }

    def pattern_cost(self, match: PatternMatch) -> Cost:
        return self.costs.of(self._kernels[match])

    def generated_cost(self, match: PatternMatch) -> Cost:
        """Of generated code for the same subgraph, with nothing else fused into it."""
        kernels = [each for each in self._same_work(match) if not each.is_invariant]
        is_measured = all(self.costs.of_candidate(each).measured for each in kernels)
        return Cost({}, self.costs.per_replay(kernels), is_measured)

    def _same_work(self, match: PatternMatch) -> Sequence[Candidate]:
        """A plan for the outputs that a site uses. It may prepack the site's invariant inputs."""
        site = min(match.sites, key=lambda each: (each.is_invariant, -len(each.outputs)))
        program = self._kernels[match].fused_op.program
        outputs = tuple(program.outputs[at] for at in site.positions)
        invariant = () if site.is_invariant else site.invariant_inputs
        own = replace(program, outputs=outputs, checks=(), invariant=invariant, live=())
        return self._generate(own)

    def overlapped_cost(self, match: PatternMatch) -> Cost:
        """Of the plan's kernels at the slowest site. They may do more, so this bounds the gain."""
        sites = [list(map(self.costs.of_candidate, site)) for site in self._replaced[match]]
        slowest = max(sites, key=lambda costs: sum(cost.seconds for cost in costs))
        return Cost({}, sum(c.seconds for c in slowest), all(c.measured for c in slowest))

    def select(self, began: float, budget: float, stop_early: bool) -> list[PatternMatch]:
        """The matches that are forced or faster. A user's kernel must also pass its check."""
        if budget and self._kernels:
            self._benchmark(began, budget, stop_early)
        unchecked = [each for each in self._kernels if not self._may_run(each)]
        wanted = [each for each in unchecked if each.entry.is_forced or self._is_faster(each)]
        self._measure([self._kernels[each] for each in wanted], math.inf)
        return [
            each
            for each in self._kernels
            if self._may_run(each) and (each.entry.is_forced or self._is_faster(each))
        ]

    def _may_run(self, match: PatternMatch) -> bool:
        cost = self.pattern_cost(match)
        return cost.measured or (match.entry.is_built_in and math.isfinite(cost.seconds))

    def _is_faster(self, match: PatternMatch, by: float = 1.0) -> bool:
        if not self._replaced_seconds(match) > 0:
            return False
        return self.pattern_cost(match).seconds < by * self.overlapped_cost(match).seconds

    def _replaced_seconds(self, match: PatternMatch) -> float:
        """The seconds per replay of the generated kernels that `match` would replace."""
        replaced = {candidate for site in self._replaced[match] for candidate in site}
        return self.costs.per_replay(replaced)

    def _is_promising(self, match: PatternMatch, total: float) -> bool:
        kernel = self._kernels[match]
        if match.entry.is_forced:
            return True
        min_share = _MIN_PLAN_SHARE if match.entry.is_built_in else 0
        if self._replaced_seconds(match) <= min_share * total:
            return False
        return kernel.estimated_seconds is None or self._is_faster(match, _MAX_ESTIMATE_RATIO)

    def _benchmark(self, began: float, budget: float, stop_early: bool) -> None:
        total = self.costs.per_replay(self._plan)
        promising = [each for each in self._kernels if self._is_promising(each, total)]
        promising.sort(key=self._replaced_seconds, reverse=True)
        user_defined = [each for each in promising if not each.entry.is_built_in]
        # However short the budget, each of the user's patterns is timed where it matters most.
        self._time({each.entry: each for each in reversed(user_defined)}.values(), math.inf)
        deadline = began + _USER_SHARE * budget
        self._time(user_defined, deadline)
        self._search([[self._kernels[each]] for each in user_defined], deadline, stop_early)
        built_in = [each for each in promising if each.entry.is_built_in]
        share = _QUICK_SHARE if stop_early else _BUILT_IN_SHARE
        self._time(built_in, min(began + budget, time.monotonic() + share * budget))
        close = [
            each
            for each in user_defined
            if self._is_faster(each) and not self._is_faster(each, 1 / _CLOSE_RATIO)
            if not each.entry.is_forced
        ]
        self._search(list(map(self._rivals, close)), deadline, stop_early=True)

    def _rivals(self, match: PatternMatch) -> list[Tunable]:
        """The kernels that it would replace, and those that a user's pattern is shown against."""
        replaced = [candidate for site in self._replaced[match] for candidate in site]
        replaced += () if match.entry.is_built_in else self._same_work(match)
        return list(dict.fromkeys(c.kernel for c in replaced if c.kernel and not c.is_invariant))

    def _time(self, matches: Iterable[PatternMatch], deadline: float) -> None:
        kernels = [k for m in matches for k in (self._kernels[m], *self._rivals(m))]
        self._measure(kernels, deadline)

    def _measure(self, kernels: Sequence[Tunable], deadline: float) -> None:
        self.tuner.measure(kernels, deadline)
        self.costs.invalidate(kernels)

    def _search(self, groups: list[list[Tunable]], deadline: float, stop_early: bool) -> None:
        """Tune each group in turn, for an equal part of the remaining time."""
        groups = [group for group in groups if any(kernel.space for kernel in group)]
        for done, group in enumerate(groups):
            now = time.monotonic()
            until = now + (deadline - now) / (len(groups) - done)
            self.tuner.search([(kernel, 1) for kernel in group], until, stop_early=stop_early)
            self.costs.invalidate(group)
