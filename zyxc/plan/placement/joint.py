"""One extraction over several devices. A value on each device counts as a value of its own."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from zyxc.backends.devices import HOST
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.plan.assembly import Problem
from zyxc.plan.candidates import Candidate, find_candidates
from zyxc.plan.choices import SOLVER_SECONDS
from zyxc.plan.costs import Costs
from zyxc.plan.extraction import Extraction
from zyxc.plan.placement import copies


class Placed(NamedTuple):
    candidate: Candidate
    device: str


class Copy(NamedTuple):
    value: Node
    source: str
    device: str

    @property
    def seconds(self) -> float:
        return copies.copy_seconds(self.source, self.device, self.value.nbytes)


class Placement(NamedTuple):
    steps: list[Placed | Copy]  # each after what it reads
    home: str  # where the state lives, and where checks are made
    seconds: float
    fallback: str | None

    @property
    def repeated(self) -> list[Placed]:
        """The kernels of each replay."""
        return [x for x in self.steps if isinstance(x, Placed) and not x.candidate.is_steady]

    @property
    def devices(self) -> list[str]:
        return sorted({device for _, device in self.repeated})


def starts_on(problem: Problem, value: Node, device: str, home: str) -> bool:
    """Whether `value` is an input that `device` has without a copy on each replay."""
    if value.op is not Op.INPUT:
        return False
    is_state = any(problem.value_at[slot] is value for slot, _ in problem.program.updates)
    return value in problem.values.steady or device == (home if is_state else HOST)


def destinations(problem: Problem, home: str) -> list[tuple[Node, str]]:
    """Each of the program's results, and where it is wanted."""
    results, outputs = problem.program.results, len(problem.program.outputs)
    return [(problem.value_at[at], HOST if n < outputs else home) for n, at in enumerate(results)]


class Joint:
    def __init__(self, problems: Mapping[str, Problem], costs: Mapping[str, Costs]) -> None:
        self._costs = costs
        candidates = {d: find_candidates(p.values, p.kernels) for d, p in problems.items()}
        self._candidates, problem = candidates, problems[HOST]
        homes = problems if problem.program.updates or problem.program.checks else [HOST]
        self._markets = [_Market(problem, candidates, home) for home in homes]

    def best(self) -> Placement:
        """All state lives on one device, so there is an extraction for each that could hold it."""
        seconds: dict[Placed, float] = {}
        for device, candidates in self._candidates.items():
            for candidate, own in self._costs[device].table(candidates).items():
                seconds[Placed(candidate, device)] = own + _trips_to_host(candidate, device)
        return min((each.best(seconds) for each in self._markets), key=lambda best: best.seconds)


def _trips_to_host(candidate: Candidate, device: str) -> float:
    values = () if candidate.kernel else (*candidate.inputs, *candidate.outputs)
    return sum(copies.copy_seconds(device, HOST, value.nbytes) for value in values)


class _Market:
    """The candidates and the copies for one home, as `Extraction` takes them."""

    def __init__(
        self, problem: Problem, candidates: Mapping[str, list[Candidate]], home: str
    ) -> None:
        self._problem, self._home = problem, home
        self._twins: dict[tuple[Node, str], Node] = {}
        self._steps: dict[Candidate, Placed | Copy] = {}
        for device, own in candidates.items():
            for candidate in own:
                # Positions are doubled, so that a copy has one between its producer and any reader.
                twin = dataclasses.replace(
                    candidate,
                    inputs=tuple(self._twin(value, device) for value in candidate.inputs),
                    outputs=tuple(self._twin(value, device) for value in candidate.outputs),
                    position=2 * candidate.position,
                    is_greedy=candidate.is_greedy and (device == home or candidate.is_steady),
                )
                self._steps[twin] = Placed(candidate, device)
        self._steps |= self._copies(candidates)
        values = copy.copy(problem.values)
        wanted = dict.fromkeys(destinations(problem, home))
        values.results = [self._twin(value, device) for value, device in wanted if value.size]
        self._extraction = Extraction(values, sorted(self._steps, key=lambda each: each.position))

    def _twin(self, value: Node, device: str) -> Node:
        if (value, device) not in self._twins:
            op = Op.INPUT if starts_on(self._problem, value, device, self._home) else Op.ALIAS
            self._twins[value, device] = Node(op, (), value.shape, value.dtype)
        return self._twins[value, device]

    def _copies(
        self, candidates: Mapping[str, list[Candidate]]
    ) -> Iterator[tuple[Candidate, Copy]]:
        """None of steady values, which each device computes once for itself."""
        problem = self._problem
        inputs = [problem.value_at[slot] for slot in range(problem.program.input_count)]
        for source, target in itertools.permutations(candidates, 2):
            ready = [(v, v.serial) for v in inputs if starts_on(problem, v, source, self._home)]
            ready += ((value, c.position) for c in candidates[source] for value in c.outputs)
            for value, made_at in dict.fromkeys(ready):
                if value.size and value not in problem.values.steady:
                    ends = (self._twin(value, source),), (self._twin(value, target),)
                    is_greedy = value.op is Op.INPUT or source == self._home
                    step = Candidate(*ends, (), None, is_greedy=is_greedy, position=2 * made_at + 1)
                    yield step, Copy(value, source, target)

    def best(self, seconds: Mapping[Placed, float]) -> Placement:
        table = {
            twin: step.seconds if isinstance(step, Copy) else seconds[step]
            for twin, step in self._steps.items()
        }
        chosen = self._extraction.best(table, SOLVER_SECONDS)
        total = sum(map(table.__getitem__, chosen))
        steps = [self._steps[twin] for twin in chosen]
        return Placement(steps, self._home, total, self._extraction.fallback)
