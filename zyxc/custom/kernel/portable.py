"""A finished kernel, and its loops on a CPU under each schedule."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence

from zyxc.backends.executable import Form, Routine
from zyxc.backends.protocol import Backend
from zyxc.custom.kernel.barriers import without_barriers
from zyxc.custom.kernel.lanes import in_lanes
from zyxc.graph.node import Shape
from zyxc.kernel.listing import listing
from zyxc.kernel.loops import (
    Buffer,
    Function,
    If,
    Kind,
    Loop,
    LoopKernel,
    Space,
    Statement,
    Store,
    walk,
)
from zyxc.kernel.template import Schedule

# Fewer statements than this are over before another thread has started.
_WORTH_SHARING = 20_000


class Portable:
    def __init__(self, parameters: Mapping[Buffer, Shape], function: Function, lanes: int) -> None:
        inputs, outputs = (
            [buffer for buffer in parameters if buffer.space is space]
            for space in (Space.INPUT, Space.OUTPUT)
        )
        written = {each.access.buffer for each in walk(function.body) if isinstance(each, Store)}
        if idle := [buffer.name for buffer in outputs if buffer not in written]:
            raise ValueError(f"Kernel: nothing is stored in {', '.join(idle)}; write every output")
        if not outputs:
            raise ValueError("Kernel: there is no output; declare one with kernel.output()")
        self.inputs = [Form(parameters[buffer], buffer.dtype) for buffer in inputs]
        self.outputs = [Form(parameters[buffer], buffer.dtype) for buffer in outputs]
        self._arguments = (*inputs, *outputs)
        self._function = Function(list(function.body), list(function.locals))
        self._lanes = lanes
        loops = {each.kind: each for each in walk(function.body) if isinstance(each, Loop)}
        self.groups = loops[Kind.GROUP].variable.extent
        self.has_threads = Kind.THREAD in loops
        self.work = _work(function.body)

    @functools.cached_property
    def digest(self) -> str:
        text = listing(LoopKernel(self._arguments, (self._function,)))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def on_cpu(self, schedule: Mapping[str, int]) -> LoopKernel:
        """The groups are shared among the pool, and each runs its threads as loops."""
        buffers = list(self._function.locals)
        body = self._scheduled(without_barriers(self._function.body, buffers), schedule)
        return LoopKernel(self._arguments, (Function(body, buffers, schedule["threads"]),))

    def _scheduled(self, body: Sequence[Statement], schedule: Mapping[str, int]) -> list[Statement]:
        result: list[Statement] = []
        for statement in body:
            match statement:
                case Loop(kind=kind, body=inner):
                    within = {each.kind for each in walk(inner) if isinstance(each, Loop)}
                    unroll = 1 if within or kind is Kind.GROUP else schedule["unroll"]
                    loop = statement._replace(body=self._scheduled(inner, schedule), unroll=unroll)
                    widens = kind is Kind.THREAD and kind not in within and schedule["vectorize"]
                    result += (widens and in_lanes(loop, self._lanes)) or [loop]
                case If(conditions, then, otherwise):
                    sides = (self._scheduled(side, schedule) for side in (then, otherwise))
                    result.append(If(conditions, *sides))
                case _:
                    result.append(statement)
        return result


class OnBackend:
    """A kernel as the tuner sees it: the schedules that make a difference, and their code."""

    def __init__(self, kernel: Portable, backend: Backend) -> None:
        self._kernel, self._backend = kernel, backend
        self._routines: dict[tuple[int, ...], Routine] = {}
        self.digest = kernel.digest
        most = max(1, min(backend.target.threads, kernel.groups))
        counts = tuple(sorted({most, *(4**power for power in range(4) if 4**power < most)}))
        self.space: dict[str, tuple[int, ...]] = {"threads": counts, "unroll": (1, 2, 4)}
        first = {"threads": most if kernel.work >= _WORTH_SHARING else 1, "unroll": 1}
        if kernel.has_threads:
            self.space["vectorize"], first["vectorize"] = (0, 1), 1
        others = [first | {name: x} for name, values in self.space.items() for x in values]
        self.guesses = [first, *(other for other in others if other != first)]

    def settled(self, schedule: Mapping[str, object]) -> Schedule | None:
        checked = {}
        for name, choices in self.space.items():
            value = schedule.get(name)
            if type(value) is not int or value not in choices:
                return None
            checked[name] = value
        return checked

    def routine(self, schedule: Schedule) -> Routine:
        key = tuple(schedule[name] for name in self.space)
        if key not in self._routines:
            self._routines[key] = self._backend.render(self._kernel.on_cpu(schedule))
        return self._routines[key]


def _work(body: Sequence[Statement]) -> int:
    """The most statements that may run."""
    work = len(body)
    for statement in body:
        if isinstance(statement, Loop):
            work += max(0, statement.variable.extent) * _work(statement.body)
        elif isinstance(statement, If):
            work += _work(statement.then)
    return work
