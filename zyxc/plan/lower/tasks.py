"""A program's kernels and checks as ordered tasks, and the buffer that holds each value."""

from __future__ import annotations

from collections.abc import Sequence

from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.plan.fusion.candidates import Candidate, KernelFactory
from zyxc.plan.fusion.values import END_POSITION
from zyxc.plan.lower.ordering import Task, topological_order
from zyxc.plan.lower.overlap import with_overlap
from zyxc.plan.subprograms.linking import Linked
from zyxc.tune.tunable import Generated


class Tasks:
    """`ordered` includes the copies that are needed. Values not in `buffers` are temporaries."""

    def __init__(
        self,
        linked: Linked,
        kernels: KernelFactory,
        inputs: Sequence[int],
        outputs: Sequence[int],
        may_recompute: bool = False,
    ) -> None:
        self._kernels = kernels
        program, value_at = linked.program, linked.value_at
        self.buffers = {value_at[slot]: buffer for slot, buffer in enumerate(inputs)}
        self._writers: dict[Node, Task] = {}
        # The results of a loop or a branch by position. Its own task writes them.
        self.results: dict[Node, dict[int, Node]] = {}
        for each in linked.candidates:
            if each.opaque_op is Op.RESULT:
                self.results.setdefault(each.inputs[0], {})[each.members[0].attr] = each.outputs[0]
        tasks = [self._task(each) for each in linked.candidates if each.opaque_op is not Op.RESULT]
        for check in program.checks:
            reads = [value_at[at] for at in (check.failed, *check.details)]
            writer = self._writers.get(reads[0])
            position = writer.candidate.position if writer and writer.candidate else -1
            tasks.append(Task(check.failure, reads, priority=position))
        updates = {}
        for slot, at in program.updates:
            state, value = value_at[slot], value_at[at]
            if value is not state and value.size:
                if value.op is Op.INPUT:  # It may itself be overwritten before it is read.
                    tasks.append(self._copy(value, None))
                    (value,) = tasks[-1].writes
                updates[state] = value
                self._try_in_place(state, value)
        taken = {value for task in tasks for value in task.overwrites.values()}
        # A host call takes its shapes from its buffers, and an output's may be a view's.
        on_host = {v for task in tasks if task.may_raise for v in (*task.reads, *task.writes)}
        for buffer, at in zip(outputs, program.outputs, strict=True):
            value = value_at[at]
            writer = self._writers.get(value)
            is_own = bool(writer and writer.candidate and not writer.candidate.is_invariant)
            is_own &= value not in on_host or value.shape == program.instructions[at].shape
            if is_own and value not in taken and value not in self.buffers:
                self.buffers[value] = buffer
            elif value.size:
                tasks.append(self._copy(value, buffer))

        for task in tasks if may_recompute else ():
            # A kernel that runs again may need the old value of a counter, as dropout does.
            if task.overwrites and all(value.size == 1 for value in task.reads):
                task.priority = END_POSITION
        self.ordered = topological_order(with_overlap(tasks))
        for task in self.ordered:
            for state, value in task.overwrites.items():
                self.buffers[value] = self.buffers[state]
                del updates[state]
        self.ordered += [self._copy(value, self.buffers[state]) for state, value in updates.items()]

    def _task(self, candidate: Candidate) -> Task:
        # A value that an earlier kernel already stores goes to a dead buffer.
        writes = [build.alias(v) if v in self._writers else v for v in candidate.outputs]
        writes += self.results.get(candidate.outputs[0], {}).values()
        task = Task(candidate, candidate.inputs, writes, candidate.priority)
        self._writers |= dict.fromkeys(writes, task)
        return task

    def _copy(self, value: Node, buffer: int | None) -> Task:
        candidate = self._kernels.copy(value)
        if buffer is not None:
            self.buffers[candidate.outputs[0]] = buffer
        return Task(candidate, [value], candidate.outputs, END_POSITION)

    def _try_in_place(self, state: Node, value: Node) -> None:
        task = self._writers.get(value)
        if task is None or task.candidate is None or value in task.overwrites.values():
            return
        kernel, reads = task.candidate.kernel, list(task.reads)
        is_shifted = dict(zip(reads, task.candidate.offsets, strict=False)).get(state)
        if kernel is None or task.candidate.is_invariant or is_shifted or reads.count(state) > 1:
            return
        if state not in reads or (
            isinstance(kernel, Generated)
            and kernel.generator.lowered.may_overwrite(
                reads.index(state), len(reads) + list(task.writes).index(value)
            )
        ):
            task.overwrites[state] = value
