"""Telling what became of each pattern."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from zyxc.graph.node import form
from zyxc.plan.candidates import Candidate
from zyxc.plan.contest import Contest
from zyxc.plan.costs import Cost
from zyxc.plan.entrants import Entrant
from zyxc.plan.plan import duration, provenance
from zyxc.plan.registry import Offer, Registered
from zyxc.plan.sightings import Sighting, answer_of


def why_left_out(entry: Registered, backend: str, disable: frozenset[str]) -> str | None:
    if not disable.isdisjoint((entry.name, entry.name.partition("/")[0])):
        return "disabled"
    if backend == "reference":
        return "skipped, since the reference backend runs no kernels"
    if entry.backend not in (None, backend):
        return f"skipped, since it is for the {entry.backend} backend and this is {backend}"
    return None


def unmatched(entries: Iterable[Registered], backend: str, disable: frozenset[str]) -> list[str]:
    """A line for each of the user's patterns. The many built-in ones share theirs."""
    lines, built_in = [], collections.defaultdict(list)
    for entry in entries:
        reason = why_left_out(entry, backend, disable) or "no match"
        if entry.is_built_in and reason != "disabled":
            built_in[reason].append(entry.name)
        else:
            lines.append(f"Pattern {entry.name}: {reason}")
    return lines + [f"Built-in {', '.join(names)}: {reason}" for reason, names in built_in.items()]


class Verdicts:
    """How a contest ended, given the plan that was chosen."""

    def __init__(self, contest: Contest, chosen: Sequence[Candidate]) -> None:
        self._contest = contest
        self._history = contest.tuner.history
        self._uses = collections.Counter(candidate.kernel for candidate in chosen)
        self._offers = {each: each.offer for each in contest.entrants if each.offer}

    def lines(
        self, entries: Iterable[Registered], backend: str, disable: frozenset[str]
    ) -> list[str]:
        entrants = sorted(self._contest.entrants, key=lambda each: each.entry.name)
        matched = {each.entry for each in entrants}
        return [
            *dict.fromkeys(f"Pattern {e.entry.name}: {self._verdict(e)}" for e in entrants),
            *unmatched([entry for entry in entries if entry not in matched], backend, disable),
        ]

    def warnings(self) -> list[str]:
        messages = []
        for entrant, offer in self._offers.items():
            if rejection := self._rejection(offer):
                is_left = self._contest.own(entrant).measured
                messages.append(
                    f"the kernel of pattern {entrant.entry.name!r} was rejected {_where(entrant)}: "
                    f"{rejection}\n"
                    + ("Its other settings compete." if is_left else "Generated code is used.")
                )
        return messages

    def sightings(self) -> list[Sighting]:
        """Plans are keyed on zyxc's source, so a built-in is asked again only for what it loads."""
        found = []
        for each in self._contest.entrants:
            offer, is_users = each.offer, not each.entry.is_built_in
            if each.fits and (is_users or (offer and self._uses[offer])):
                tried = tuple(map(dict, self._history(offer).seconds)) if offer and is_users else ()
                answer = answer_of(offer)
                found.append(Sighting(each.entry.name, each.inputs, each.scalars, answer, tried))
        return found

    @property
    def are_final(self) -> bool:
        """False if a forced kernel could not be tried, through no fault of its own."""
        forced = (offer for each, offer in self._offers.items() if each.entry.is_forced)
        return all(self._history(o).seconds for o in forced if o.is_strict)

    def _rejection(self, offer: Offer) -> str | None:
        for point, reason in self._history(offer).reasons.items():
            shown = offer.shown(dict(sorted(point)))
            setting = ", ".join(f"{name}={value!r}" for name, value in shown.items())
            return f"with {setting} it {reason}" if setting else f"it {reason}"
        return None

    def _verdict(self, entrant: Entrant) -> str:
        offer, where = entrant.offer, _where(entrant)
        if not entrant.fits:
            return f"no match {where}, which broadcast unlike the example (see `any_broadcast`)"
        if offer is None:
            return "refused by `when`" + f" {where}" * (not entrant.entry.is_built_in)
        own, generated = self._contest.own(entrant), self._contest.generated(entrant)
        times = f"{_time(own)} against {_time(generated)} for generated code"
        uses, sites = self._uses[offer], len(entrant.sites)
        if uses:
            places = f" in {uses} of {sites} places" if sites > 1 else ""
            return f"won{' by force' * entrant.entry.is_forced} {where}{places}: {times}"
        if not own.measured and (rejection := self._rejection(offer)):
            return f"rejected {where}: {rejection}"
        if all(site.is_steady for site in entrant.sites) and not entrant.entry.is_forced:
            return f"matched {where}, but that work is done once and not on each replay"
        if not own.measured and offer.estimated_seconds is None:
            hint = "; freeze with a larger `tune`" * (not entrant.entry.is_built_in)
            return f"matched {where}, but was not timed{hint}"
        if own.seconds < generated.seconds:
            return f"lost {where}: {times}, but the plan as a whole is faster without it"
        return f"lost {where}: {times}"


def _where(entrant: Entrant) -> str:
    arguments = [*(form(*each) for each in entrant.inputs), *(f"{x:g}" for x in entrant.scalars)]
    return f"at {', '.join(arguments)}"


def _time(cost: Cost) -> str:
    return f"{duration(cost.seconds)} {provenance(cost.measured)}"
