"""Reporting each pattern's result: won, lost, rejected, refused or unmatched."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from zyxc.graph.node import type_text
from zyxc.graph.program import Program
from zyxc.plan.cache.callback_answers import CallbackAnswer, answer_of
from zyxc.plan.extract.costs import Cost
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.patterns.matches import PatternMatch
from zyxc.plan.patterns.registry import PatternKernel, RegisteredPattern
from zyxc.plan.patterns.selection import PatternSelection
from zyxc.plan.plan import duration, timing_source


def skip_reason(entry: RegisteredPattern, backend: str, disable: frozenset[str]) -> str | None:
    if any(f"{entry.name}/".startswith(f"{name}/") for name in disable):
        return "disabled"
    if backend == "reference":
        return "skipped, since the reference backend runs no kernels"
    if entry.backend not in (None, backend):
        return f"skipped, since it is for the {entry.backend} backend and this is {backend}"
    return None


def references_by_miss(entries: Iterable[RegisteredPattern]) -> dict[str, Program]:
    own = (entry for entry in entries if not entry.is_built_in)
    return {f"Pattern {entry.name}: no match": entry.pattern.program for entry in own}


def unmatched_notes(
    entries: Iterable[RegisteredPattern], backend: str, disable: frozenset[str]
) -> list[str]:
    """A line for each of the user's patterns, and for the built-in ones that were disabled."""
    reasons = {entry: skip_reason(entry, backend, disable) or "no match" for entry in entries}
    return [
        f"Pattern {entry.name}: {reason}"
        for entry, reason in reasons.items()
        if not entry.is_built_in or reason == "disabled"
    ]


class PatternResults:
    """The results of pattern selection, given the plan that was chosen."""

    def __init__(self, selection: PatternSelection, chosen: Sequence[Candidate]) -> None:
        self._selection = selection
        self._tuner, self._history = selection.tuner, selection.tuner.history
        self._uses = collections.Counter(candidate.kernel for candidate in chosen)
        self._kernels = {each: each.kernel for each in selection.matches if each.kernel}

    def lines(
        self, entries: Iterable[RegisteredPattern], backend: str, disable: frozenset[str]
    ) -> list[str]:
        shown = (m for m in self._selection.matches if not m.entry.is_built_in or self._competed(m))
        matches = sorted(shown, key=lambda each: each.entry.name)
        matched = {each.entry for each in matches}
        return [
            *dict.fromkeys(f"Pattern {m.entry.name}: {self._result(m)}" for m in matches),
            *unmatched_notes([e for e in entries if e not in matched], backend, disable),
        ]

    def _competed(self, match: PatternMatch) -> bool:
        kernel = match.kernel
        return bool(kernel and (kernel.estimated_seconds or self._tuner.tried(kernel)))

    def warnings(self) -> list[str]:
        messages = []
        for match, kernel in self._kernels.items():
            if rejection := self._rejection(kernel):
                has_others = self._selection.pattern_cost(match).measured
                messages.append(
                    f"the kernel of pattern {match.entry.name!r} was rejected {_where(match)}: "
                    f"{rejection}\n"
                    + ("Its other settings compete." if has_others else "Generated code is used.")
                )
        return messages

    def callback_answers(self) -> list[CallbackAnswer]:
        """Built-ins are included only if the plan uses them, since its key covers their source."""
        found = []
        for m in self._selection.matches:
            kernel, is_custom = m.kernel, not m.entry.is_built_in
            if m.fits and (is_custom or (kernel and self._uses[kernel])):
                points = self._history(kernel).seconds if kernel and is_custom else ()
                answer, tried = answer_of(kernel), tuple(map(dict, points))
                found.append(CallbackAnswer(m.entry.name, m.inputs, m.scalars, answer, tried))
        return found

    @property
    def is_final(self) -> bool:
        """False if a forced kernel could not be tried, so that the search must be repeated."""
        forced = (kernel for each, kernel in self._kernels.items() if each.entry.is_forced)
        return all(self._history(o).seconds for o in forced if o.is_strict)

    def _rejection(self, kernel: PatternKernel) -> str | None:
        for point, reason in self._history(kernel).reasons.items():
            shown = kernel.describe(dict(sorted(point)))
            setting = ", ".join(f"{name}={value!r}" for name, value in shown.items())
            return f"with {setting} it {reason}" if setting else f"it {reason}"
        return None

    def _result(self, match: PatternMatch) -> str:
        kernel, where = match.kernel, _where(match)
        if not match.fits:
            return f"no match {where}, which broadcast unlike the example (see `any_broadcast`)"
        if kernel is None:
            return f"refused by `when` {where}"
        if tolerance := match.entry.tolerance:
            where += f" with tolerance rtol={tolerance.rtol:g}, atol={tolerance.atol:g}"
        own = self._selection.pattern_cost(match)
        uses, sites = self._uses[kernel], len(match.sites)
        if uses:
            places = f" in {uses} of {sites} places" if sites > 1 else ""
            won = "won by force" if match.entry.is_forced else "won"
            return f"{won} {where}{places}: {self._comparison(match)[0]}"
        if not own.measured and (rejection := self._rejection(kernel)):
            return f"rejected {where}: {rejection}"
        if all(site.is_invariant for site in match.sites) and not match.entry.is_forced:
            return f"matched {where}, but that work is done once and not on each replay"
        if not own.measured and kernel.estimated_seconds is None:
            return f"matched {where}, but was not timed; freeze with a larger `tune`"
        times, is_faster = self._comparison(match)
        if is_faster:
            return f"lost {where}: {times}, but the plan as a whole is faster without it"
        return f"lost {where}: {times}"

    def _comparison(self, match: PatternMatch) -> tuple[str, bool]:
        """Both times, and whether the pattern's is less. A built-in is not worth a second plan."""
        own = self._selection.pattern_cost(match)
        if match.entry.is_built_in:
            other, what = self._selection.overlapped_cost(match), "the kernels that it overlaps"
        else:
            other, what = self._selection.generated_cost(match), "generated code"
        return f"{_time(own)} against {_time(other)} for {what}", own.seconds < other.seconds


def _where(match: PatternMatch) -> str:
    arguments = [*(type_text(*each) for each in match.inputs), *(f"{x:g}" for x in match.scalars)]
    return f"at {', '.join(arguments)}"


def _time(cost: Cost) -> str:
    return f"{duration(cost.seconds)} {timing_source(cost.measured)}"
