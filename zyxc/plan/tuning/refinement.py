"""Spending a tuning budget on a plan: measure, extract again, tune schedules, and race."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from zyxc.backends.protocol import Backend, CompileError
from zyxc.kernel.template import Schedule
from zyxc.plan.extract.costs import Costs, OptimisticCosts
from zyxc.plan.extract.search_space import SearchSpace
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.tuning import final_race
from zyxc.plan.tuning.finalists import Assembler, Finalist, Solution
from zyxc.plan.tuning.strategies import Strategies
from zyxc.stopwatch import stage
from zyxc.tune import progress
from zyxc.tune.measure.in_plan import Entry, Host
from zyxc.tune.measure.timing import Duration
from zyxc.tune.tunable import Tunable
from zyxc.tune.tuner import Tuner

if TYPE_CHECKING:
    from zyxc.tune.search.optuna_sampler import Sampler

DEFAULT_BUDGET = 10.0
# The default search takes this long, and as long again each time that it has gained this much.
_DEFAULT_SECONDS, _PAYING_GAIN = 1.4, 0.05
_SLICE_SECONDS = 1.5
_MEASURING_ROUNDS = 4
# Shares of the budget: for first checks, for strategies, and after which no more are tried.
_CHECKING_SHARE, _STRATEGY_SHARE, _EXPLORING_SHARE = 0.1, 0.25, 0.7
_MAX_IDLE_STRATEGIES = 6  # in a row that find nothing to try
_RACE_SHARE, _MIN_RACE_SECONDS, _MAX_RACE_SECONDS = 0.08, 0.15, 30.0
_RACE_OVERRUN, _MIN_LONGEST_SECONDS, _MIN_RACE_ROUNDS = 2.5, 0.5, 8  # for slow plans
_RACE_ATTEMPTS = 3
_LAST_CHECKS_SECONDS = 2.0
# Factors on modelled times. Unmeasured kernels are favoured while there is time to measure them.
_OPTIMISTIC, _PESSIMISTIC = 0.9, 1.1
_MIN_SHARE = 0.004  # of a plan's time, for a kernel to be worth a gamble
# A rival is not timed if it is this much slower, unless it is quick anyway.
_MAX_SLOWDOWN, _QUICK_SECONDS = 2.0, 1e-4
_MIN_REPLAYS = 200  # that the budget must have room for, if other kernels are to be timed
_RIVAL_KERNELS, _RIVAL_KERNELS_PER_SECOND = 32, 0.5  # that may be compiled for a rival alone


class Refined(NamedTuple):
    finalist: Finalist
    times: Sequence[final_race.Timed] = ()  # of all the finalists, if they were raced
    was_contended: bool = False


class Refinement:
    def __init__(
        self,
        assembler: Assembler,
        tuner: Tuner,
        backend: Backend,
        space: SearchSpace,
        budget: float | None,
        spent: float,
    ) -> None:
        """With no `budget`, it stops as soon as it does not pay. Patterns have `spent` some."""
        self._assembler, self._costs, self._tuner = assembler, assembler.costs, tuner
        self._backend, self._space, self._is_default = backend, space, budget is None
        # No model says which generator is faster, so the default search has time to find out.
        has_choice = any(each.generator for each in space.candidates)
        usual = DEFAULT_BUDGET if has_choice else _DEFAULT_SECONDS
        self._budget = usual if budget is None else budget
        self._began = time.monotonic() - spent
        self._explored: list[tuple[Solution, Schedule]] = []
        self._is_slow = False  # Each race is then so long that all go to schedules.
        self._unmeasurable: set[Tunable] = set()
        self._exploring_seconds, self._idle_strategies = 0.0, 0

    @property
    def _deadline(self) -> float:
        return self._began + self._budget

    def run(
        self, untuned: Finalist, rivals: Sequence[Solution], earlier: Sequence[Finalist]
    ) -> Refined:
        """`untuned` is the plan of `tune=0`, and `earlier` those of other searches."""
        tuner, start = self._tuner, untuned.solution
        may_race = tuner.may_race([untuned.executable] * 2)
        if may_race:
            self._profile(untuned)
        if tuner.is_contended:
            return Refined(untuned, was_contended=True)
        share = _CHECKING_SHARE if tuner.is_in_plan and self._budget > DEFAULT_BUDGET else 1
        self._measure(start, self._began + share * self._budget)
        rivals = [each for each in rivals if self._is_worth_timing(each, start)]
        # Times from different moments differ by drift, which only a race of whole plans can undo.
        if self._is_default and not may_race and (checked := self._assembler.refreshed(untuned)):
            return Refined(checked)
        self._measure_other_generators(start)
        self._is_slow = tuner.is_in_plan and self._total(start) * _MIN_REPLAYS > self._budget
        chosen = self._tune(self._extract_and_measure(start))
        explored = sorted((each for each, _ in self._explored), key=self._total)[:1]
        finalists = self._finalists(untuned, earlier, [chosen, start, *explored, *rivals])
        self._report("timing whole plans", chosen)
        return self._race(finalists)

    def _profile(self, untuned: Finalist) -> None:
        """A plan is compiled whether or not it is tuned, so that takes none of the budget."""
        began = time.monotonic()
        self._tuner.start()
        with stage("compile"), contextlib.suppress(CompileError):
            self._backend.compile(untuned.executable.codes)
        self._began += time.monotonic() - began
        self._report("measuring", untuned.solution)
        self._tuner.profile(entry := untuned.entry())
        while self._tuner.is_contended and not self._is_default and self._has_time():
            self._tuner.profile(entry)
        self._costs.invalidate(entry.schedules)

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def _total(self, solution: Solution) -> float:
        return self._costs.per_replay(solution.chosen)

    def _is_sound(self, solution: Solution) -> bool:
        return math.isfinite(self._total(solution))

    def _is_worth_timing(self, rival: Solution, start: Solution) -> bool:
        slowest = max(_MAX_SLOWDOWN * start.seconds(self._costs), _QUICK_SECONDS)
        new = len(rival.runs.keys() - start.runs.keys())
        affordable = _RIVAL_KERNELS + _RIVAL_KERNELS_PER_SECOND * self._budget
        slowest = min(slowest, self._budget / _MIN_REPLAYS)
        return rival.seconds(self._costs) < slowest and new <= affordable

    def _uses(self, solution: Solution) -> list[tuple[Tunable, int]]:
        """The kernels that each replay runs and how often, the costliest first."""
        runs = solution.runs.items()
        return sorted(runs, key=lambda use: -use[1] * self._costs.of(use[0]).seconds)

    def _host(self, solution: Solution) -> Host | None:
        def host(schedules: Mapping[Tunable, Schedule]) -> Entry:
            self._costs.invalidate(solution.runs)
            return self._assembler.assemble(solution, schedules).entry()

        return host if self._tuner.is_in_plan and self._is_sound(solution) else None

    def _measure(self, solution: Solution, deadline: float, only_new: bool = False) -> bool:
        """Check and time those of the plan's kernels that have no record. False if none is new."""
        kernels = [
            each for each, _ in self._uses(solution) if not self._costs.fastest_recorded(each)
        ]
        new = [each for each in kernels if not self._costs.of(each).measured]
        if wanted := new if only_new else kernels:
            self._report("measuring", solution)
            self._tuner.measure(wanted, deadline, self._host(solution))
            self._costs.invalidate(wanted)
        if self._tuner.is_in_plan:
            self._unmeasurable.update(x for x in new if not self._costs.of(x).measured)
        return bool(new)

    def _measure_other_generators(self, solution: Solution) -> None:
        """Time each way to write the costliest kernels, and every tiled kernel that they offer."""
        candidates, total = self._space.candidates, self._total(solution)
        if not any(each.generator for each in candidates):
            return
        by_work: dict[object, list[Candidate]] = {}
        for each in candidates:
            by_work.setdefault((each.inputs, each.outputs, each.members), []).append(each)
        seconds = {each: self._costs.per_replay([each]) for each in solution.chosen}
        costliest = sorted(solution.chosen, key=seconds.__getitem__, reverse=True)
        large = (each for each in costliest if seconds[each] > _MIN_SHARE * total)
        others = [
            x for each in large for x in by_work.get((each.inputs, each.outputs, each.members), ())
        ]
        others += (each for each in candidates if each.is_tiled and each.generator)
        kernels = [each.kernel for each in others if each.kernel and not each.pattern]
        self._tuner.measure(kernels, self._began + _EXPLORING_SHARE * self._budget)
        self._costs.invalidate(kernels)

    def _extract(
        self, costs: Costs, bias: float, factor: Callable[[Candidate], float] = lambda _: 1.0
    ) -> Solution:
        """Kernels too small to matter get neither the `factor` nor an optimistic `bias`."""
        space = self._space
        cautious, hopeful = (costs.table(space.candidates, each) for each in (_PESSIMISTIC, bias))
        whole = sum(filter(math.isfinite, map(cautious.__getitem__, space.extraction.greedy())))
        least = _MIN_SHARE * whole if self._tuner.is_in_plan else 0.0
        table = {x: hopeful[x] * factor(x) if own > least else own for x, own in cautious.items()}
        table |= {x: table[x] + whole for x in table if x.kernel in self._unmeasurable}
        return Solution(space, tuple(space.cheapest(table)))

    def _extract_and_measure(self, present: Solution) -> Solution:
        """Extract and measure the chosen kernels, until extraction chooses no unmeasured one."""
        if self._is_slow and self._is_sound(present):
            return present
        until = min(self._deadline, time.monotonic() + _STRATEGY_SHARE * self._budget / 2)
        for _ in range(_MEASURING_ROUNDS):
            if time.monotonic() > (until if self._tuner.is_in_plan else self._deadline):
                break
            chosen = self._extract(self._costs, _OPTIMISTIC)
            if not self._measure(chosen, self._deadline, only_new=True):
                return chosen
        return self._extract(self._costs, _PESSIMISTIC)

    def _tune(self, chosen: Solution) -> Solution:
        before, trials = self._total(chosen), self._tuner.trials
        while self._has_time() or self._extend(before, before := self._total(chosen)):
            if self._should_explore():
                chosen = self._explore(chosen)
                continue
            self._report("tuning", chosen)
            uses, tried, host = self._uses(chosen), self._tuner.trials, self._host(chosen)
            until = self._deadline if host else time.monotonic() + _SLICE_SECONDS
            is_promising = self._tuner.search(
                uses, min(until, self._deadline), stop_early=self._is_default, host=host
            )
            self._costs.invalidate(kernel for kernel, _ in uses)
            if self._is_default and self._tuner.is_contended:
                break
            if not is_promising and self._tuner.trials == tried:
                if not self._may_explore():
                    break
                chosen = self._explore(chosen)
        return self._extract_and_measure(chosen) if self._tuner.trials > trials else chosen

    def _extend(self, before: float, now: float) -> bool:
        """Give the default search more time, if the last of it paid."""
        is_paying = self._is_default and now < (1 - _PAYING_GAIN) * before
        if is_paying and self._budget + _DEFAULT_SECONDS <= DEFAULT_BUDGET:
            self._budget += _DEFAULT_SECONDS
        return self._has_time()

    def _may_explore(self) -> bool:
        is_early = time.monotonic() < self._began + _EXPLORING_SHARE * self._budget
        has_room = is_early and not (self._is_default or self._is_slow)
        return has_room and self._idle_strategies < _MAX_IDLE_STRATEGIES

    def _should_explore(self) -> bool:
        allowed = _STRATEGY_SHARE * (time.monotonic() - self._began - DEFAULT_BUDGET / 2)
        return self._may_explore() and self._exploring_seconds < allowed

    @functools.cached_property
    def _strategies(self) -> Strategies:
        return Strategies(self._space.candidates, self._extract(self._costs, _PESSIMISTIC).runs)

    def _sampler(self) -> Sampler:
        """It is told every strategy's time as of now, since tuning since has changed them."""
        from zyxc.tune.search.optuna_sampler import Sampler

        sampler = Sampler(self._strategies.space, f"strategies {len(self._explored)}")
        for solution, strategy in self._explored:
            sampler.tell(strategy, self._total(solution))
        return sampler

    def _explore(self, chosen: Solution) -> Solution:
        """Try one strategy, and return the best plan in the light of it."""
        began, trials, strategies = time.monotonic(), self._tuner.trials, self._strategies
        self._report("exploring", chosen)
        is_first = not (self._explored and strategies.space)
        strategy = strategies.neutral if is_first else self._sampler().ask()
        factor = functools.partial(strategies.factor, strategy)
        solution = self._extract(OptimisticCosts(self._tuner), _OPTIMISTIC, factor)
        self._measure(solution, self._deadline, only_new=True)
        if host := self._host(solution):
            least = _MIN_SHARE * self._total(solution)
            costs = {
                kernel: (self._costs.of(kernel), runs) for kernel, runs in solution.runs.items()
            }
            large = {k: x.schedule for k, (x, runs) in costs.items() if x.seconds * runs > least}
            self._tuner.try_together(strategies.proposals(strategy, large), host, self._deadline)
            self._costs.invalidate(large)
        self._explored.append((solution, strategy))
        self._idle_strategies = 0 if self._tuner.trials > trials else self._idle_strategies + 1
        chosen = self._extract(self._costs, _PESSIMISTIC)
        self._exploring_seconds += time.monotonic() - began
        return chosen

    def _finalists(
        self, untuned: Finalist, earlier: Sequence[Finalist], solutions: Sequence[Solution]
    ) -> list[Finalist]:
        """The untuned plan first. Records may have changed that, so the defaults compete too."""
        assembler, start = self._assembler, untuned.solution
        found = [each for each in map(assembler.refreshed, (untuned, *earlier)) if each]
        sound = list(filter(self._is_sound, solutions)) or solutions[:1]
        for solution in sound:
            schedules = {kernel: self._costs.of(kernel).schedule for kernel in solution.runs}
            alike = (each for each in found if each.solution.chosen == solution.chosen)
            if not any(schedules.items() <= each.schedules.items() for each in alike):
                found.append(assembler.assemble(solution))
        generated = (each for each in start.runs if not each.is_strict)
        defaults = {each: self._tuner.first_schedules(each)[0] for each in generated}
        is_changed = any(untuned.schedules[each] != own for each, own in defaults.items())
        if is_changed and not any(self._tuner.is_rejected(*each) for each in defaults.items()):
            found += [assembler.assemble(start, defaults)] if self._is_sound(start) else []
        distinct: list[Finalist] = []
        for each in list(filter(assembler.fits, found)) or [assembler.within_memory(sound[0])]:
            if all(each.executable != other.executable for other in distinct):
                distinct.append(each)
        return distinct

    def _race(self, finalists: list[Finalist]) -> Refined:
        tuner, executables = self._tuner, [each.executable for each in finalists]
        usual = _RACE_SHARE * min(time.monotonic() - self._began, self._budget)
        usual = min(max(usual * (len(finalists) > 1), _MIN_RACE_SECONDS), _MAX_RACE_SECONDS)
        duration = Duration(usual, max(_RACE_OVERRUN * usual, _MIN_LONGEST_SECONDS))
        most = duration.longest / _MIN_RACE_ROUNDS / max(self._total(finalists[0].solution), 1e-9)
        while len(executables) > 2 and (len(executables) > most or not tuner.may_race(executables)):
            executables.pop()
        fallback = Refined(min(finalists, key=self._assembler.score))
        if not tuner.may_race(executables):
            return fallback
        for _ in range(1 if self._is_default else _RACE_ATTEMPTS):
            samples = tuner.race(executables, duration)
            if not tuner.is_contended:
                raced = finalists[: len(samples)]
                best = final_race.winner(raced, samples, self._assembler.weight)
                if best is None:
                    return fallback
                best = self._checked(best, finalists[0]) or finalists[0]
                return Refined(best, final_race.timed(raced, samples))
        return Refined(finalists[0], was_contended=True)

    def _checked(self, winner: Finalist, untuned: Finalist) -> Finalist | None:
        """Wrong code may be the fastest, so all that a winner does in its own way must pass."""
        known = untuned.schedules
        used = {kernel: winner.costs.of(kernel).schedule for kernel in winner.solution.runs}
        new = {kernel: own for kernel, own in used.items() if known.get(kernel) != own}
        deadline = max(self._deadline, time.monotonic() + _LAST_CHECKS_SECONDS)
        self._tuner.measure(list(new), deadline, self._host(winner.solution))
        is_checked = all(self._costs.recorded(*each) for each in new.items())
        return self._assembler.refreshed(winner) if is_checked else None

    def _report(self, doing: str, solution: Solution) -> None:
        elapsed, trials = time.monotonic() - self._began, self._tuner.trials
        seconds, gains = self._total(solution), self._tuner.gains
        progress.report(progress.Progress(doing, trials, elapsed, self._budget, seconds, gains))
