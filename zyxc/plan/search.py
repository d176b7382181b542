"""Finding a plan: saturate, list the candidates, and let measurement and extraction take turns."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from zyxc.autotune_db import Search
from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Backend
from zyxc.graph.program import Program
from zyxc.kernel.listing import listing
from zyxc.plan.accounting import account_of
from zyxc.plan.assembly import assemble
from zyxc.plan.candidates import Candidate
from zyxc.plan.choices import Choices
from zyxc.plan.contest import Contest
from zyxc.plan.costs import Costs, Hopes
from zyxc.plan.entrants import Entrant, entrants_for
from zyxc.plan.exploration import Exploration
from zyxc.plan.options import Options
from zyxc.plan.plan import Plan, PlannedKernel
from zyxc.plan.precedents import Precedents
from zyxc.plan.recall import outcome_of, recalled, times_of
from zyxc.plan.registry import Registered
from zyxc.plan.store import Stored, effort_of
from zyxc.plan.verdicts import Verdicts, why_left_out
from zyxc.settings import Debug
from zyxc.tune import progress
from zyxc.tune.tunable import Generated, Tunable
from zyxc.tune.tuner import Tuner

DEFAULT_BUDGET = 10.0
_SLICE_SECONDS = 1.5
_MEASURING_ROUNDS = 4
_RACING_SHARE, _LONGEST_RACING = 0.2, 30.0
# A long search extracts again this often, but spends at most this share of its time on that.
_REVIEW_SECONDS, _REVIEW_SHARE = 8.0, 0.1
_EXPLORING_SHARE = 0.6  # of the budget
# An unmeasured kernel gets the benefit of the doubt while there is time to measure it.
_HOPEFUL, _WARY = 0.85, 1.1
_OUTCLASSED = 2.0  # times a plan with patterns, for one without not to be worth timing


def search(
    program: Program,
    options: Options,
    backend: Backend,
    patterns: Sequence[Registered],
    precedents: Precedents,
    earlier: Sequence[Search],
) -> Stored:
    """The plan of the first `earlier` search that fits is used as it is, if that was thorough."""
    with Tuner(backend, options.settings) as tuner:
        return _Search(program, options, backend, tuner, patterns, precedents).run(earlier)


class _Draft(NamedTuple):
    """Candidates that compute the program, and the choices that they come from."""

    choices: Choices
    chosen: tuple[Candidate, ...]


class _Times(NamedTuple):
    """Of whole plans, in a race."""

    chosen: float
    greedy: float | None


class _Search:
    def __init__(
        self,
        program: Program,
        options: Options,
        backend: Backend,
        tuner: Tuner,
        patterns: Sequence[Registered],
        precedents: Precedents,
    ) -> None:
        self._precedents = precedents
        self._options = options
        self._backend = backend
        self._tuner = tuner
        self._patterns = patterns
        self._costs = Costs(tuner)
        sought = [e.pattern for e in patterns if not why_left_out(e, backend.name, options.disable)]
        self._explored = explored = Exploration(program, options.disable, sought)
        values = explored.values()
        self._choices = Choices.generated(explored.problem(values, backend))
        self._budget = DEFAULT_BUDGET if options.tune is None else options.tune
        self._began = time.monotonic()
        self._greedy = _Draft(self._choices, tuple(self._choices.extraction.greedy()))
        self._modelled = self._extract(1.0)
        entrants = entrants_for(explored.alternatives.matches, patterns, values, backend)
        self._contest = Contest(entrants, self._modelled.chosen, self._costs, tuner)
        self._offers = {entrant.offer.key for entrant in entrants if entrant.offer}
        self._effort = effort_of(options)

    def run(self, earlier: Sequence[Search]) -> Stored:
        known = next(filter(None, map(self._recalled, earlier)), None)
        if known is None:
            return self._searched([])
        search, draft = known
        if self._options.is_offline:
            self._effort += search.effort
        if search.effort < self._effort:
            return self._searched([draft])
        self._effort, outcome = search.effort, search.outcome
        if outcome.seconds is not None and outcome.times == times_of(draft.chosen, self._costs):
            return self._finished(draft, _Times(outcome.seconds, outcome.greedy_seconds), search)
        return self._finished(draft, None, search)

    def _recalled(self, search: Search) -> tuple[Search, _Draft] | None:
        offers = search.outcome.offers
        if offers.keys() != self._offers:
            return None
        admitted = [e for e in self._contest.entrants if e.offer and offers[e.offer.key]]
        choices = self._with_patterns(admitted) if admitted else self._choices
        chosen = recalled(search.outcome, choices, self._costs)
        return None if chosen is None else (search, _Draft(choices, chosen))

    def _searched(self, champions: Sequence[_Draft]) -> Stored:
        greedy, modelled = self._greedy, self._modelled
        first = self._extract(1.0) if self._admit_patterns() else modelled
        rivals = [] if self._choices.forced else [modelled, greedy]
        if not self._budget:
            return self._finished(min([first, *rivals[:1]], key=self._estimate), None)
        self._measure(first)
        if first is not modelled:
            rivals = [r for r in rivals if self._total(r) < _OUTCLASSED * self._total(first)]
        for rival in rivals:
            self._measure(rival)
        chosen = self._tune(self._settle())
        # Times of different kernels carry the machine's drift, so the model's choice runs too.
        drafts = (chosen, *champions, first, *rivals)
        finalists = list({draft.chosen: draft for draft in drafts}.values())
        finalists = [draft for draft in finalists if math.isfinite(self._total(draft))] or [chosen]
        self._show("timing whole plans", chosen)
        executables = [self._assembled(draft)[0] for draft in finalists]
        self._backend.compile(code for executable in executables for code in executable.codes)
        times = dict(zip(finalists, self._raced(executables), strict=True))
        best = min(times, key=times.__getitem__)
        was_timed = math.isfinite(times[best])
        return self._finished(best, _Times(times[best], times.get(greedy)) if was_timed else None)

    def _raced(self, executables: Sequence[Executable]) -> list[float]:
        """The longer the search was, the more races it is worth, each in fresh memory."""
        began = time.monotonic()
        deadline = began + min(_RACING_SHARE * (began - self._began), _LONGEST_RACING)
        races = [self._tuner.race(executables)]
        while len(executables) > 1 and time.monotonic() < deadline:
            races.append(self._tuner.race(executables))
        return list(map(statistics.geometric_mean, zip(*races, strict=True)))

    def _admit_patterns(self) -> bool:
        """Add the patterns' kernels that stand a chance. The rest leave no trace on the layouts."""
        stop_early = self._options.tune is None
        contenders = self._contest.contenders(self._began, self._budget, stop_early)
        if contenders:
            self._choices = self._with_patterns(contenders)
        return bool(contenders)

    def _with_patterns(self, entrants: Sequence[Entrant]) -> Choices:
        sites = [site for entrant in entrants for site in entrant.sites]
        values = self._explored.values(v for site in sites for v in (*site.inputs, *site.outputs))
        return self._choices.with_patterns(entrants, values)

    @property
    def _deadline(self) -> float:
        return self._began + self._budget

    def _extract(self, trust: float) -> _Draft:
        return _Draft(self._choices, tuple(self._choices.best(self._costs, trust)))

    def _total(self, draft: _Draft) -> float:
        return sum(self._costs.of_candidate(c).seconds for c in draft.chosen if not c.is_steady)

    def _estimate(self, draft: _Draft) -> float:
        """Like `_total`, with the model corrected by whatever is on record."""
        return sum(self._costs.table([c for c in draft.chosen if not c.is_steady]).values())

    def _uses(self, draft: _Draft) -> list[tuple[Tunable, int]]:
        """The kernels that each replay runs and how often, the costliest first."""
        counts = collections.Counter(c.kernel for c in draft.chosen if c.kernel and not c.is_steady)
        return sorted(counts.items(), key=lambda use: -use[1] * self._costs.of(use[0]).seconds)

    def _measure(self, draft: _Draft) -> bool:
        """Time those of the plan's kernels that have no record. Returns whether there were any."""
        unmeasured = [
            kernel for kernel, _ in self._uses(draft) if not self._costs.of(kernel).measured
        ]
        if unmeasured:
            self._show("measuring", draft)
            self._tuner.measure(unmeasured, self._deadline)
            self._costs.forget(unmeasured)
        return bool(unmeasured)

    def _settle(self) -> _Draft:
        """Extract, and measure what that picks, until it picks nothing new."""
        for _ in range(_MEASURING_ROUNDS):
            if time.monotonic() > self._deadline:
                break
            if not self._measure(chosen := self._extract(_HOPEFUL)):
                return chosen
        return self._extract(_WARY)

    def _tune(self, chosen: _Draft) -> _Draft:
        stop_early, is_promising = self._options.tune is None, True
        review_at = time.monotonic() + _REVIEW_SECONDS
        while is_promising and (now := time.monotonic()) < self._deadline:
            if now > review_at:
                chosen = self._reviewed(now)
                began, now = now, time.monotonic()
                review_at = now + max(_REVIEW_SECONDS, (now - began) / _REVIEW_SHARE)
            self._show("tuning", chosen)
            uses, before = self._uses(chosen), self._tuner.trials
            until = min(self._deadline, now + _SLICE_SECONDS)
            is_promising = self._tuner.search(uses, until, stop_early=stop_early)
            self._costs.forget(kernel for kernel, _ in uses)
            if not is_promising and self._tuner.trials == before:
                break
        return self._settle() if self._tuner.trials else chosen

    def _reviewed(self, now: float) -> _Draft:
        """Extract again. At first, kernels with few trials get the benefit of the doubt."""
        if now > self._began + _EXPLORING_SHARE * self._budget:
            return self._settle()
        hopeful = _Draft(self._choices, tuple(self._choices.best(Hopes(self._tuner), _HOPEFUL)))
        self._measure(hopeful)
        return hopeful if math.isfinite(self._total(hopeful)) else self._settle()

    def _show(self, stage: str, draft: _Draft) -> None:
        elapsed, trials = time.monotonic() - self._began, self._tuner.trials
        seconds, gains = self._total(draft), self._tuner.gains
        progress.report(progress.Progress(stage, trials, elapsed, self._budget, seconds, gains))

    def _assembled(self, draft: _Draft) -> tuple[Executable, list[Candidate]]:
        return assemble(draft.choices.problem, draft.chosen, self._costs.routine)

    def _finished(
        self, draft: _Draft, timed: _Times | None, source: Search | None = None
    ) -> Stored:
        """`source` is the search on record that chose `draft`, if this one did not."""
        seconds, greedy = timed or (self._estimate(draft), self._estimate(self._greedy))
        verdicts = Verdicts(self._contest, draft.chosen)
        executable, kernels = self._assembled(draft)
        candidates, fallback = draft.choices.candidates, draft.choices.extraction.fallback
        nodes, alternatives = self._explored.nodes, self._explored.alternatives
        account = account_of(nodes, alternatives, candidates, kernels, self._costs, executable)
        distinct = len({candidate.kernel for candidate in candidates})
        notes = [
            f"E-graph: {alternatives.report}.",
            f"Extraction chose among {len(candidates)} candidates, {distinct} distinct.",
            *([f"Fallback: {fallback}."] if fallback else []),
            *verdicts.lines(self._patterns, self._backend.name, self._options.disable),
        ]
        effort = self._effort if verdicts.are_final else -1.0
        if source is None:
            times = timed or (None, None)
            outcome = outcome_of(draft.chosen, draft.choices, self._offers, self._costs, *times)
            source = self._precedents.concluded(effort, outcome)
        else:
            notes.append("The kernels are those that a search on record chose.")
        plan = Plan(
            device=self._backend.device,
            kernels=tuple(self._planned(c) for c in kernels if not c.is_steady),
            setup=tuple(self._planned(c) for c in kernels if c.is_steady),
            peak_bytes=executable.peak_bytes,
            seconds=seconds,
            greedy_seconds=greedy,
            measured=timed is not None,
            notes=tuple(notes),
            trials=self._tuner.trials,
            basis=self._precedents.basis(source, kernels, self._costs),
            account=account.text(),
            runner=functools.partial(self._backend.load, executable),
            executable=executable,
        )
        return Stored(plan, executable, effort, verdicts.sightings(), verdicts.warnings())

    def _planned(self, candidate: Candidate) -> PlannedKernel:
        kernel, planned = candidate.kernel, self._costs.planned(candidate, self._backend.device)
        if isinstance(kernel, Generated):
            loops = functools.partial(kernel.generator.kernel, planned.schedule)
            self._options.settings.trace(
                Debug.LOOPS, lambda: f"# {planned.name}\n{listing(loops())}"
            )
        offer = next((e.offer for e in self._contest.entrants if e.offer is kernel), None)
        if offer is None:
            return planned
        return dataclasses.replace(planned, schedule=offer.shown(planned.schedule))
