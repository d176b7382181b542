"""Joint extraction over several devices, with a separate value for each (value, device) pair."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from zyxc.backends.devices import HOST
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.plan.extract.costs import Costs
from zyxc.plan.extract.integer_program import Extraction
from zyxc.plan.fusion.candidates import Candidate, find_candidates
from zyxc.plan.fusion.regions import is_matmul
from zyxc.plan.fusion.saturated import Problem
from zyxc.plan.placement import copies
from zyxc.tune.tunable import Generated

_MATMUL_WEIGHT = 100  # against one other op that is left on the host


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
    home: str  # the device that holds the state and runs the checks
    seconds: float
    fallback: str | None

    @property
    def repeated(self) -> list[Placed]:
        """The kernels of each replay."""
        return [x for x in self.steps if isinstance(x, Placed) and not x.candidate.is_invariant]

    @property
    def devices(self) -> list[str]:
        return sorted({device for _, device in self.repeated})


def starts_on(problem: Problem, value: Node, device: str, home: str) -> bool:
    """Whether `value` is an input that `device` has without a copy on each replay."""
    if value.op is not Op.INPUT:
        return False
    is_state = any(problem.value_at[slot] is value for slot, _ in problem.program.updates)
    return value in problem.values.invariant or device == (home if is_state else HOST)


def destinations(problem: Problem, home: str) -> list[tuple[Node, str]]:
    """Each of the program's results, and where it is wanted."""
    results, outputs = problem.program.results, len(problem.program.outputs)
    return [(problem.value_at[at], HOST if n < outputs else home) for n, at in enumerate(results)]


class JointExtraction:
    def __init__(self, problems: Mapping[str, Problem], costs: Mapping[str, Costs]) -> None:
        self._costs, problem = costs, problems[HOST]
        found = {d: find_candidates(p.values, p.kernels) for d, p in problems.items()}
        partial = [device for device in problems if problems[device].kernels.is_partial]
        self._obstacles = {
            (device, each.members): _obstacle(each) for device in partial for each in found[device]
        }
        self._candidates = found | {x: _feasible(found[x], problem) for x in partial}
        has_home = problem.program.updates or problem.program.checks
        homes = [device for device in problems if device not in partial] if has_home else [HOST]
        self._extractions = [_HomeExtraction(problem, self._candidates, home) for home in homes]

    def best(self, offloads: bool = False) -> Placement:
        """All state lives on one device, so there is an extraction for each that could hold it.

        If it `offloads`, as little as possible is left on the host, and time only breaks ties.
        """
        seconds: dict[Placed, float] = {}
        for device, candidates in self._candidates.items():
            for candidate, own in self._costs[device].table(candidates).items():
                seconds[Placed(candidate, device)] = own + _host_call_copies(candidate, device)
        if offloads:
            longest = max(filter(math.isfinite, seconds.values()), default=0.0)
            for placed in (each for each in seconds if each.device == HOST):
                weights = (_MATMUL_WEIGHT if is_matmul(x) else 1 for x in placed.candidate.members)
                seconds[placed] += 10 * longest * sum(weights)
        return min((x.best(seconds) for x in self._extractions), key=lambda best: best.seconds)

    def obstacle(self, candidate: Candidate, device: str) -> str | None:
        """What a partial `device` cannot take in the same work."""
        return self._obstacles.get((device, candidate.members))


def _obstacle(candidate: Candidate) -> str | None:
    kernel = candidate.kernel
    return kernel.generator.obstacle if isinstance(kernel, Generated) else "a host routine"


def _feasible(candidates: Sequence[Candidate], problem: Problem) -> list[Candidate]:
    """Those that a partial device can run. It cannot get invariant values by a copy."""
    found, missing = [], {value for value in problem.values.invariant if value.op is not Op.INPUT}
    for candidate in candidates:
        if _obstacle(candidate) is None and missing.isdisjoint(candidate.inputs):
            found.append(candidate)
            missing.difference_update(candidate.outputs)
    return found


def _host_call_copies(candidate: Candidate, device: str) -> float:
    values = () if candidate.kernel else (*candidate.inputs, *candidate.outputs)
    return sum(copies.copy_seconds(device, HOST, value.nbytes) for value in values)


class _HomeExtraction:
    """The extraction over all candidates and copies, given that the state lives on `home`."""

    def __init__(
        self, problem: Problem, candidates: Mapping[str, list[Candidate]], home: str
    ) -> None:
        self._problem, self._home = problem, home
        self._device_values: dict[tuple[Node, str], Node] = {}
        self._steps: dict[Candidate, Placed | Copy] = {}
        for device, own in candidates.items():
            for candidate in own:
                # Positions are doubled, so that a copy has one between its producer and any reader.
                proxy = dataclasses.replace(
                    candidate,
                    inputs=tuple(self._on_device(value, device) for value in candidate.inputs),
                    outputs=tuple(self._on_device(value, device) for value in candidate.outputs),
                    position=2 * candidate.position,
                    is_greedy=candidate.is_greedy and (device == home or candidate.is_invariant),
                )
                self._steps[proxy] = Placed(candidate, device)
        self._steps |= self._copies(candidates)
        values = copy.copy(problem.values)
        wanted = dict.fromkeys(destinations(problem, home))
        values.results = [self._on_device(value, device) for value, device in wanted if value.size]
        self._extraction = Extraction(values, sorted(self._steps, key=lambda each: each.position))

    def _on_device(self, value: Node, device: str) -> Node:
        if (value, device) not in self._device_values:
            op = Op.INPUT if starts_on(self._problem, value, device, self._home) else Op.ALIAS
            self._device_values[value, device] = Node(op, (), value.shape, value.dtype)
        return self._device_values[value, device]

    def _copies(
        self, candidates: Mapping[str, list[Candidate]]
    ) -> Iterator[tuple[Candidate, Copy]]:
        """Candidate copies. Invariant values have none, since each device computes its own."""
        problem = self._problem
        inputs = [problem.value_at[slot] for slot in range(problem.program.input_count)]
        for source, target in itertools.permutations(candidates, 2):
            ready = [(v, v.serial) for v in inputs if starts_on(problem, v, source, self._home)]
            ready += ((value, c.position) for c in candidates[source] for value in c.outputs)
            for value, made_at in dict.fromkeys(ready):
                if value.size and value not in problem.values.invariant:
                    ends = (self._on_device(value, source),), (self._on_device(value, target),)
                    is_greedy = value.op is Op.INPUT or source == self._home
                    step = Candidate(*ends, (), None, is_greedy=is_greedy, position=2 * made_at + 1)
                    yield step, Copy(value, source, target)

    def best(self, seconds: Mapping[Placed, float]) -> Placement:
        table = {
            proxy: step.seconds if isinstance(step, Copy) else seconds[step]
            for proxy, step in self._steps.items()
        }
        chosen = self._extraction.best(table)
        total = sum(map(table.__getitem__, chosen))
        steps = [self._steps[proxy] for proxy in chosen]
        return Placement(steps, self._home, total, self._extraction.fallback)
