"""The e-graph's entry point: saturate a graph, match patterns, and extract the alternatives."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from zyxc.egraph.egglog.engine import empty_engine
from zyxc.egraph.extract.selection import MatchPorts, as_nodes, extract
from zyxc.egraph.match.matcher import Matcher, apply_rewrites
from zyxc.egraph.match.patterns import Match, Pattern
from zyxc.egraph.partial import merged
from zyxc.egraph.rules.files import built_in
from zyxc.egraph.rules.python_rules import PythonRules
from zyxc.egraph.rules.registry import active_rules, fast_rule_names
from zyxc.egraph.saturation import Saturation, SaturationReport
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction
from zyxc.rewrites.rules import tiling
from zyxc.stopwatch import stage


@dataclass
class Alternatives:
    """The ways to compute a graph's roots."""

    # The preferred e-node of each e-class that may be needed, and every input. They are in trace
    # order, which is also the order of `serial`, and is topological for `other_enodes` too.
    values: list[Node]
    # Maps each traced node to its e-class's value, if that was kept. Roots and inputs always are.
    canonical: dict[Node, Node]
    # For a value, other e-nodes of its e-class that might be faster. They read earlier values.
    other_enodes: dict[Node, list[Node]]
    report: SaturationReport
    # Pattern matches over `values`. The inputs precede the last output, and depend on no output.
    matches: list[Match]
    # A kernel that reads or computes all of these values uses the fast rule of that name.
    witnesses: set[tuple[str, frozenset[Node]]]
    regions: list[tiling.TiledRegion]  # over `values`

    @classmethod
    def joined(cls, graphs: Sequence[Alternatives]) -> Alternatives:
        """Those of several graphs that share no node, as those of one."""
        return cls(
            [value for each in graphs for value in each.values],
            {node: value for each in graphs for node, value in each.canonical.items()},
            {value: enodes for each in graphs for value, enodes in each.other_enodes.items()},
            sum((each.report for each in graphs[1:]), graphs[0].report),
            [match for each in graphs for match in each.matches],
            {witness for each in graphs for witness in each.witnesses},
            [region for each in graphs for region in each.regions],
        )


@stage("saturate")
def explore(
    nodes: Sequence[Node],
    roots: Sequence[Node],
    disable: frozenset[str] = frozenset(),
    *,
    invariant: frozenset[Node] = frozenset(),
    patterns: Sequence[Pattern] = (),
    calls: Sequence[Match] = (),
    math: str = "strict",
) -> Alternatives:
    """Saturate `Program.nodes()` and match `patterns`, skipping what `disable` names.

    Work on the `invariant` inputs alone is done once, so it counts as free. The fast rules apply
    only if `math` is "fast". `calls` are matches that are known already, each of one output.
    """
    if math != "fast":
        disable |= fast_rule_names()
    files, rewrites = active_rules()
    rewrites = tuple(rewrite for rewrite in rewrites if not rewrite.names & disable)
    patterns = [pattern for pattern in patterns if pattern.name not in disable]
    matcher = Matcher(patterns, has_own_rules=files != built_in() or bool(rewrites))
    inputs = [node for node in nodes if node.op is Op.INPUT]
    live = {*inputs, *ancestors(roots)}
    calls = [call for call in calls if live.issuperset(call.outputs)]
    called = [node for call in calls for node in (*call.inputs, *call.outputs)]
    live.update(ancestors(called))
    nodes = [node for node in nodes if node in live]
    traced = {}
    if copies := matcher.regroup_sums(nodes, [*roots, *called]):
        roots, traced = [copies[root] for root in roots], {new: old for old, new in copies.items()}
        nodes = ancestors([*inputs, *roots, *map(copies.__getitem__, called)])
        calls = [
            call._replace(
                inputs=tuple(copies[x] for x in call.inputs),
                outputs=tuple(copies[x] for x in call.outputs),
            )
            for call in calls
        ]

    with empty_engine(files, disable) as engine:
        saturation = Saturation(engine, nodes, invariant)
        in_python = PythonRules(saturation, nodes, roots, disable)
        eclasses = in_python.saturate()
        if rewrites:
            apply_rewrites(saturation, rewrites)
            eclasses = in_python.saturate()
        matches = matcher.matches(saturation, eclasses)
        matched = saturation.add(node for at in matches for node in (*at.inputs, *at.outputs))
        if max(matched, default=-1) >= len(eclasses.of):
            eclasses = saturation.eclasses()

        def eclasses_of(members: Iterable[Node]) -> tuple[int, ...]:
            return tuple([eclasses.of[saturation.numbers[node]] for node in members])

        matches = merged(
            calls,
            matches,
            lambda node: eclasses_of([node])[0],
            lambda eclass: bool(eclasses.enodes[eclass][0].operands),
        )
        ports = [
            MatchPorts(eclasses_of(match.inputs), eclasses_of(match.outputs)) for match in matches
        ]
        invariants = {eclasses.of[number] for number in saturation.invariant}
        tile = functools.partial(_tiled_regions, eclasses_of(roots), disable)
        ends = eclasses_of([*inputs, *roots])
        enodes, valid, regions = extract(eclasses, ends, invariants, ports, tile)
        engine.fired[tiling.NAME] += len(regions)
        report = saturation.report(eclasses)

    values, other_enodes = as_nodes(enodes)
    return Alternatives(
        list(values.values()),
        {
            traced.get(node, node): values[at]
            for node, at in zip(nodes, eclasses_of(nodes), strict=True)
            if at in values
        },
        other_enodes,
        report,
        [
            match._replace(
                inputs=tuple(values[at] for at in port.inputs),
                outputs=tuple(values[at] for at in port.outputs),
            )
            for match, port in zip(matches, ports, strict=True)
            if port in valid
        ],
        {
            (name, frozenset(values[at] for at in members))
            for name, members in in_python.witnesses(eclasses)
            if members <= values.keys()
        },
        [tiling.TiledRegion(*(tuple(values[at] for at in x) for x in each)) for each in regions],
    )


def _tiled_regions(
    roots: Sequence[int], disable: frozenset[str], enodes: Mapping[int, Sequence[Instruction]]
) -> list[MatchPorts]:
    values, _ = as_nodes(enodes)
    eclasses = {node: eclass for eclass, node in values.items()}
    regions = tiling.tiled_regions(list(eclasses), {values[at] for at in roots}, disable)
    ports = (MatchPorts(*(tuple(eclasses[node] for node in x) for x in each)) for each in regions)
    return list(dict.fromkeys(ports))
