"""Finding a plan: saturate, list the candidates, and let measurement and extraction take turns."""

from __future__ import annotations

import collections
import functools
import math
import time
from collections.abc import Sequence

from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Backend
from zyxc.egraph import explore
from zyxc.graph.program import Program
from zyxc.kernel.listing import listing
from zyxc.plan.assembly import Problem, assemble
from zyxc.plan.candidates import Candidate, Kernels, find_candidates
from zyxc.plan.costs import Costs
from zyxc.plan.extraction import Extraction
from zyxc.plan.options import Options
from zyxc.plan.plan import Plan, PlannedKernel
from zyxc.plan.values import Values
from zyxc.settings import Debug
from zyxc.tune import progress
from zyxc.tune.tunable import Generated, Tunable
from zyxc.tune.tuner import Tuner

DEFAULT_BUDGET = 10.0
_SOLVER_SECONDS = 5.0
_SLICE_SECONDS = 1.5
_MEASURING_ROUNDS = 4
# An unmeasured kernel gets the benefit of the doubt while there is time to measure it.
_HOPEFUL, _WARY = 0.85, 1.1


def search(program: Program, options: Options, backend: Backend) -> tuple[Plan, Executable]:
    with Tuner(backend, options.settings) as tuner:
        return _Search(program, options, backend, tuner).run()


class _Search:
    def __init__(self, program: Program, options: Options, backend: Backend, tuner: Tuner) -> None:
        self._options = options
        self._backend = backend
        self._tuner = tuner
        self._costs = Costs(tuner)
        nodes = program.nodes()
        steady = frozenset(nodes[slot] for slot in program.steady)
        roots = [nodes[at] for at in program.results]
        alternatives = explore(nodes, roots, options.disable, steady=steady)
        self._report = alternatives.report
        ends = (*range(program.input_count), *program.results)
        value_at = {at: alternatives.canonical[nodes[at]] for at in ends}
        results = [value_at[at] for at in program.results]
        values = Values(alternatives, results, (alternatives.canonical[node] for node in steady))
        self._problem = Problem(program, value_at, values, Kernels(backend))
        self._candidates = find_candidates(values, self._problem.kernels)
        self._extraction = Extraction(values, self._candidates)
        self._budget = DEFAULT_BUDGET if options.tune is None else options.tune
        self._began = time.monotonic()

    def run(self) -> tuple[Plan, Executable]:
        greedy, modelled = self._extraction.greedy(), self._extract(1.0)
        if not self._budget:
            table = self._costs.table(self._candidates)
            seconds = [
                sum(table[c] for c in plan if not c.is_steady) for plan in (modelled, greedy)
            ]
            return self._finished(modelled, *seconds, measured=False)
        self._measure(modelled)
        self._measure(greedy)
        chosen = self._tune(self._settle())
        finalists = list({tuple(plan): plan for plan in (chosen, modelled, greedy)}.values())
        finalists = [plan for plan in finalists if math.isfinite(self._total(plan))] or [chosen]
        self._show("timing whole plans", chosen)
        executables = [self._assembled(plan)[0] for plan in finalists]
        self._backend.compile(code for executable in executables for code in executable.codes)
        times = self._tuner.race(executables)
        best = min(range(len(finalists)), key=times.__getitem__)
        greedy_seconds = times[finalists.index(greedy)] if greedy in finalists else None
        return self._finished(finalists[best], times[best], greedy_seconds, measured=True)

    @property
    def _deadline(self) -> float:
        return self._began + self._budget

    def _extract(self, trust: float) -> list[Candidate]:
        return self._extraction.best(self._costs.table(self._candidates, trust), _SOLVER_SECONDS)

    def _total(self, plan: Sequence[Candidate]) -> float:
        return sum(self._costs.of_candidate(c).seconds for c in plan if not c.is_steady)

    def _uses(self, plan: Sequence[Candidate]) -> list[tuple[Tunable, int]]:
        """The kernels that each replay runs and how often, the costliest first."""
        counts = collections.Counter(c.kernel for c in plan if c.kernel and not c.is_steady)
        return sorted(counts.items(), key=lambda use: -use[1] * self._costs.of(use[0]).seconds)

    def _measure(self, plan: Sequence[Candidate]) -> bool:
        """Time those of the plan's kernels that have no record. Returns whether there were any."""
        unmeasured = [
            kernel for kernel, _ in self._uses(plan) if not self._costs.of(kernel).measured
        ]
        if unmeasured:
            self._show("measuring", plan)
            self._tuner.measure(unmeasured, self._deadline)
            self._costs.forget(unmeasured)
        return bool(unmeasured)

    def _settle(self) -> list[Candidate]:
        """Extract, and measure what that picks, until it picks nothing new."""
        for _ in range(_MEASURING_ROUNDS):
            if time.monotonic() > self._deadline:
                break
            if not self._measure(chosen := self._extract(_HOPEFUL)):
                return chosen
        return self._extract(_WARY)

    def _tune(self, chosen: list[Candidate]) -> list[Candidate]:
        stop_early, is_promising = self._options.tune is None, True
        while is_promising and (now := time.monotonic()) < self._deadline:
            self._show("tuning", chosen)
            uses, before = self._uses(chosen), self._tuner.trials
            until = min(self._deadline, now + _SLICE_SECONDS)
            is_promising = self._tuner.search(uses, until, stop_early=stop_early)
            self._costs.forget(kernel for kernel, _ in uses)
            if not is_promising and self._tuner.trials == before:
                break
        return self._settle() if self._tuner.trials else chosen

    def _show(self, stage: str, plan: Sequence[Candidate]) -> None:
        elapsed, trials = time.monotonic() - self._began, self._tuner.trials
        progress.report(progress.Progress(stage, trials, elapsed, self._budget, self._total(plan)))

    def _assembled(self, plan: Sequence[Candidate]) -> tuple[Executable, list[Candidate]]:
        return assemble(self._problem, plan, self._costs.routine)

    def _finished(
        self, chosen: Sequence[Candidate], seconds: float, greedy: float | None, *, measured: bool
    ) -> tuple[Plan, Executable]:
        executable, kernels = self._assembled(chosen)
        outputs = sum(place.form.nbytes for place in executable.places if place.kind == "output")
        distinct = len({candidate.kernel for candidate in self._candidates})
        notes = [
            f"E-graph: {self._report}.",
            f"Extraction chose among {len(self._candidates)} candidates, {distinct} distinct.",
            *([f"Fallback: {self._extraction.fallback}."] if self._extraction.fallback else []),
        ]
        plan = Plan(
            device=self._backend.name,
            kernels=tuple(self._planned(c) for c in kernels if not c.is_steady),
            setup=tuple(self._planned(c) for c in kernels if c.is_steady),
            peak_bytes=executable.arena_bytes + executable.scratch_bytes[1] + outputs,
            seconds=seconds,
            greedy_seconds=greedy,
            measured=measured,
            notes=tuple(notes),
            trials=self._tuner.trials,
            runner=functools.partial(self._backend.load, executable),
        )
        return plan, executable

    def _planned(self, candidate: Candidate) -> PlannedKernel:
        kernel, cost = candidate.kernel, self._costs.of_candidate(candidate)
        source = (
            "\n".join(code.source for code in self._costs.routine(kernel).codes) if kernel else ""
        )
        trace = self._options.settings.trace
        if isinstance(kernel, Generated):
            generator = kernel.generator
            trace(
                Debug.LOOPS,
                lambda: f"# {candidate.name}\n{listing(generator.kernel(cost.schedule))}",
            )
        trace(Debug.SOURCE, lambda: f"// {candidate.name}\n{source}")
        return PlannedKernel(
            candidate.name, candidate.ops, self._backend.name, source, *cost, candidate.pattern
        )
