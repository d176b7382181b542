"""Partitioning placed kernels into stages, each an executable for one device."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.backends.devices import HOST
from zyxc.backends.multi_device import MultiDeviceExecutable, Stage, Transfer
from zyxc.graph import build
from zyxc.graph.node import Node, TensorType, type_text
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction, Program
from zyxc.plan.extract.costs import Costs
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.fusion.saturated import Problem
from zyxc.plan.lower.assembly import assemble
from zyxc.plan.placement.joint import Copy, Placed, Placement, destinations, starts_on
from zyxc.plan.plan import PlannedKernel
from zyxc.plan.subprograms.linking import Linked

_Location = tuple[Node, str]  # a value on a device


class _StageKey(NamedTuple):
    """Identifies and orders stages. A GPU goes first, since it runs asynchronously to the host."""

    level: int  # copies on the longest path to it
    is_host: bool
    device: str

    @classmethod
    def of(cls, level: int, device: str) -> _StageKey:
        return cls(level, device == HOST, device)


class Partition:
    def __init__(
        self, placement: Placement, problems: Mapping[str, Problem], costs: Mapping[str, Costs]
    ) -> None:
        self.kernels: list[PlannedKernel] = []
        self.setup: list[PlannedKernel] = []
        self._problems, self._costs, self._home = problems, costs, placement.home
        self._problem = problem = problems[HOST]
        self._states = [problem.value_at[slot] for slot, _ in problem.program.updates]
        self._numbers: dict[_Location, int] = {}
        self._levels: dict[_Location, int] = {}
        self._producers: dict[_Location, Candidate] = {}
        self._members: dict[_StageKey, list[Candidate]] = {}
        self._copies: list[Copy] = []
        for step in placement.steps:
            self._add(step)

        program, boundary = problem.program, destinations(problem, placement.home)
        outputs, finals = boundary[: len(program.outputs)], boundary[len(program.outputs) :]
        at_home = (key.level for key in self._members if key.device == self._home)
        last = max([0, *at_home, *map(self._level, finals)])
        self._final = _StageKey.of(last, self._home) if finals else None
        self._reads = {key: _inputs_of(members) for key, members in self._members.items()}
        if self._final:
            self._reads.setdefault(self._final, []).extend([*self._states, *(v for v, _ in finals)])
        self._exports = self._exported([*outputs, *((c.value, c.source) for c in self._copies)])
        self.executable = self._executable(outputs)

    def _level(self, location: _Location) -> int:
        return self._levels.get(location, 0)

    def _number(self, location: _Location) -> int:
        return self._numbers.setdefault(location, len(self._numbers))

    def _add(self, step: Placed | Copy) -> None:
        if isinstance(step, Copy):
            if (step.value, step.device) not in self._levels:
                # A copy of a copy might as well start from the original.
                location = step.value, step.source
                origins = (c.source for c in self._copies if (c.value, c.device) == location)
                step = step._replace(source=next(origins, step.source))
                self._levels[step.value, step.device] = self._level((step.value, step.source)) + 1
                self._copies.append(step)
            return
        candidate, device = step
        # A value that is already on the device goes to a dead buffer.
        outputs = [build.alias(v) if (v, device) in self._levels else v for v in candidate.outputs]
        candidate = dataclasses.replace(candidate, outputs=tuple(outputs))
        level = max((self._level((value, device)) for value in candidate.inputs), default=0)
        for value in outputs:
            self._levels[value, device], self._producers[value, device] = level, candidate
        if not candidate.is_invariant:
            self._members.setdefault(_StageKey.of(level, device), []).append(candidate)

    def _exported(self, wanted: Iterable[_Location]) -> dict[_StageKey, dict[Node, None]]:
        """Each stage's outputs. Invariant values are left out: each stage computes its own."""
        read = (
            (value, key.device)
            for key, values in self._reads.items()
            for value in values
            if self._level((value, key.device)) < key.level
            and value not in self._problem.values.invariant
        )
        exports: dict[_StageKey, dict[Node, None]] = {}
        for value, device in filter(self._producers.__contains__, (*wanted, *read)):
            exports.setdefault(_StageKey.of(self._level((value, device)), device), {})[value] = None
        return exports

    def _executable(self, outputs: Sequence[_Location]) -> MultiDeviceExecutable:
        problem, program = self._problem, self._problem.program
        stages, arrivals = [], sorted(self._copies, key=lambda c: self._level((c.value, c.device)))
        for key in sorted({*self._reads, *self._exports}):
            while arrivals and self._level((arrivals[0].value, arrivals[0].device)) <= key.level:
                self.kernels.append(_planned_copy(arrivals.pop(0)))
            stages.append(self._stage(key))
        self.kernels += map(_planned_copy, arrivals)
        slots = [problem.value_at[slot] for slot in range(program.input_count)]
        locations = [
            [(value, d) for d in self._problems if starts_on(problem, value, d, self._home)]
            for value in slots
        ]
        return MultiDeviceExecutable(
            tuple(stages),
            tuple(
                Transfer(self._number((value, source)), self._number((value, device)), device)
                for value, source, device in self._copies
            ),
            tuple(tuple(map(self._number, each)) for each in locations),
            tuple(
                (self._number(location), TensorType(*program.instructions[at][2:4]))
                for location, at in zip(outputs, program.outputs, strict=True)
            ),
            self._home,
        )

    def _stage(self, key: _StageKey) -> Stage:
        device, exports = key.device, list(self._exports.get(key, ()))
        members = dict.fromkeys(self._members.get(key, ()))
        wanted = [*self._reads.get(key, ()), *exports]
        for value in wanted:
            producer = self._producers.get((value, device))
            if producer and producer.is_invariant and producer not in members:
                members[producer] = None
                wanted += producer.inputs
        made = {value for member in members for value in member.outputs}
        inputs = [value for value in dict.fromkeys(wanted) if value not in made]
        kept = {*self._problem.values.invariant, *self._states}
        inputs.sort(key=kept.__contains__)
        program, value_at = self._program(inputs, exports, is_final=key == self._final)
        chosen, costs = sorted(members, key=lambda each: each.position), self._costs[device]
        executable, kernels, _ = assemble(
            Linked(program, value_at, chosen), self._problems[device].kernels, costs
        )
        for kernel in kernels:
            (self.setup if kernel.is_invariant else self.kernels).append(
                costs.planned(kernel, device)
            )
        taken = tuple(self._number((value, device)) for value in inputs)
        given = tuple(self._number((value, device)) for value in exports)
        per_replay = len(set(inputs) - kept)
        return Stage(device, executable, taken, given, per_replay, key == self._final)

    def _program(
        self, inputs: Sequence[Node], exports: Sequence[Node], is_final: bool
    ) -> tuple[Program, dict[int, Node]]:
        """A program with only the stage's inputs and results, which is all that assembly reads."""
        whole, value_at = self._problem.program, self._problem.value_at
        boundary = [*inputs, *exports, *(value_at[at] for at in whole.results if is_final)]
        place = {value: at for at, value in reversed(list(enumerate(boundary)))}
        moved = {at: place[value] for at, value in value_at.items() if value in place}
        program = Program(
            tuple(Instruction(Op.INPUT, (), v.shape, v.dtype, at) for at, v in enumerate(boundary)),
            len(inputs),
            tuple(place[value] for value in exports),
            tuple(check.renumbered(moved) for check in whole.checks if is_final),
            tuple((moved[slot], moved[at]) for slot, at in whole.updates if is_final),
            tuple(at for at, value in enumerate(inputs) if value in self._problem.values.invariant),
        )
        return program, dict(enumerate(boundary))


def _inputs_of(members: Iterable[Candidate]) -> list[Node]:
    return list(itertools.chain.from_iterable(member.inputs for member in members))


def _planned_copy(copy: Copy) -> PlannedKernel:
    name = f"copy from {copy.source} {type_text(copy.value.shape, copy.value.dtype)}"
    return PlannedKernel(name, ("copy",), copy.device, "", {}, copy.seconds, measured=True)
