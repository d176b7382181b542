"""Matching patterns, and the left sides of rules, in a graph and in what rewrites have added."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence

from zyxc.egraph.eclasses import EClasses
from zyxc.egraph.match.candidates import MOVING, Graph, Sketch
from zyxc.egraph.match.partial_sums import PartialSum, partial_sums, regrouped
from zyxc.egraph.match.patterns import Match, Pattern, Rewrite, instantiate, traced
from zyxc.egraph.match.proving import Penalty, Prover
from zyxc.egraph.saturation import Saturation
from zyxc.graph import build
from zyxc.graph.editing import descendants, rebuild, strip_views, with_views
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction
from zyxc.stopwatch import stage

# One rewrite's result may match another rewrite.
_REWRITE_ROUNDS = 3

_sketches = weakref.WeakKeyDictionary[Pattern, Sketch]()


def _sketch(pattern: Pattern) -> Sketch:
    return _sketches.get(pattern) or _sketches.setdefault(pattern, Sketch(pattern.program))


class Matcher:
    """With `has_own_rules`, what a rule has added may be inside a match and not only at its top."""

    def __init__(self, patterns: Sequence[Pattern], has_own_rules: bool) -> None:
        self._patterns, self._has_own_rules = patterns, has_own_rules
        self._provers: dict[Pattern, Prover] = {}

    def _proven(self, graph: Graph, patterns: Sequence[Pattern]) -> Iterator[tuple[Match, Penalty]]:
        for pattern in patterns:
            for inputs, outputs in graph.candidates(_sketch(pattern)):
                if pattern not in self._provers:
                    self._provers[pattern] = Prover(pattern)
                yield from self._provers[pattern].matches(inputs, outputs, graph.variable)

    @stage("match patterns")
    def regroup_sums(self, nodes: Sequence[Node], roots: Sequence[Node]) -> dict[Node, Node]:
        """Copies of `nodes` in which sums are regrouped, or none if no pattern needs that."""
        patterns = [each for each in self._patterns if _sketch(each).has_sum_as_output]
        parts = {x.added(x.chosen, {}): x for x in partial_sums(nodes, roots)} if patterns else {}
        if not parts:
            return {}
        matches = self._proven(Graph(ancestors([*nodes, *parts])), patterns)
        outputs = dict.fromkeys(node for match, _ in matches for node in match.outputs)
        chosen: dict[Node, PartialSum] = {}
        for part in sorted(filter(None, map(parts.get, outputs)), key=lambda x: len(x.chosen)):
            if outputs.keys().isdisjoint(part.adds):
                chosen[part.adds[0]] = part
        return regrouped(nodes, chosen) if chosen else {}

    @stage("match patterns")
    def matches(self, saturation: Saturation, eclasses: EClasses) -> list[Match]:
        """For each pattern and outputs, the matches with the least penalty."""
        if not self._patterns:
            return []
        first = _enodes(saturation, eclasses, self._has_own_rules)
        graph = Graph(ancestors(first))
        found: dict[object, list[tuple[Match, Penalty]]] = {}
        for match, penalty in self._proven(graph, self._patterns):
            sources = [strip_views(node, MOVING) for node in match.inputs]
            inputs = tuple(with_views(first[source], views) for source, views in sources)
            outputs = tuple(first[node] for node in match.outputs)
            if set(inputs).isdisjoint(outputs):
                match = match._replace(inputs=inputs, outputs=outputs)
                found.setdefault((match.pattern, outputs), []).append((match, penalty))
        if saturation.matching_stopped in (None, "saturated"):
            saturation.matching_stopped = "candidate limit" if graph.truncated else "saturated"
        return [match for rivals in found.values() for match in _best(rivals)]


def _best(rivals: list[tuple[Match, Penalty]]) -> list[Match]:
    """Ties are kept if they differ in more than the order of their inputs."""
    least = min(penalty for _, penalty in rivals)
    kept: dict[frozenset[Node], Match] = {}
    for match, penalty in rivals:
        if penalty == least:
            kept.setdefault(frozenset(strip_views(x, MOVING)[0] for x in match.inputs), match)
    return list(kept.values())[: 1 if least[0] else None]


def _enodes(saturation: Saturation, eclasses: EClasses, goes_inside: bool) -> dict[Node, Node]:
    """The nodes to search, each with the first node of its e-class.

    Normal forms already cover the rules that only simplify, so of the e-nodes that rules have added
    only those that restructure are needed.
    """
    # A node that was extracted for the Python rules may read an e-class that has no number.
    nodes, numbers = ancestors(saturation.numbers), saturation.numbers
    unusable = descendants([node for node in nodes if node not in numbers], nodes)
    eclass_of = {node: eclasses.of[at] for node, at in numbers.items() if node not in unusable}
    firsts = {eclass: node for node, eclass in reversed(eclass_of.items())}

    def add(eclass: int, enode: Instruction) -> Node:
        operands = (firsts.get(at) or add(at, eclasses.enodes[at][0]) for at in enode.operands)
        node = Node(enode.op, tuple(operands), enode.shape, enode.dtype, enode.attr)
        eclass_of[node] = eclass
        return firsts.setdefault(eclass, node)

    ops = ({enode.op for enode in enodes} for enodes in eclasses.enodes)
    restructured = {at for at, own in enumerate(ops) if own >= {Op.REDUCE, Op.CONTRACT}}
    restructured.update(eclasses.proposed, (eclass for _, eclass, _ in eclasses.derived))
    known = {
        (eclass, node.op, *sorted(eclass_of[source] for source in node.inputs))
        for node, eclass in eclass_of.items()
        if eclass in restructured
    }
    for eclass in sorted(restructured):
        for enode in eclasses.enodes[eclass]:
            if (key := (eclass, enode.op, *sorted(enode.operands))) not in known:
                known.add(key)
                add(eclass, enode)
    if goes_inside:
        lasts = {eclass: node for node, eclass in eclass_of.items() if eclass in restructured}
        copies = rebuild(ancestors(eclass_of), lambda x, copy: lasts.get(eclass_of[x], copy), {})
        eclass_of |= {copy: eclass_of[node] for node, copy in copies.items()}
    return {node: firsts[eclass] for node, eclass in eclass_of.items()}


def apply_rewrites(saturation: Saturation, rewrites: Sequence[Rewrite]) -> None:
    """Add the right side of each rule wherever its left side is proven to be."""
    right_sides = {rewrite.pattern: rewrite.counterpart for rewrite in rewrites}
    matcher = Matcher(list(right_sides), has_own_rules=True)
    for _ in range(_REWRITE_ROUNDS):
        grew = False
        for match in matcher.matches(saturation, saturation.eclasses()):
            left, right = (
                traced(side, match.operands, match.scalars)
                for side in (match.pattern, right_sides[match.pattern])
            )
            if left and right:
                results = (instantiate(side, match.arguments) for side in (left, right))
                # Sides that differ in shape are proposed as they are, which raises.
                pairs = [
                    (old, build.reshape(new, old.shape)) if new.shape == own.shape else (own, new)
                    for old, own, new in zip(match.outputs, *results, strict=True)
                ]
                grew |= saturation.propose(match.pattern.name, pairs)
        if not grew:
            return
        saturation.saturate()
    saturation.stopped = "iteration limit"
