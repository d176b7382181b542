"""Overlapping communication with computation, by ordering a plan's collectives."""

import itertools
from collections.abc import Sequence

from zyxc.backends.executable import WAIT
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Failure
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.fusion.values import END_POSITION
from zyxc.plan.lower.ordering import Task

_CHEAP_OPS = ELEMENTWISE | VIEWS


def with_overlap(tasks: Sequence[Task]) -> list[Task]:
    """The tasks, with each collective sent as early and awaited as late as it can be.

    They are sent in the order of the trace, whichever kernels were chosen.
    """
    by_sequence = {
        task.action.members[0].attr.parameters[-1]: task
        for task in tasks
        if isinstance(task.action, Candidate) and task.action.is_collective
    }
    if not by_sequence:
        return list(tasks)
    sends = [by_sequence[number] for number in sorted(by_sequence)]
    _delay_overwrites(tasks, max(send.priority for send in sends))
    waits = {
        send.writes[0]: Task(WAIT, send.writes, (), END_POSITION, after=[send]) for send in sends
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
    """The position of the last costly op that a bucket needs. Casts and scaling move earlier."""

    def is_work(node: Node) -> bool:
        return node.op not in _CHEAP_OPS

    work = [node for node in ancestors(operands, is_work) if is_work(node) and node.inputs]
    return work[-1].serial if work else -1


def _delay_overwrites(tasks: Sequence[Task], last_send: int) -> None:
    """In-place updates follow every wait, so an early one would pull the waits forward."""
    read = {value for task in tasks for value in task.reads}
    for task in tasks:
        if task.overwrites and task.priority < last_send:
            if read.isdisjoint(task.writes):
                task.priority = last_send
            else:
                task.overwrites.clear()
