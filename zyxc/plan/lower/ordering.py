"""Ordering a plan's kernels, with state updated in place wherever that is safe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from zyxc.graph.node import Node
from zyxc.graph.ops import Call, Failure
from zyxc.plan.fusion.candidates import Candidate


@dataclass(eq=False)
class Task:
    """A kernel, a host call, a wait or a check. A value is written by at most one task."""

    action: Candidate | Call | Failure
    reads: Sequence[Node]
    writes: Sequence[Node] = ()
    priority: int = 0
    # In-place updates: for a state input, which of `writes` is stored in its buffer.
    overwrites: dict[Node, Node] = field(default_factory=dict)
    # Dependencies besides the writers of its operands.
    after: list[Task] = field(default_factory=list)

    @property
    def candidate(self) -> Candidate | None:
        return self.action if isinstance(self.action, Candidate) else None

    @property
    def may_raise(self) -> bool:
        """A loop may, too: it can be interrupted."""
        return not self.candidate or self.candidate.kernel is None


def topological_order(tasks: Sequence[Task]) -> list[Task]:
    """By priority, as far as dependencies allow. Overwrites that no order makes safe are dropped.

    A task that overwrites state follows the other readers of that state, and all that may raise.
    """
    writers = {value: task for task in tasks for value in task.writes}
    readers: dict[Node, list[Task]] = {}
    for task in tasks:
        for value in task.reads:
            readers.setdefault(value, []).append(task)
    raising = [task for task in tasks if task.may_raise]

    def before(task: Task) -> list[tuple[Task, bool]]:
        """The predecessors, and whether each is only a hazard of an in-place update."""
        needed = [(writers[value], False) for value in task.reads if value in writers]
        needed += [(earlier, False) for earlier in task.after]
        hazards = [reader for state in task.overwrites for reader in readers.get(state, ())]
        hazards += raising if task.overwrites else ()
        return [*((other, True) for other in hazards if other is not task), *reversed(needed)]

    done: dict[Task, None] = {}
    for first in sorted(tasks, key=lambda task: task.priority):
        # The depth-first stack: each task, its unvisited predecessors, and if it was a hazard.
        path = {} if first in done else {first: (before(first), False)}
        while path:
            task = next(reversed(path))
            waits, _ = path[task]
            if not waits:
                del path[task]
                done[task] = None
                continue
            other, is_hazard = waits.pop()
            if other in path:
                # A cycle. Dependencies alone have none, so give up the last overwrite on it.
                while not is_hazard:
                    _, (_, is_hazard) = path.popitem()
                culprit = next(reversed(path))
                culprit.overwrites.clear()
                path[culprit] = before(culprit), path[culprit][1]
            elif other not in done:
                path[other] = before(other), is_hazard
    return list(done)
