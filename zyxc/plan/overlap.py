"""Ordering a plan's collectives, so that each bucket travels while other kernels run."""

import itertools
from collections.abc import Sequence

from zyxc.backends.executable import WAIT
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Failure
from zyxc.plan.candidates import Candidate
from zyxc.plan.ordering import Task
from zyxc.plan.values import AT_THE_END

_QUICK = ELEMENTWISE | VIEWS


def with_overlap(tasks: Sequence[Task]) -> list[Task]:
    """The tasks, with each collective sent as early and awaited as late as it can be.

    They are sent in the order of the trace, whichever kernels were chosen.
    """
    turns = {
        task.action.members[0].attr.parameters[-1]: task
        for task in tasks
        if isinstance(task.action, Candidate) and task.action.is_collective
    }
    if not turns:
        return list(tasks)
    sends = [turns[turn] for turn in sorted(turns)]
    _hold_back_overwrites(tasks, max(send.priority for send in sends))
    waits = {
        send.writes[0]: Task(WAIT, send.writes, (), AT_THE_END, after=[send]) for send in sends
    }
    for task in tasks:
        task.after += [waits[value] for value in task.reads if value in waits]
    for send in sends:
        send.priority = _ready_at(send.reads)
    for earlier, send in itertools.pairwise(sends):
        send.after.append(earlier)
        send.priority = max(send.priority, earlier.priority)
    # Only a collective that is still to be sent can tell the other ranks of a failed check.
    for check in (task for task in tasks if isinstance(task.action, Failure)):
        check.priority = min(check.priority, sends[-1].priority)
    others = [task for task in tasks if task not in sends]
    return [*others, *sends, *waits.values()]


def _ready_at(operands: Sequence[Node]) -> int:
    """The position of the last real work behind a bucket. A cast or a scale is drawn forward."""

    def is_work(node: Node) -> bool:
        return node.op not in _QUICK

    work = [node for node in ancestors(operands, is_work) if is_work(node) and node.inputs]
    return work[-1].serial if work else -1


def _hold_back_overwrites(tasks: Sequence[Task], last_send: int) -> None:
    """State changes only after every wait, so an early overwrite would draw them forward."""
    read = {value for task in tasks for value in task.reads}
    for task in tasks:
        if task.overwrites and task.priority < last_send:
            if read.isdisjoint(task.writes):
                task.priority = last_send
            else:
                task.overwrites.clear()
