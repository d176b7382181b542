"""The extraction driver: which e-classes, e-nodes and matches the planner gets, in what order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.egraph.eclasses import EClasses
from zyxc.egraph.extract.acyclic import acyclic_enodes, needed_in_order
from zyxc.egraph.extract.greedy import GreedyExtractor
from zyxc.graph.editing import reachable
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction


class MatchPorts(NamedTuple):
    """The input and output e-classes of a pattern match."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def extract(
    eclasses: EClasses,
    roots: Sequence[int],
    invariant: set[int],
    matches: Sequence[MatchPorts],
    find_regions: Callable[[Mapping[int, Sequence[Instruction]]], list[MatchPorts]] = lambda _: [],
) -> tuple[dict[int, list[Instruction]], set[MatchPorts], list[MatchPorts]]:
    """Each e-class that may be needed, in order, with its preferred e-node first.

    Also the valid matches: those whose inputs precede their last output and depend on no output.
    Last, what `find_regions` makes of the preferred e-nodes, which are ordered likewise.
    """
    usable = acyclic_enodes(eclasses, _before_last_output(matches))
    extractor = GreedyExtractor(usable, roots, invariant)
    enodes = extractor.undominated()

    def needed(extra: Mapping[int, Sequence[int]], moved_to: Mapping[int, int]) -> list[int]:
        def needs(eclass: int) -> list[int]:
            return [*_operands(enodes[eclass]), *extra.get(eclass, ())]

        return needed_in_order(roots, needs, eclasses.traced, moved_to)

    order = needed({}, {})
    wanted = reachable(roots, lambda eclass: enodes[eclass][0].operands)
    regions = find_regions({eclass: enodes[eclass][:1] for eclass in order if eclass in wanted})
    if matches or regions:
        _keep_paths_to(
            {at for match in matches for at in match.outputs}, set(order), usable, enodes
        )
        positions = {eclass: position for position, eclass in enumerate(usable)}
        matches = [match for match in matches if _is_valid(match, positions, enodes)]
        # A kernel runs at its last output, so the users of its first must not come in between.
        moved_to = {max(match.outputs): min(match.outputs) for match in matches}
        before = _before_last_output(matches)
        for _, outputs in regions:
            *others, last = sorted(outputs, key=positions.__getitem__)
            moved_to[last] = min(moved_to.get(last, last), *outputs)
            before.setdefault(last, []).extend(others)
        order = needed(before, moved_to)
    ordered = {eclass: enodes[eclass] for eclass in order}
    valid = {match for match in matches if max(match.outputs) in ordered}
    pinned = {
        *roots,
        *(at for match in (*valid, *regions) for at in (*match.inputs, *match.outputs)),
    }
    return _flatten_concats(ordered, pinned), valid, regions


def as_nodes(
    enodes: Mapping[int, Sequence[Instruction]],
) -> tuple[dict[int, Node], dict[Node, list[Node]]]:
    """The preferred e-node of each e-class as a node, and for that node its other e-nodes."""
    values: dict[int, Node] = {}
    other_enodes: dict[Node, list[Node]] = {}
    for eclass, options in enodes.items():
        values[eclass], *others = [
            Node(op, tuple([values[at] for at in operands]), shape, dtype, attr)
            for op, operands, shape, dtype, attr in options
        ]
        if others:
            other_enodes[values[eclass]] = others
    return values, other_enodes


def _operands(enodes: Iterable[Instruction]) -> list[int]:
    return [operand for enode in enodes for operand in enode.operands]


def _before_last_output(matches: Iterable[MatchPorts]) -> dict[int, list[int]]:
    before: dict[int, list[int]] = {}
    for inputs, outputs in matches:
        last = max(outputs)
        before.setdefault(last, []).extend(at for at in (*inputs, *outputs) if at != last)
    return before


def _keep_paths_to(
    matched: set[int],
    needed: set[int],
    usable: Mapping[int, Sequence[Instruction]],
    enodes: dict[int, list[Instruction]],
) -> None:
    """A cheaper e-node may bypass a pattern's output. Keep the traced path through it as well."""
    bypassed: set[int] = set()
    for eclass, (traced, *_) in usable.items():
        reads_bypassed = not bypassed.isdisjoint(traced.operands)
        if reads_bypassed and traced not in enodes[eclass]:
            enodes[eclass].append(traced)
        if eclass not in needed and (reads_bypassed or eclass in matched):
            bypassed.add(eclass)


def _is_valid(
    match: MatchPorts, positions: Mapping[int, int], enodes: Mapping[int, Sequence[Instruction]]
) -> bool:
    members, last = (*match.inputs, *match.outputs), max(match.outputs)
    if last not in positions or any(
        at not in positions or positions[at] > positions[last] for at in members
    ):
        return False
    first = min(positions[at] for at in match.outputs)
    dependencies = reachable(
        match.inputs, lambda at: _operands(enodes[at] if positions[at] > first else ())
    )
    return dependencies.isdisjoint(match.outputs)


def _flatten_concats(
    enodes: dict[int, list[Instruction]], pinned: set[int]
) -> dict[int, list[Instruction]]:
    """Rules use binary concatenations. Flatten each tree of them into one."""
    users = Counter(operand for options in enodes.values() for operand in _operands(options))
    for options in list(enodes.values()):
        for at, enode in enumerate(options):
            if enode.op is not Op.CONCAT:
                continue
            parts: list[int] = []
            for part in enode.operands:
                inner, *others = enodes[part]
                private = users[part] == 1 and part not in pinned and not others
                if private and inner.op is Op.CONCAT and inner.attr == enode.attr:
                    parts += enodes.pop(part)[0].operands
                else:
                    parts.append(part)
            options[at] = enode._replace(operands=tuple(parts))
    return enodes
