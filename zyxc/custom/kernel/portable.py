"""A finished backend-independent kernel, and its lowering under each schedule."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence

from zyxc.custom.kernel.barriers import without_barriers
from zyxc.custom.kernel.gpu_mapping import map_to_groups, map_to_threads
from zyxc.custom.kernel.vectorize import vectorize
from zyxc.graph.node import Shape, TensorType
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.ir.listing import listing
from zyxc.kernel.ir.loops import (
    Buffer,
    Function,
    If,
    Kind,
    Loop,
    LoopKernel,
    Space,
    Statement,
    Store,
    loops_in,
    map_bodies,
    walk,
)


class Portable:
    def __init__(self, parameters: Mapping[Buffer, Shape], function: Function, lanes: int) -> None:
        inputs, outputs = (
            [buffer for buffer in parameters if buffer.space is space]
            for space in (Space.INPUT, Space.OUTPUT)
        )
        written = {each.access.buffer for each in walk(function.body) if isinstance(each, Store)}
        if unset := [buffer.name for buffer in outputs if buffer not in written]:
            raise ValueError(f"Kernel: nothing is stored in {', '.join(unset)}; write every output")
        if not outputs:
            raise ValueError("Kernel: there is no output; declare one with kernel.output()")
        self.inputs = [TensorType(parameters[buffer], buffer.dtype) for buffer in inputs]
        self.outputs = [TensorType(parameters[buffer], buffer.dtype) for buffer in outputs]
        self._arguments = (*inputs, *outputs)
        self._function = Function(list(function.body), list(function.locals))
        self._lanes = lanes
        loops = {each.kind: each for each in loops_in(function.body)}
        self.groups = loops[Kind.GROUP].variable.extent
        self.has_threads = Kind.THREAD in loops
        self.work = _work(function.body)

    @functools.cached_property
    def digest(self) -> str:
        text = listing(LoopKernel(self._arguments, (self._function,)))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def on_cpu(self, schedule: Mapping[str, int]) -> LoopKernel:
        """Groups are divided among the thread pool, and each runs its threads as loops."""
        buffers = list(self._function.locals)
        body = self._scheduled(without_barriers(self._function.body, buffers), schedule)
        return LoopKernel(self._arguments, (Function(body, buffers, schedule["threads"]),))

    def in_gpu_groups(self, target: GpuTarget) -> LoopKernel | None:
        return map_to_groups(self._arguments, self._function, target)

    def in_gpu_threads(self, target: GpuTarget) -> LoopKernel:
        return map_to_threads(self._arguments, self._function, target)

    def _scheduled(self, body: Sequence[Statement], schedule: Mapping[str, int]) -> list[Statement]:
        result: list[Statement] = []
        for statement in body:
            match statement:
                case Loop(kind=kind, body=inner):
                    within = {each.kind for each in loops_in(inner)}
                    unroll = 1 if within or kind is Kind.GROUP else schedule["unroll"]
                    loop = statement._replace(body=self._scheduled(inner, schedule), unroll=unroll)
                    is_simd = kind is Kind.THREAD and kind not in within and schedule["vectorize"]
                    result += (is_simd and vectorize(loop, self._lanes)) or [loop]
                case _:
                    result.append(map_bodies(statement, lambda x: self._scheduled(x, schedule)))
        return result


def _work(body: Sequence[Statement]) -> int:
    """An upper bound on the number of statements executed."""
    work = len(body)
    for statement in body:
        if isinstance(statement, Loop):
            work += max(0, statement.variable.extent) * _work(statement.body)
        elif isinstance(statement, If):
            work += _work(statement.then)
    return work
