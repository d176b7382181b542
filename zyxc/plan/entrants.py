"""The patterns' kernels at each place where they match, and the work that they would take over."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from zyxc.backends.protocol import Backend
from zyxc.egraph import Match, Operand
from zyxc.graph.node import Node
from zyxc.graph.ops import LEAVES, VIEWS
from zyxc.plan.broadcasts import broadcasts_alike
from zyxc.plan.candidates import Candidate
from zyxc.plan.registry import Offer, Registered
from zyxc.plan.sightings import offer_for
from zyxc.plan.values import Values


class Site:
    """One match, among the values of a program."""

    def __init__(self, match: Match, values: Values) -> None:
        self.inputs, self.outputs = match.inputs, match.outputs
        self.members = tuple(values.between(self.inputs, self.outputs))
        self.is_steady = values.steady.issuperset((*self.inputs, *self.outputs))
        # What runs once cannot wait for an output of a kernel that runs on each replay.
        self.useful = [v for v in self.outputs if self.is_steady or v not in values.steady]
        self._detour, self.ends = _ways_back(self.useful, values)
        inner = (v for v in self.members if v.op not in LEAVES | VIEWS and v not in values.free)
        self.work = {*inner, *self.ends}

    def is_avoided_by(self, candidate: Candidate) -> bool:
        """Whether a generated kernel computes an output, or goes around one."""
        own = {*candidate.covers, *candidate.outputs}
        return not own.isdisjoint(self.useful) or (
            not own.isdisjoint(self.ends)
            and self._detour.isdisjoint((*candidate.inputs, *candidate.members))
        )


def _ways_back(outputs: Sequence[Node], values: Values) -> tuple[set[Node], set[Node]]:
    """Preferred forms may go around `outputs`. The way through them, and where it rejoins those."""
    ends = values.needed.intersection(outputs)
    detour = set(outputs) - ends
    for value in values.users if detour else ():
        ways = (value, *values.other_forms.get(value, ()))
        if any(not detour.isdisjoint(way.inputs) for way in ways):
            (ends if value in values.needed else detour).add(value)
    return detour, ends


@dataclass(eq=False)
class Entrant:
    """A pattern at all its sites that have the same shapes and scalars."""

    entry: Registered
    inputs: tuple[Operand, ...]
    scalars: tuple[float, ...]
    offer: Offer | None  # None if the pattern refused, or if the match does not fit
    fits: bool  # whether the inputs broadcast as the kernel expects
    sites: list[Site] = field(default_factory=list)


def entrants_for(
    matches: Iterable[Match], entries: Iterable[Registered], values: Values, backend: Backend
) -> list[Entrant]:
    entry_of = {entry.name: entry for entry in entries}
    entrants: dict[object, Entrant] = {}
    for match in matches:
        is_empty = not all(value.size for value in (*match.inputs, *match.outputs))
        is_repeated = len(set(match.outputs)) < len(match.outputs)
        if is_empty or is_repeated or not values.free.isdisjoint(match.outputs):
            continue
        if not (site := Site(match, values)).ends:
            continue
        entry = entry_of[match.pattern.name]
        inputs = tuple(Operand(value.shape, value.dtype) for value in match.inputs)
        key = entry, inputs, repr(match.scalars)  # Text tells 0.0 from -0.0.
        if key not in entrants:
            fits = entry.takes_any_broadcast or broadcasts_alike(
                entry.pattern, inputs, match.scalars
            )
            offer = offer_for(entry, inputs, match.scalars, backend) if fits else None
            entrants[key] = Entrant(entry, inputs, match.scalars, offer, fits)
        entrants[key].sites.append(site)
    return list(entrants.values())
