"""Rematerialization: dropping a value that waits long for its next use, and computing it again.

It works on the ordered kernels, so a copy shares its kernel's code and gives the same bits. Each
round finds the step with the most bytes alive, and frees there what is cheapest for its size.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.plan.extract.costs import Costs
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.lower.ordering import Task

_MOST_GROWTH = 3  # in the number of kernels
_LONGEST_CHAIN = 64
_ONE_IN = 16  # of the waiting values may go in one round
_PATIENCE = 64  # rounds that find no lower peak
# A dead operand is kept instead of computed again, if it is at most this share of the value.
_KEPT_SHARES = 0.125, 0.99


def leaner_orders(
    tasks: Sequence[Task], buffers: Mapping[Node, int], costs: Costs, saving: int
) -> Iterator[tuple[int, Sequence[Task]]]:
    """`tasks`, and then orders with ever fewer bytes alive at the peak, each with that number.

    The values in `buffers` take no part of the arena. The steps are finest near `saving` bytes.
    """
    graph, least, waited = _Graph(tasks, buffers, costs), math.inf, 0
    limit = _MOST_GROWTH * len(tasks) + _LONGEST_CHAIN
    target = _Order(tasks, graph).peak_bytes - saving
    while waited < _PATIENCE and len(tasks) <= limit:
        order = _Order(tasks, graph)
        waited += 1
        if order.peak_bytes < least:
            least, waited = order.peak_bytes, 0
            yield order.peak_bytes, tasks
        if not (evictions := order.best_evictions()):
            return
        freed = sum(value.nbytes for each in evictions for value in each.freed)
        for count in range(1, len(evictions)) if order.peak_bytes - freed < target else ():
            fewer = order.after(evictions[:count])
            if least > (peak := _Order(fewer, graph).peak_bytes) <= target:
                yield peak, fewer
        tasks = order.after(evictions)


class _Graph:
    """What holds in every order."""

    def __init__(self, tasks: Sequence[Task], buffers: Mapping[Node, int], costs: Costs) -> None:
        self.buffers, self._costs = buffers, costs
        prepacks = (task for task in tasks if task.candidate and task.candidate.is_invariant)
        self.fixed = {*buffers, *(value for task in prepacks for value in task.writes)}
        self.equals: dict[Node, list[Node]] = {}  # a value and its copies
        self.nbytes = functools.cache(lambda value: 0 if value in self.fixed else value.nbytes)
        self.seconds = functools.cache(lambda candidate: costs.of_candidate(candidate).seconds)
        self.workspace = functools.cache(self._workspace)

    def _workspace(self, action: object) -> int:
        if not (isinstance(action, Candidate) and action.kernel):
            return 0
        workspaces = self._costs.routine(action.kernel).workspaces
        return sum(each.nbytes for each in workspaces if not each.is_invariant)

    def copy_of(self, value: Node) -> Node:
        copy = build.alias(value)
        self.equals[copy] = self.equals.setdefault(value, [value])
        self.equals[copy].append(copy)
        return copy


@dataclass
class _Eviction:
    """Kernels that run again just before step `at`, so that `freed` need not be kept until then."""

    at: int
    steps: set[int] = field(default_factory=set)
    stand_ins: dict[Node, Node] = field(default_factory=dict)  # equal values that are there anyway
    kept: set[Node] = field(default_factory=set)  # operands that now last through the peak
    freed: list[Node] = field(default_factory=list)
    score: float = math.inf


class _Order:
    def __init__(self, tasks: Sequence[Task], graph: _Graph) -> None:
        self._tasks, self._graph = tasks, graph
        self._born = {value: at for at, task in enumerate(tasks) for value in task.writes}
        self._uses: dict[Node, list[int]] = {}
        for at, task in enumerate(tasks):
            for value in task.reads:
                self._uses.setdefault(value, []).append(at)
        buffers, changes = graph.buffers, [0] * (len(tasks) + 1)
        self._overwritten = {buffers[x]: at for x, at in self._born.items() if x in buffers}
        for value, at in self._born.items():
            changes[at] += graph.nbytes(value)
            changes[self._last_use(value) + 1] -= graph.nbytes(value)
        alive = zip(itertools.accumulate(changes), tasks, strict=False)
        usage = [nbytes + graph.workspace(task.action) for nbytes, task in alive] or [0]
        self.peak_bytes = max(usage)
        self._peak = usage.index(self.peak_bytes)

    def _last_use(self, value: Node) -> int:
        return self._uses[value][-1] if value in self._uses else self._born[value]

    def _next_use(self, value: Node) -> int:
        """Of a value that only waits at the peak. For any other, -1."""
        if self._born[value] >= self._peak or self._last_use(value) <= self._peak:
            return -1
        uses = self._uses[value]
        following = uses[bisect.bisect_left(uses, self._peak)]
        return following if following > self._peak and self._graph.nbytes(value) else -1

    def best_evictions(self) -> list[_Eviction]:
        """A few that are independent, since a round for each would take long in a large plan."""
        waiting = [(x, at) for x in self._born if (at := self._next_use(x)) >= 0]
        best = [_Eviction(0)] * (1 + len(waiting) // _ONE_IN)
        for value, at in waiting:
            for share in _KEPT_SHARES:
                eviction = self._eviction(value, at, share * value.nbytes, best[-1].score)
                if eviction.score < best[-1].score:
                    best.pop()
                    bisect.insort(best, eviction, key=lambda each: each.score)
                if len(eviction.steps) <= 1:
                    break
        chosen, touched = [], set[object]()
        for each in best:
            own = {*each.steps, *each.freed, *each.stand_ins.values(), *each.kept}
            if each.freed and touched.isdisjoint(own):
                chosen.append(each)
                touched |= own
        return chosen

    def _eviction(self, value: Node, at: int, kept_bytes: float, bound: float) -> _Eviction:
        """Its score is seconds for each byte freed, a little less if they are free for longer."""
        graph, eviction, scale = self._graph, _Eviction(at), (at - self._born[value]) ** -0.1
        if copy := self._stand_in(value, at, self._peak):
            return _Eviction(at, stand_ins={value: copy}, freed=[value], score=-value.nbytes)
        if not self._may_repeat(first := self._born[value], at):
            return eviction
        most = sum(map(graph.nbytes, self._tasks[first].writes))
        # A kernel whose results all wait for their first use only moves.
        moves = all(self._uses.get(x, [at])[0] >= at for x in self._tasks[first].writes)
        seconds, steps = -graph.seconds(self._tasks[first].action) * moves, [first]
        eviction.steps.add(first)
        for step in steps:
            seconds += graph.seconds(self._tasks[step].action)
            if len(steps) > _LONGEST_CHAIN or scale * seconds / most >= bound:
                return eviction
            for operand in self._tasks[step].reads:
                if operand in graph.fixed or operand not in self._born:
                    continue
                if stand_in := self._stand_in(operand, at, -1):
                    eviction.stand_ins[operand] = stand_in
                elif operand.nbytes <= kept_bytes or not self._may_repeat(self._born[operand], at):
                    eviction.kept.add(operand)
                elif self._born[operand] not in eviction.steps:
                    eviction.steps.add(self._born[operand])
                    steps.append(self._born[operand])
        written = [x for step in steps for x in self._tasks[step].writes]
        eviction.freed = [x for x in written if self._next_use(x) >= at]
        gain = sum(x.nbytes for x in eviction.freed) - sum(x.nbytes for x in eviction.kept)
        eviction.score = scale * seconds / gain if gain > 0 else math.inf
        return eviction

    def _stand_in(self, value: Node, at: int, after: int) -> Node | None:
        """The latest equal value from between two steps that adds nothing to the peak."""
        equals = (x for x in self._graph.equals.get(value, [value]) if x in self._born)
        usable = (
            x for x in equals if after < self._born[x] < at and self._last_use(x) >= self._peak
        )
        return max(usable, key=self._born.__getitem__, default=None)

    def _may_repeat(self, step: int, at: int) -> bool:
        """Not once state that it reads has been updated in place."""
        task, buffers = self._tasks[step], self._graph.buffers
        inputs = (buffers[x] for x in task.reads if x in buffers and x not in self._born)
        return not task.may_raise and all(self._overwritten.get(x, at) >= at for x in inputs)

    def after(self, evictions: Sequence[_Eviction]) -> list[Task]:
        tasks = list(self._tasks)
        for eviction in sorted(evictions, key=lambda each: -each.at):
            renamed, again = dict(eviction.stand_ins), []
            for task in (tasks[step] for step in sorted(eviction.steps)):
                reads, writes = _renamed(task, renamed).reads, map(self._graph.copy_of, task.writes)
                again.append(Task(task.action, reads, list(writes)))
                renamed.update(zip(task.writes, again[-1].writes, strict=True))
            freed = {value: renamed[value] for value in eviction.freed}
            tasks[eviction.at :] = [*again, *(_renamed(x, freed) for x in tasks[eviction.at :])]
        return self._without_dead(tasks)

    def _without_dead(self, tasks: Sequence[Task]) -> list[Task]:
        needed, kept = set(self._graph.fixed), []
        for task in reversed(tasks):
            if not needed.isdisjoint(task.writes) or task.may_raise:
                needed.update(task.reads)
                kept.append(task)
        return kept[::-1]


def _renamed(task: Task, names: Mapping[Node, Node]) -> Task:
    if names.keys().isdisjoint(task.reads):
        return task
    return replace(task, reads=[names.get(value, value) for value in task.reads])
