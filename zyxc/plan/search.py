"""The plan search: saturate, list the candidates, extract a plan, and tune it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from zyxc.autotune_db import Search
from zyxc.backends.protocol import Backend
from zyxc.errors import OverBudget
from zyxc.graph.node import TensorType
from zyxc.graph.program import Program
from zyxc.kernel.ir.listing import listing
from zyxc.plan.cache.outcomes import measured_times, outcome_of, restore_chosen
from zyxc.plan.cache.search_records import SearchRecords
from zyxc.plan.cache.store import CachedPlan, effort_of
from zyxc.plan.explain.collect import explain
from zyxc.plan.explain.fast_math import fast_rules_used, math_note
from zyxc.plan.explain.generators import generator_notes
from zyxc.plan.explain.memory import mark_checkpointed, memory_notes
from zyxc.plan.explain.pattern_results import PatternResults, skip_reason
from zyxc.plan.extract.costs import Costs
from zyxc.plan.extract.search_space import SearchSpace
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.fusion.saturated import Problem, SaturatedProgram
from zyxc.plan.fusion.weights import Prepacking
from zyxc.plan.options import Options
from zyxc.plan.patterns.matches import PatternMatch, group_matches
from zyxc.plan.patterns.registry import RegisteredPattern
from zyxc.plan.patterns.selection import PatternSelection
from zyxc.plan.patterns.snapshot import RegistrySnapshot
from zyxc.plan.plan import Plan, PlannedKernel
from zyxc.plan.tuning.finalists import Assembler, Finalist, Solution
from zyxc.plan.tuning.refinement import DEFAULT_BUDGET, Refinement
from zyxc.serialization import dumps
from zyxc.settings import Debug
from zyxc.stopwatch import stage
from zyxc.tune.tunable import Generated
from zyxc.tune.tuner import Tuner

REPEATED_BLOCKS = "repeated-blocks"  # its name in `disable`
_DEFAULT_SEARCH_BYTES = 128 << 20
_BUSY = (
    "Other processes were using the cores, so no times were kept and the next freeze will tune "
    "again. Tune while the machine is quiet, lower ZYXC_THREADS, or set ZYXC_BUSY=keep."
)


def search(
    program: Program,
    options: Options,
    backend: Backend,
    patterns: Sequence[RegisteredPattern],
    records: SearchRecords,
    earlier: Sequence[Search],
) -> CachedPlan:
    """Reuses the plan of the first `earlier` search that still applies, if it ran long enough."""
    # The default search stays small beside the user's process. A plan's state is yet to be made.
    state = sum(TensorType(*program.inputs[slot][2:4]).nbytes for slot, _ in program.updates)
    allowance = _DEFAULT_SEARCH_BYTES + state // 2 if options.tune is None else math.inf
    *richer, leanest = Prepacking.options(program, options.memory)
    with stage("search"), Tuner(backend, options.settings, allowance) as tuner:
        begin = functools.partial(_Search, program, options, backend, tuner, patterns, records)
        for prepacking in richer:
            with contextlib.suppress(OverBudget):
                return begin(prepacking).run(earlier)
        return begin(leanest).run(earlier)


def _may_outline(program: Program, options: Options) -> bool:
    """A cut could hide a match from a user's pattern or rule. Collectives are ordered by trace."""
    has_own = any(RegistrySnapshot.current()) or any(x.call_sites for x in program.with_bodies())
    return not (has_own or program.collectives or REPEATED_BLOCKS in options.disable)


class _Times(NamedTuple):
    """Measured seconds of whole plans."""

    chosen: float
    greedy: float | None


class _Search:
    def __init__(
        self,
        program: Program,
        options: Options,
        backend: Backend,
        tuner: Tuner,
        patterns: Sequence[RegisteredPattern],
        records: SearchRecords,
        prepacking: Prepacking,
    ) -> None:
        self._records = records
        self._options = options
        self._backend = backend
        self._tuner = tuner
        self._patterns = patterns
        self._costs = Costs(tuner)
        enabled = [p for p in patterns if not skip_reason(p, backend.name, options.disable)]
        self._saturated = saturated = SaturatedProgram(
            program,
            options,
            [pattern for entry in enabled for pattern in entry.searched],
            outlines=_may_outline(program, options),
            has_views=backend.traits.has_views,
            untrusted={entry.name for entry in enabled if not entry.is_built_in},
            prepacking=prepacking,
        )
        values = saturated.values()
        self._space = SearchSpace.generated(saturated.problem(values, backend))
        self._assembler = Assembler(self._costs, options.memory)
        self._greedy = Solution(self._space, tuple(self._space.extraction.greedy()))
        self._model_choice = self._extract()
        matches = group_matches(saturated.alternatives.matches, patterns, values, backend)
        self._selection = PatternSelection(
            matches, self._model_choice.chosen, self._costs, tuner, self._generated_plan
        )
        self._selected: list[PatternMatch] = []
        self._pattern_keys = {match.kernel.key for match in matches if match.kernel}
        self._effort = effort_of(options)

    def run(self, earlier: Sequence[Search]) -> CachedPlan:
        known = next(filter(None, map(self._restore, earlier)), None)
        if known is None:
            return self._search([])
        search, finalist = known
        if self._options.is_offline:
            self._effort += search.effort
        if search.effort < self._effort:
            return self._search([finalist])
        self._effort, outcome = search.effort, search.outcome
        times = measured_times(finalist.solution.chosen, finalist.costs)
        if outcome.seconds is not None and outcome.times == times:
            return self._finish(finalist, _Times(outcome.seconds, outcome.greedy_seconds), search)
        return self._finish(finalist, None, search)

    def _restore(self, search: Search) -> tuple[Search, Finalist] | None:
        was_selected = search.outcome.offers
        if was_selected.keys() != self._pattern_keys:
            return None
        selected = [m for m in self._selection.matches if m.kernel and was_selected[m.kernel.key]]
        space = self._with_patterns(selected) if selected else self._space
        if (restored := restore_chosen(search.outcome, space, self._costs)) is None:
            return None
        chosen, costs = restored
        schedules = {each.kernel: costs.of(each.kernel).schedule for each in chosen if each.kernel}
        finalist = self._assembler.assemble(Solution(space, chosen), schedules)
        return (search, finalist) if self._assembler.fits(finalist) else None

    def _search(self, earlier: Sequence[Finalist]) -> CachedPlan:
        tune, assembler = self._options.tune, self._assembler
        budget = DEFAULT_BUDGET if tune is None else tune
        # A user's pattern may have no estimate, and the default search has time of its own for it.
        has_own = not all(each.entry.is_built_in for each in self._selection.matches)
        began = time.monotonic()
        first = self._add_patterns(budget if has_own else 0)
        spent = time.monotonic() - began if has_own and tune is not None else 0.0
        rivals = [] if self._space.forced else [self._model_choice, self._greedy]
        untuned = assembler.within_memory(
            min([first, *rivals[:1]], key=lambda each: each.seconds(self._costs))
        )
        if not budget:
            return self._finish(untuned, None)
        if not has_own:
            began = time.monotonic()
            first, spent = self._add_patterns(budget), time.monotonic() - began
        refinement = Refinement(assembler, self._tuner, self._backend, self._space, tune, spent)
        best, times, was_contended = refinement.run(untuned, [first, *rivals], earlier)
        seconds = next(
            (seconds for each, seconds in times if each.assembled is best.assembled), None
        )
        greedy = (s for each, s in times if each.solution.chosen == self._greedy.chosen)
        timed = None if seconds is None else _Times(seconds, min(greedy, default=None))
        return self._finish(best, timed, was_contended=was_contended)

    def _generated_plan(self, program: Program) -> list[Candidate]:
        """Generated kernels for another program. Those that this one has too are shared."""
        kernels = self._space.problem.kernels
        saturated = SaturatedProgram(
            program,
            self._options,
            has_views=kernels.has_views,
            prepacking=self._saturated.prepacking,
        )
        problem = Problem(saturated, saturated.values(), kernels)
        return SearchSpace.generated(problem).best(self._costs, 1.0)

    def _add_patterns(self, budget: float) -> Solution:
        """Add the competitive pattern kernels, and extract. Only those affect the layouts."""
        selected = self._selection.select(time.monotonic(), budget, self._options.tune is None)
        if selected != self._selected:
            self._selected = selected
            self._space = self._with_patterns(selected) if selected else self._model_choice.space
        return self._extract() if selected else self._model_choice

    def _with_patterns(self, matches: Sequence[PatternMatch]) -> SearchSpace:
        sites = [site for match in matches for site in match.sites]
        values = self._saturated.values(v for site in sites for v in (*site.inputs, *site.outputs))
        return self._model_choice.space.with_patterns(matches, values)

    def _extract(self) -> Solution:
        return Solution(self._space, tuple(self._space.best(self._costs, 1.0)))

    def _finish(
        self,
        finalist: Finalist,
        timed: _Times | None,
        source: Search | None = None,
        was_contended: bool = False,
    ) -> CachedPlan:
        """Build the plan. `source` is the recorded search that chose it, if any."""
        solution, (executable, kernels, _), self._costs = finalist
        seconds, greedy = timed or (finalist.seconds, self._greedy.seconds(self._costs))
        results = PatternResults(self._selection, solution.chosen)
        mark_checkpointed(self._saturated.program, kernels)
        candidates = solution.space.candidates
        fallback = solution.space.extraction.fallback or self._space.extraction.fallback
        fallbacks = [f"Fallback: {fallback}."] if fallback and source is None else []
        fallbacks += [_BUSY] if was_contended or self._tuner.has_provisional_times else []
        alternatives = self._saturated.alternatives
        explanation = explain(self._saturated, candidates, kernels, self._costs, executable)
        distinct = len({candidate.kernel for candidate in candidates})
        used = fast_rules_used(alternatives, ((kernel, self._costs) for kernel in solution.chosen))
        notes = [
            math_note(self._options.math, used),
            *self._saturated.note(),
            *memory_notes(self._saturated, kernels, self._costs, self._options.memory),
            f"E-graph: {alternatives.report}.",
            f"Extraction chose among {len(candidates)} candidates, {distinct} distinct.",
            *generator_notes(candidates, solution.chosen, self._tuner),
            *fallbacks,
            *results.lines(self._patterns, self._backend.name, self._options.disable),
        ]
        is_final = results.is_final and not fallbacks
        if source is None:
            keys, times = self._pattern_keys, timed or (None, None)
            outcome = outcome_of(solution.chosen, solution.space, keys, self._costs, *times)
            source = self._records.record_search(self._effort if is_final else 0.0, outcome)
        else:
            notes.append("The kernels are those that a search on record chose.")
        plan = Plan(
            device=self._backend.device,
            kernels=tuple(self._planned(c) for c in kernels if not c.is_invariant),
            setup=tuple(self._planned(c) for c in kernels if c.is_invariant),
            peak_bytes=executable.peak_bytes,
            seconds=seconds,
            greedy_seconds=greedy,
            measured=timed is not None,
            notes=tuple(notes),
            trials=self._tuner.trials,
            records=self._records.for_plan(source, kernels, self._costs),
            explanation=dumps(explanation),
            runner=functools.partial(self._backend.load, executable),
            executable=executable,
        )
        warnings = [*fallbacks, *results.warnings()]
        return CachedPlan(plan, is_final, results.callback_answers(), warnings)

    def _planned(self, candidate: Candidate) -> PlannedKernel:
        kernel, planned = candidate.kernel, self._costs.planned(candidate, self._backend.device)
        if isinstance(kernel, Generated):
            loops = functools.partial(kernel.generator.kernel, planned.schedule)
            self._options.settings.trace(
                Debug.LOOPS, lambda: f"# {planned.name}\n{listing(loops())}"
            )
        matched = next((m.kernel for m in self._selection.matches if m.kernel is kernel), None)
        if matched is None:
            return planned
        return dataclasses.replace(planned, schedule=matched.describe(planned.schedule))
