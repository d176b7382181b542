"""Extraction as an integer linear program (ILP), solved by HiGHS."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from zyxc.graph.node import Node
from zyxc.graph.ops import VIEWS, Op
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.fusion.values import END_POSITION, Values
from zyxc.stopwatch import stage

_GAP = 0.003  # far below what timings can tell apart
_ZERO = 1e-6
# Limits count work and never time, so that a busy machine finds the same plan.
_ITERATIONS_PER_CANDIDATE, _SPARE_ITERATIONS = 3, 5_000  # of the simplex method
_MAX_BRANCHES = 200


class Extraction:
    """An integer program with one variable per candidate, and the greedy plan to fall back on."""

    def __init__(self, values: Values, candidates: Sequence[Candidate]) -> None:
        self.fallback: str | None = None  # why the last `best` is only the greedy plan
        self._values = values
        self._candidates = candidates
        self._providers: dict[Node, list[Candidate]] = {}
        for candidate in candidates:
            for value in candidate.outputs:
                self._providers.setdefault(value, []).append(candidate)
        # Only where candidates disagree on a value's layout does any have to be compared.
        others = (each for each in candidates if each.has_other_layouts)
        touched = {value for each in others for value in (*each.inputs, *each.outputs)}
        self._layouts = {
            each: each.layouts
            for each in (candidates if touched else ())
            if each.kernel and not each.pattern
            if not touched.isdisjoint((*each.inputs, *each.outputs))
        }

    def _agree(self, one: Candidate, other: Candidate | None, value: Node) -> bool:
        if other is None or one not in self._layouts or other not in self._layouts:
            return True
        return self._layouts[one][value] == self._layouts[other][value]

    def _conflicts(self, columns: Mapping[Candidate, int]) -> Iterator[list[int]]:
        """Pairs that would store one value in two layouts."""
        for value in dict.fromkeys(value for each in self._layouts for value in each.outputs):
            usable = [each for each in self._providers[value] if each in columns]
            for one, other in itertools.combinations(usable, 2):
                if not self._agree(one, other, value):
                    yield [columns[one], columns[other]]

    def greedy(self) -> list[Candidate]:
        """The plan that fuses every producer with one user into it."""
        return self._reachable(lambda candidate: candidate.is_greedy)

    @stage("extract")
    def best(self, costs: Mapping[Candidate, float]) -> list[Candidate]:
        """The cheapest plan that the solver finds within its limits."""
        greedy = self.greedy()
        usable = [candidate for candidate in self._candidates if math.isfinite(costs[candidate])]
        self.fallback = None
        if len(greedy) == len(self._candidates):
            return greedy
        # The LP relaxation is quick, and its support holds nearly all of the best plan.
        weights = self._solve(usable, costs, is_integer=False)
        if weights and any(_ZERO < weight < 1 - _ZERO for weight in weights.values()):
            hinted = [
                c
                for c in usable
                if weights[c] > _ZERO or c.is_greedy or c.is_tiled or len(usable) < 500
            ]
            weights = self._solve(hinted, costs, is_integer=True)
        if not weights:
            self.fallback = "the solver found no plan within its limits, so this is the greedy one"
            return greedy
        solved = self._reachable(lambda candidate: weights.get(candidate, 0) > 0.5)
        return min(solved, greedy, key=lambda plan: sum(costs[candidate] for candidate in plan))

    def _reachable(self, is_chosen: Callable[[Candidate], bool]) -> list[Candidate]:
        """The chosen candidates that the results need, earliest first."""
        plan: dict[Candidate, None] = {}
        waiting = list(self._values.results)
        while waiting:
            value = waiting.pop()
            if _is_computed(value):
                provider = next(filter(is_chosen, self._providers[value]))
                if provider not in plan:
                    plan[provider] = None
                    waiting += provider.inputs
        return sorted(plan, key=lambda candidate: candidate.position)

    def _constraints(self, columns: Mapping[Candidate, int]) -> list[tuple[list[int], int | None]]:
        """Pairs (providers, user): one provider must be chosen if `user` is, or always if None."""

        def providers(value: Node, user: Candidate | None) -> list[int]:
            before = user.position if user else END_POSITION
            found = (c for c in self._providers[value] if c.position < before and c in columns)
            return [columns[c] for c in found if self._agree(c, user, value)]

        values = self._values
        rows: list[tuple[list[int], int | None]] = [
            (providers(value, None), None) for value in filter(_is_computed, values.results)
        ]
        covering: dict[Node, list[int]] = {}
        for candidate, column in columns.items():
            # Reading only from earlier positions rules out cycles.
            for value in filter(_is_computed, dict.fromkeys(candidate.inputs)):
                rows.append((providers(value, candidate), column))
            for value in candidate.covers:
                if value in values.needed and value not in values.free and value.op not in VIEWS:
                    covering.setdefault(value, []).append(column)
        # Redundant for integer solutions, but they make the LP relaxation far tighter.
        distinct = {tuple(row): row for value, row in covering.items() if _is_computed(value)}
        return rows + [(row, None) for row in distinct.values()]

    def _solve(
        self, candidates: Sequence[Candidate], costs: Mapping[Candidate, float], is_integer: bool
    ) -> dict[Candidate, float]:
        import highspy

        solver = highspy.Highs()  # type: ignore[no-untyped-call]
        iterations = _SPARE_ITERATIONS + _ITERATIONS_PER_CANDIDATE * len(candidates)
        options = {
            "output_flag": False,
            "threads": 1,
            "mip_rel_gap": _GAP,
            "mip_max_nodes": _MAX_BRANCHES,
            "simplex_iteration_limit": iterations,
        }
        for name, setting in options.items():
            solver.setOptionValue(name, setting)
        count = len(candidates)
        every = np.arange(count, dtype=np.int32)
        solver.addVars(count, np.zeros(count), np.ones(count))
        solver.changeColsCost(count, every, np.array([1e6 * costs[c] for c in candidates]))
        if is_integer:
            solver.changeColsIntegrality(count, every, np.ones(count, np.uint8))
        lower, starts, columns, weights = [], [], list[int](), list[float]()
        numbers = {candidate: at for at, candidate in enumerate(candidates)}
        for pair in self._conflicts(numbers):
            lower.append(-1.0)
            starts.append(len(columns))
            columns += pair
            weights += [-1.0, -1.0]
        for providers, dependent in self._constraints(numbers):
            lower.append(float(dependent is None))
            starts.append(len(columns))
            columns += providers if dependent is None else [*providers, dependent]
            weights += [1.0] * len(providers) + ([] if dependent is None else [-1.0])
        solver.addRows(
            len(lower),
            np.array(lower),
            np.full(len(lower), highspy.kHighsInf),
            len(columns),
            np.array(starts, np.int32),
            np.array(columns, np.int32),
            np.array(weights),
        )
        _in_own_thread(solver.run)
        if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return {}
        return dict(zip(candidates, solver.getSolution().col_value, strict=True))


def _in_own_thread(solve: Callable[[], object]) -> None:
    """HiGHS fixes `threads` at a thread's first solve, and fails later ones that differ."""
    thread = threading.Thread(target=solve, name="zyxc-highs")
    with contextlib.suppress(RuntimeError):  # If no thread can start, the greedy plan is used.
        thread.start()
        thread.join()


def _is_computed(value: Node) -> bool:
    return value.op is not Op.INPUT and value.size > 0
