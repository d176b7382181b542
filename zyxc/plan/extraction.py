"""Choosing the cheapest set of candidates that computes every result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from zyxc.graph.node import Node
from zyxc.graph.ops import VIEWS, Op
from zyxc.plan.candidates import Candidate
from zyxc.plan.values import AT_THE_END, Values

_GAP = 0.003  # far below what timings can tell apart
_USED = 1e-6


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

    def greedy(self) -> list[Candidate]:
        """The plan that fuses every producer with one user into it."""
        return self._gathered(lambda candidate: candidate.is_greedy)

    def best(self, costs: Mapping[Candidate, float], seconds: float) -> list[Candidate]:
        """The cheapest plan that the solver finds in about `seconds`."""
        greedy = self.greedy()
        usable = [candidate for candidate in self._candidates if math.isfinite(costs[candidate])]
        self.fallback = None
        if len(greedy) == len(self._candidates):
            return greedy
        # The relaxation is quick, and nearly all of the best plan is among what it uses.
        weights = self._solve(usable, costs, seconds, is_integer=False)
        if weights and any(_USED < weight < 1 - _USED for weight in weights.values()):
            hinted = [c for c in usable if weights[c] > _USED or c.is_greedy or len(usable) < 500]
            weights = self._solve(hinted, costs, seconds, is_integer=True)
        if not weights:
            self.fallback = "the solver found no plan in its time, so this is the greedy one"
            return greedy
        solved = self._gathered(lambda candidate: weights.get(candidate, 0) > 0.5)
        return min(solved, greedy, key=lambda plan: sum(costs[candidate] for candidate in plan))

    def _gathered(self, is_chosen: Callable[[Candidate], bool]) -> list[Candidate]:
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

    def _rows(self, columns: Mapping[Candidate, int]) -> list[tuple[list[int], int | None]]:
        """Each row wants one of its columns chosen: always, or if the second column is."""

        def providers(value: Node, before: int) -> list[int]:
            found = self._providers[value]
            return [columns[c] for c in found if c.position < before and c in columns]

        values = self._values
        rows: list[tuple[list[int], int | None]] = [
            (providers(value, AT_THE_END), None) for value in filter(_is_computed, values.results)
        ]
        covering: dict[Node, list[int]] = {}
        for candidate, column in columns.items():
            # Reading only from earlier positions rules out cycles.
            for value in filter(_is_computed, dict.fromkeys(candidate.inputs)):
                rows.append((providers(value, candidate.position), column))
            for value in candidate.covers:
                if value in values.needed and value not in values.free and value.op not in VIEWS:
                    covering.setdefault(value, []).append(column)
        # These follow from the others for whole solutions, but make the relaxation far tighter.
        distinct = {tuple(row): row for value, row in covering.items() if _is_computed(value)}
        return rows + [(row, None) for row in distinct.values()]

    def _solve(
        self,
        candidates: Sequence[Candidate],
        costs: Mapping[Candidate, float],
        seconds: float,
        is_integer: bool,
    ) -> dict[Candidate, float]:
        import highspy

        solver = highspy.Highs()  # type: ignore[no-untyped-call]
        options = {"output_flag": False, "threads": 1, "time_limit": seconds, "mip_rel_gap": _GAP}
        for name, setting in options.items():
            solver.setOptionValue(name, setting)
        count = len(candidates)
        every = np.arange(count, dtype=np.int32)
        solver.addVars(count, np.zeros(count), np.ones(count))
        solver.changeColsCost(count, every, np.array([1e6 * costs[c] for c in candidates]))
        if is_integer:
            solver.changeColsIntegrality(count, every, np.ones(count, np.uint8))
        lower, starts, columns, weights = [], [], list[int](), list[float]()
        for choices, dependent in self._rows({c: column for column, c in enumerate(candidates)}):
            lower.append(float(dependent is None))
            starts.append(len(columns))
            columns += choices if dependent is None else [*choices, dependent]
            weights += [1.0] * len(choices) + [-1.0] * (dependent is not None)
        solver.addRows(
            len(lower),
            np.array(lower),
            np.full(len(lower), highspy.kHighsInf),
            len(columns),
            np.array(starts, np.int32),
            np.array(columns, np.int32),
            np.array(weights),
        )
        solver.run()
        if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return {}
        return dict(zip(candidates, solver.getSolution().col_value, strict=True))


def _is_computed(value: Node) -> bool:
    return value.op is not Op.INPUT and value.size > 0
