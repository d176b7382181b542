"""What patterns' callbacks returned for a plan. A cached plan is valid only while they agree."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zyxc.backends.protocol import Backend
from zyxc.egraph import Operand
from zyxc.egraph.match.patterns import traced
from zyxc.graph.dtypes import Scalar
from zyxc.kernel.template import Schedule
from zyxc.plan.patterns.registry import PatternKernel, RegisteredPattern


def pattern_kernel_for(
    entry: RegisteredPattern, inputs: Sequence[Operand], scalars: Sequence[float], backend: Backend
) -> PatternKernel | None:
    program = traced(entry.pattern, inputs, scalars)
    is_strict = not entry.is_built_in
    return entry.make_kernel(program, tuple(scalars), backend, is_strict) if program else None


class CallbackAnswer(NamedTuple):
    """What a pattern's callbacks returned for one set of input types and scalars."""

    pattern: str
    inputs: tuple[Operand, ...]
    scalars: tuple[Scalar, ...]
    answer: str
    schedules: tuple[Schedule, ...]  # those that were tried; each identifies its code


def answer_of(kernel: PatternKernel | None) -> str:
    return f"{kernel.key} {kernel.estimated_seconds}" if kernel else "refused"


def answers_unchanged(
    answers: Iterable[CallbackAnswer], entries: Iterable[RegisteredPattern], backend: Backend
) -> bool:
    """Whether every pattern would answer as it did."""
    named = {entry.name: entry for entry in entries}
    for pattern, inputs, scalars, answer, schedules in answers:
        kernel = pattern_kernel_for(named[pattern], inputs, scalars, backend)
        if answer_of(kernel) != answer:
            return False
        if kernel and any(kernel.canonicalize(schedule) != schedule for schedule in schedules):
            return False
    return True
