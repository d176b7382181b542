"""Pattern matches: where each occurs, its kernel, and the values that it would replace."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from zyxc.backends.protocol import Backend
from zyxc.egraph import Match, Operand
from zyxc.egraph.partial import output_positions
from zyxc.graph.editing import REARRANGING, strip_views
from zyxc.graph.node import Node
from zyxc.graph.ops import LEAVES, VIEWS
from zyxc.plan.cache.callback_answers import pattern_kernel_for
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.fusion.values import Values
from zyxc.plan.patterns.broadcasts import broadcasts_alike
from zyxc.plan.patterns.registry import PatternKernel, RegisteredPattern
from zyxc.stopwatch import stage


class MatchSite:
    """One place in a program where a pattern matches."""

    def __init__(self, match: Match, values: Values) -> None:
        self.inputs, self.outputs = match.inputs, match.outputs
        self.positions = output_positions(match.pattern)  # of `outputs` among the kernel's
        self.members = tuple(values.between(self.inputs, self.outputs))
        self.is_invariant = values.invariant.issuperset((*self.inputs, *self.outputs))
        self.invariant_inputs = tuple(n for n, v in enumerate(self.inputs) if v in values.invariant)
        # A prepack cannot read an output of a kernel that runs on each replay.
        too_early = () if self.is_invariant else values.invariant
        self.usable_outputs = [v for v in self.outputs if v not in too_early]
        self.path, self.exits = _paths_to_needed(self.usable_outputs, values)
        inner = (v for v in self.members if v.op not in LEAVES | VIEWS and v not in values.free)
        self.replaced = {*inner, *self.exits}

    def is_bypassed_by(self, candidate: Candidate) -> bool:
        """Whether a generated kernel computes one of the outputs, or makes one unnecessary."""
        own = {*candidate.covers, *candidate.outputs}
        return not own.isdisjoint(self.usable_outputs) or (
            not own.isdisjoint((*self.path, *self.exits)) and self.path.isdisjoint(candidate.inputs)
        )


def _paths_to_needed(outputs: Sequence[Node], values: Values) -> tuple[set[Node], set[Node]]:
    """Preferred e-nodes may bypass `outputs`. The path from them to needed values, and its ends."""
    exits = values.needed.intersection(outputs)
    path = set(outputs) - exits
    for value in values.users if path else ():
        enodes = (value, *values.other_enodes.get(value, ()))
        if any(not path.isdisjoint(enode.inputs) for enode in enodes):
            (exits if value in values.needed else path).add(value)
    return path, exits


@dataclass(eq=False)
class PatternMatch:
    """A pattern at all its sites that have the same shapes and scalars."""

    entry: RegisteredPattern
    inputs: tuple[Operand, ...]
    scalars: tuple[float, ...]
    kernel: PatternKernel | None  # None if the pattern refused, or if the match does not fit
    fits: bool  # whether the inputs broadcast as the kernel expects
    sites: list[MatchSite] = field(default_factory=list)


def _without_redundant_variants(
    matches: Iterable[Match], entry_of: Mapping[str, RegisteredPattern]
) -> list[Match]:
    """A built-in's variants differ in ranks and transposes, so keep the one that fits as it is."""

    def misfit(match: Match) -> tuple[int, int]:
        pairs = zip(match.inputs, match.operands, strict=True)
        return sum(x.op in VIEWS for x in match.inputs), sum(x.shape != y.shape for x, y in pairs)

    rivals: dict[object, list[Match]] = {}
    for at, match in enumerate(matches):
        entry = entry_of[match.pattern.name]
        sources = frozenset(strip_views(value, REARRANGING)[0] for value in match.inputs)
        key = (entry.name.partition("/")[0], sources, match.outputs) if entry.is_built_in else at
        rivals.setdefault(key, []).append(match)
    return [min(each, key=misfit) for each in rivals.values()]


@stage("generate code")  # Most of the time goes to the patterns' kernels.
def group_matches(
    matches: Iterable[Match], entries: Iterable[RegisteredPattern], values: Values, backend: Backend
) -> list[PatternMatch]:
    entry_of = {entry.name: entry for entry in entries}
    grouped: dict[object, PatternMatch] = {}
    for match in _without_redundant_variants(matches, entry_of):
        is_empty = not all(value.size for value in (*match.inputs, *match.outputs))
        is_repeated = len(set(match.outputs)) < len(match.outputs)
        if is_empty or is_repeated or not values.free.isdisjoint(match.outputs):
            continue
        entry, inputs = entry_of[match.pattern.name], match.operands
        is_padded = not values.live.keys().isdisjoint((*match.inputs, *match.outputs))
        if is_padded and entry.is_built_in:  # Generated code does only the live part.
            continue
        if not (site := MatchSite(match, values)).exits:
            continue
        key = entry, inputs, repr(match.scalars)  # Text tells 0.0 from -0.0.
        if key not in grouped:
            tensors = inputs[: len(entry.pattern.operands)]  # Any others are live sizes.
            fits = entry.takes_any_broadcast or broadcasts_alike(
                entry.pattern, tensors, match.scalars
            )
            kernel = pattern_kernel_for(entry, inputs, match.scalars, backend) if fits else None
            grouped[key] = PatternMatch(entry, inputs, match.scalars, kernel, fits)
        grouped[key].sites.append(site)
    return list(grouped.values())
