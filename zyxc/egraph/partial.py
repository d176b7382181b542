"""Matches of only some of a pattern's outputs. Its kernel computes them all, and drops the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from zyxc.egraph.match.patterns import Argument, Match, Operand, Pattern
from zyxc.graph.node import Node
from zyxc.graph.program import Program


@dataclass(frozen=True, eq=False)
class PartialPattern(Pattern):
    """Its first outputs are those of `whole` at `positions`. Any others only bind arguments."""

    whole: Pattern
    positions: tuple[int, ...]


def output_positions(pattern: Pattern) -> tuple[int, ...]:
    """Where the outputs of a match of `pattern` are among those of its kernel."""
    if isinstance(pattern, PartialPattern):
        return pattern.positions
    return tuple(range(len(pattern.program.outputs)))


def match_of(
    whole: Pattern,
    inputs: Sequence[Node],
    scalars: Sequence[float],
    outputs: Mapping[int, Node],
    operands: tuple[Operand, ...],
) -> Match:
    """`outputs` has some or all of the pattern's, by position."""
    positions = tuple(sorted(outputs))
    found = tuple(outputs[at] for at in positions)
    return Match(_projected(whole, positions), tuple(inputs), tuple(scalars), found, operands)


@functools.lru_cache(maxsize=64)
def _projected(whole: Pattern, positions: tuple[int, ...]) -> Pattern:
    def trace(arguments: Sequence[Argument]) -> Program:
        program = whole.trace(arguments)
        return replace(program, outputs=tuple(program.outputs[at] for at in positions))

    if positions == output_positions(whole):
        return whole
    return PartialPattern(whole.name, whole.example, trace, whole, positions)


def merged(
    calls: Sequence[Match],
    found: Sequence[Match],
    eclass_of: Callable[[Node], int],
    is_computed: Callable[[int], bool],
) -> list[Match]:
    """Join the calls and partial matches that have the same arguments, and drop redundant ones.

    Each keeps the outputs that there is a kernel to run for: not an input, a constant or a repeat.
    """
    partial = [
        each
        for each in found
        if isinstance(each.pattern, PartialPattern) or len(set(each.outputs)) < len(each.outputs)
    ]
    if not (calls or partial):
        return list(found)
    wholes = {_whole(each) for each in (*calls, *partial)}
    kept = [each for each in found if _whole(each) not in wholes]
    taken: dict[tuple[Pattern, int], list[set[int]]] = {}
    for group in (calls, [each for each in found if _whole(each) in wholes]):
        joined = _joined(group, eclass_of, is_computed)
        for match in sorted(joined, key=lambda each: -len(each.outputs)):
            whole, outputs = _whole(match), set(map(eclass_of, match.outputs))
            if not any(outputs <= other for other in taken.get((whole, min(outputs)), ())):
                kept.append(match)
                for output in outputs:
                    taken.setdefault((whole, output), []).append(outputs)
    return kept


def _whole(match: Match) -> Pattern:
    return match.pattern.whole if isinstance(match.pattern, PartialPattern) else match.pattern


def _joined(
    matches: Iterable[Match], eclass_of: Callable[[Node], int], is_computed: Callable[[int], bool]
) -> list[Match]:
    groups: dict[object, tuple[Match, dict[int, Node]]] = {}
    for match in matches:
        inputs = tuple(map(eclass_of, match.inputs))
        key = _whole(match), inputs, match.operands, repr(match.scalars)
        _, outputs = groups.setdefault(key, (match, {}))
        positions = output_positions(match.pattern)
        used = {*inputs, *map(eclass_of, (*outputs.values(), *match.outputs[len(positions) :]))}
        for position, output in zip(positions, match.outputs, strict=False):
            if (eclass := eclass_of(output)) not in used and is_computed(eclass):
                outputs.setdefault(position, output)
                used.add(eclass)
    return [
        match_of(_whole(match), match.inputs, match.scalars, outputs, match.operands)
        for match, outputs in groups.values()
        if outputs
    ]
