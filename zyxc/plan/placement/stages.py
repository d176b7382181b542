"""From placed kernels to stages: runs of them on one device, each an executable of its own."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.backends.devices import HOST
from zyxc.backends.executable import Form
from zyxc.backends.split import Split, Stage, Transfer
from zyxc.graph import build
from zyxc.graph.node import Node, form
from zyxc.graph.ops import Op
from zyxc.graph.program import Check, Instruction, Program
from zyxc.plan.assembly import Problem, assemble
from zyxc.plan.candidates import Candidate
from zyxc.plan.costs import Costs
from zyxc.plan.placement.joint import Copy, Placed, Placement, destinations, starts_on
from zyxc.plan.plan import PlannedKernel

_Spot = tuple[Node, str]  # a value on a device


class _Turn(NamedTuple):
    """Names a stage, and sorts it. A GPU goes first, since it works on while the host does."""

    level: int  # copies on the longest path to it
    is_host: bool
    device: str

    @classmethod
    def of(cls, level: int, device: str) -> _Turn:
        return cls(level, device == HOST, device)


class Staging:
    def __init__(
        self, placement: Placement, problems: Mapping[str, Problem], costs: Mapping[str, Costs]
    ) -> None:
        self.kernels: list[PlannedKernel] = []
        self.setup: list[PlannedKernel] = []
        self._problems, self._costs, self._home = problems, costs, placement.home
        self._problem = problem = problems[HOST]
        self._states = [problem.value_at[slot] for slot, _ in problem.program.updates]
        self._numbers: dict[_Spot, int] = {}
        self._levels: dict[_Spot, int] = {}
        self._makers: dict[_Spot, Candidate] = {}
        self._members: dict[_Turn, list[Candidate]] = {}
        self._copies: list[Copy] = []
        for step in placement.steps:
            self._take(step)

        program, ends = problem.program, destinations(problem, placement.home)
        outputs, finals = ends[: len(program.outputs)], ends[len(program.outputs) :]
        at_home = (turn.level for turn in self._members if turn.device == self._home)
        last = max([0, *at_home, *map(self._level, finals)])
        self._final = _Turn.of(last, self._home) if finals else None
        self._reads = {turn: _inputs_of(members) for turn, members in self._members.items()}
        if self._final:
            self._reads.setdefault(self._final, []).extend([*self._states, *(v for v, _ in finals)])
        self._exports = self._exported([*outputs, *((c.value, c.source) for c in self._copies)])
        self.split = self._split(outputs)

    def _level(self, spot: _Spot) -> int:
        return self._levels.get(spot, 0)

    def _number(self, spot: _Spot) -> int:
        return self._numbers.setdefault(spot, len(self._numbers))

    def _take(self, step: Placed | Copy) -> None:
        if isinstance(step, Copy):
            if (step.value, step.device) not in self._levels:
                # A copy of a copy might as well start from the original.
                spot = step.value, step.source
                origins = (c.source for c in self._copies if (c.value, c.device) == spot)
                step = step._replace(source=next(origins, step.source))
                self._levels[step.value, step.device] = self._level((step.value, step.source)) + 1
                self._copies.append(step)
            return
        candidate, device = step
        # What the device has already, from a copy or an earlier kernel, is written to nowhere.
        outputs = [build.alias(v) if (v, device) in self._levels else v for v in candidate.outputs]
        candidate = dataclasses.replace(candidate, outputs=tuple(outputs))
        level = max((self._level((value, device)) for value in candidate.inputs), default=0)
        for value in outputs:
            self._levels[value, device], self._makers[value, device] = level, candidate
        if not candidate.is_steady:
            self._members.setdefault(_Turn.of(level, device), []).append(candidate)

    def _exported(self, wanted: Iterable[_Spot]) -> dict[_Turn, dict[Node, None]]:
        """What each stage hands on. Steady values it makes for itself, and so need no handing."""
        read = (
            (value, turn.device)
            for turn, values in self._reads.items()
            for value in values
            if self._level((value, turn.device)) < turn.level
            and value not in self._problem.values.steady
        )
        exports: dict[_Turn, dict[Node, None]] = {}
        for value, device in filter(self._makers.__contains__, (*wanted, *read)):
            exports.setdefault(_Turn.of(self._level((value, device)), device), {})[value] = None
        return exports

    def _split(self, outputs: Sequence[_Spot]) -> Split:
        problem, program = self._problem, self._problem.program
        stages, arrivals = [], sorted(self._copies, key=lambda c: self._level((c.value, c.device)))
        for turn in sorted({*self._reads, *self._exports}):
            while arrivals and self._level((arrivals[0].value, arrivals[0].device)) <= turn.level:
                self.kernels.append(_shown(arrivals.pop(0)))
            stages.append(self._stage(turn))
        self.kernels += map(_shown, arrivals)
        slots = [problem.value_at[slot] for slot in range(program.input_count)]
        spots = [
            [(value, d) for d in self._problems if starts_on(problem, value, d, self._home)]
            for value in slots
        ]
        return Split(
            tuple(stages),
            tuple(
                Transfer(self._number((value, source)), self._number((value, device)), device)
                for value, source, device in self._copies
            ),
            tuple(tuple(map(self._number, each)) for each in spots),
            tuple(
                (self._number(spot), Form(*program.instructions[at][2:4]))
                for spot, at in zip(outputs, program.outputs, strict=True)
            ),
            self._home,
        )

    def _stage(self, turn: _Turn) -> Stage:
        device, exports = turn.device, list(self._exports.get(turn, ()))
        members = dict.fromkeys(self._members.get(turn, ()))
        wanted = [*self._reads.get(turn, ()), *exports]
        for value in wanted:
            maker = self._makers.get((value, device))
            if maker and maker.is_steady and maker not in members:
                members[maker] = None
                wanted += maker.inputs
        made = {value for member in members for value in member.outputs}
        inputs = [value for value in dict.fromkeys(wanted) if value not in made]
        kept = {*self._problem.values.steady, *self._states}
        inputs.sort(key=kept.__contains__)
        program, value_at = self._program(inputs, exports, is_final=turn == self._final)
        problem = dataclasses.replace(self._problems[device], program=program, value_at=value_at)
        chosen, costs = sorted(members, key=lambda each: each.position), self._costs[device]
        executable, kernels = assemble(problem, chosen, costs.routine)
        for kernel in kernels:
            (self.setup if kernel.is_steady else self.kernels).append(costs.planned(kernel, device))
        taken = tuple(self._number((value, device)) for value in inputs)
        given = tuple(self._number((value, device)) for value in exports)
        passing = len(set(inputs) - kept)
        return Stage(device, executable, taken, given, passing, turn == self._final)

    def _program(
        self, inputs: Sequence[Node], exports: Sequence[Node], is_final: bool
    ) -> tuple[Program, dict[int, Node]]:
        """The ends of a stage, which is all that assembly reads of a program."""
        whole, value_at = self._problem.program, self._problem.value_at
        ends = [*inputs, *exports, *(value_at[at] for at in whole.results if is_final)]
        place = {value: at for at, value in reversed(list(enumerate(ends)))}
        moved = {at: place[value] for at, value in value_at.items() if value in place}
        checks = (
            Check(failure, moved[failed], tuple(moved[at] for at in details))
            for failure, failed, details in whole.checks
        )
        program = Program(
            tuple(Instruction(Op.INPUT, (), v.shape, v.dtype, at) for at, v in enumerate(ends)),
            len(inputs),
            tuple(place[value] for value in exports),
            tuple(checks) if is_final else (),
            tuple((moved[slot], moved[at]) for slot, at in whole.updates if is_final),
        )
        return program, dict(enumerate(ends))


def _inputs_of(members: Iterable[Candidate]) -> list[Node]:
    return list(itertools.chain.from_iterable(member.inputs for member in members))


def _shown(copy: Copy) -> PlannedKernel:
    name = f"copy from {copy.source} {form(copy.value.shape, copy.value.dtype)}"
    return PlannedKernel(name, ("copy",), copy.device, "", {}, copy.seconds, measured=True)
