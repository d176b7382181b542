"""From the candidates that extraction chose to an executable, within any memory budget."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

from zyxc.backends.executable import Executable
from zyxc.errors import OverBudget
from zyxc.kernel.template import Schedule
from zyxc.plan.extract.budget import memory_prices
from zyxc.plan.extract.costs import Costs, memory_weight
from zyxc.plan.extract.search_space import SearchSpace
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.fusion.weights import Prepacking
from zyxc.plan.lower.assembly import Assembled, assemble
from zyxc.stopwatch import stage
from zyxc.tune.measure.in_plan import Entry
from zyxc.tune.tunable import Tunable

_WORTH_FREEING = 0.1  # the share of a memory budget that packed weights take


class Solution(NamedTuple):
    """Candidates that together compute the program, and the search space they come from."""

    space: SearchSpace
    chosen: tuple[Candidate, ...]

    @property
    def runs(self) -> collections.Counter[Tunable]:
        """Of each kernel, in a replay."""
        counts = collections.Counter[Tunable]()
        for each in self.chosen:
            if each.kernel and not each.is_invariant:
                counts[each.kernel] += each.runs
        return counts

    def seconds(self, costs: Costs) -> float:
        """With modelled times calibrated against the measured ones."""
        return sum(costs.table([each for each in self.chosen if not each.is_invariant]).values())


class Finalist(NamedTuple):
    """A solution as an executable, with the schedules that `costs` has."""

    solution: Solution
    assembled: Assembled
    costs: Costs

    @property
    def executable(self) -> Executable:
        return self.assembled.executable

    @property
    def peak_bytes(self) -> int:
        return self.executable.peak_bytes

    @property
    def schedules(self) -> dict[Tunable, Schedule]:
        kernels = (each.kernel for each in self.assembled.kernels if each.kernel)
        return {kernel: self.costs.of(kernel).schedule for kernel in kernels}

    @property
    def recomputing_seconds(self) -> float:
        again = [each for each in self.assembled.kernels if each.is_recomputed]
        return sum(self.costs.table(again).values()) if again else 0.0

    @property
    def seconds(self) -> float:
        return self.solution.seconds(self.costs) + self.recomputing_seconds

    def entry(self) -> Entry:
        _, kernels, owners = self.assembled
        runs = collections.Counter[Tunable]()
        for each in kernels:
            if each.kernel:
                runs[each.kernel] += 0 if each.is_invariant else each.runs
        behind = [kernels[at].kernel if at >= 0 else None for at in owners]
        return Entry(self.executable, behind, runs, self.schedules)


class Assembler:
    def __init__(self, costs: Costs, memory: int | None) -> None:
        self.costs, self._memory = costs, memory

    def fits(self, finalist: Finalist) -> bool:
        return self._memory is None or finalist.peak_bytes <= self._memory

    def weight(self, finalist: Finalist) -> float:
        """Memory within a budget is free."""
        return memory_weight(finalist.peak_bytes) if self._memory is None else 1.0

    def score(self, finalist: Finalist) -> float:
        return finalist.seconds * self.weight(finalist)

    @stage("generate code")
    def assemble(
        self,
        solution: Solution,
        schedules: Mapping[Tunable, Schedule] = {},
        may_recompute: bool = True,
    ) -> Finalist:
        """Kernels that are not in `schedules` get their best ones."""
        problem, costs = solution.space.problem, self.costs
        linked = problem.saturated.linked(solution.chosen, problem.kernels)
        costs = costs.snapshot(schedules) if schedules else costs
        budget = self._memory if may_recompute else None
        assembled = assemble(linked, problem.kernels, costs, budget)
        return Finalist(solution, assembled, costs.snapshot())

    def refreshed(self, finalist: Finalist) -> Finalist | None:
        """With the times that its schedules have by now. None if one has been rejected."""
        costs = self.costs.snapshot(finalist.schedules)
        is_sound = all(math.isfinite(costs.of(each).seconds) for each in finalist.schedules)
        return finalist._replace(costs=costs) if is_sound else None

    def within_memory(self, solution: Solution) -> Finalist:
        """`solution` if it fits. Otherwise extraction runs again, with prices on stored bytes."""
        memory, space = self._memory, solution.space
        if memory is not None and space.problem.saturated.prepacking is Prepacking.ALL:
            plain = self.assemble(solution, may_recompute=False)
            if not self.fits(plain) and plain.executable.kept_bytes > _WORTH_FREEING * memory:
                raise OverBudget(memory, plain.peak_bytes)  # Packing costs less than recomputing.
        tried = [self.assemble(solution)]
        if memory is None or (self.fits(tried[0]) and not tried[0].recomputing_seconds):
            return tried[0]
        for penalty in memory_prices(solution.chosen, solution.seconds(self.costs)):
            chosen = tuple(space.best(self.costs, 1.0, penalty))
            if all(chosen != each.solution.chosen for each in tried):
                tried.append(self.assemble(Solution(space, chosen)))
        if not (fitting := list(filter(self.fits, tried))):
            raise OverBudget(memory, min(each.peak_bytes for each in tried))
        return min(fitting, key=self.score)
