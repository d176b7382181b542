"""What a plan took from the patterns' callbacks, so that a later process can ask them again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from zyxc.backends.protocol import Backend
from zyxc.egraph import Operand
from zyxc.egraph.patterns import traced
from zyxc.graph.dtypes import DType
from zyxc.kernel.template import Schedule
from zyxc.plan.registry import Offer, Registered


def offer_for(
    entry: Registered, inputs: Sequence[Operand], scalars: Sequence[float], backend: Backend
) -> Offer | None:
    program = traced(entry.pattern, inputs, scalars)
    return entry.offer(program, tuple(scalars), backend, not entry.is_built_in) if program else None


class Sighting(NamedTuple):
    """A pattern's answer to one match, wherever in the program that occurs."""

    pattern: str
    inputs: tuple[Operand, ...]
    scalars: tuple[float, ...]
    answer: str
    schedules: tuple[Schedule, ...]  # those that were tried, which name their code

    def to_json(self) -> list[Any]:
        inputs = [[shape, dtype.name] for shape, dtype in self.inputs]
        return [self.pattern, inputs, self.scalars, self.answer, self.schedules]

    @classmethod
    def from_json(cls, data: list[Any]) -> Sighting:
        pattern, inputs, scalars, answer, schedules = data
        operands = tuple(Operand(tuple(shape), DType[dtype]) for shape, dtype in inputs)
        return cls(pattern, operands, tuple(scalars), answer, tuple(schedules))


def answer_of(offer: Offer | None) -> str:
    return f"{offer.key} {offer.estimated_seconds}" if offer else "refused"


def still_hold(
    sightings: Iterable[Sighting], entries: Iterable[Registered], backend: Backend
) -> bool:
    """Whether every pattern would answer as it did."""
    named = {entry.name: entry for entry in entries}
    for pattern, inputs, scalars, answer, schedules in sightings:
        offer = offer_for(named[pattern], inputs, scalars, backend)
        if answer_of(offer) != answer:
            return False
        if offer and any(offer.settled(schedule) != schedule for schedule in schedules):
            return False
    return True
