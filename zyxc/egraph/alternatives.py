"""From a traced graph to the alternatives that a planner chooses among."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from zyxc.egraph.engine import Engine, empty_engine
from zyxc.egraph.matching import apply_rewrites, find_matches
from zyxc.egraph.patterns import Match, Pattern
from zyxc.egraph.placement import Site, place
from zyxc.egraph.proposals import PROPOSALS
from zyxc.egraph.registry import in_force
from zyxc.egraph.rulefiles import built_in
from zyxc.egraph.saturation import Report, Saturation
from zyxc.egraph.screening import plausible
from zyxc.egraph.sketch import sketch_of
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Op
from zyxc.graph.program import Instruction

_KINDS = {
    **dict.fromkeys(VIEWS, "view"),
    **dict.fromkeys(ELEMENTWISE, "elementwise"),
    Op.REDUCE: "reduction",
    Op.CONTRACT: "contraction",
    Op.GATHER: "gather",
    Op.SCATTER: "scatter",
    Op.SCAN: "scan",
    Op.CALL: "call",
}


@dataclass
class Alternatives:
    """The ways to compute a graph's roots."""

    # The preferred form of each class that may be needed, every input included. The order is that
    # of the trace and of `serial`, and it is topological for every form.
    values: list[Node]
    # The value of each given node that still has one, which all roots and inputs do.
    canonical: dict[Node, Node]
    # For a value, single ops over earlier values that compute the same and might be faster.
    other_forms: dict[Node, list[Node]]
    # (producer, consumer): the first may be computed inside the kernel of the second.
    fusible: set[tuple[Node, Node]]
    report: Report
    # Over values. A match's inputs come before its last output, and need none of its outputs.
    matches: list[Match]


def explore(
    nodes: Sequence[Node],
    roots: Sequence[Node],
    disable: frozenset[str] = frozenset(),
    *,
    steady: frozenset[Node] = frozenset(),
    patterns: Sequence[Pattern] = (),
) -> Alternatives:
    """Apply every rule to `Program.nodes()`, and find every pattern, but those named in `disable`.

    Work on the `steady` inputs alone is done once, so it counts as free.
    """
    files, rewrites = in_force()
    rewrites = tuple(rewrite for rewrite in rewrites if not rewrite.names & disable)
    patterns = [pattern for pattern in patterns if pattern.name not in disable]
    if files == built_in() and not rewrites:
        patterns = plausible(patterns, nodes)
    left_sides = {rule.pattern: sketch_of(rule.pattern, files, disable) for rule in rewrites}
    sketches = {pattern: sketch_of(pattern, files, disable) for pattern in patterns}
    inputs = [node for node in nodes if node.op is Op.INPUT]
    live = {*inputs, *ancestors(roots)}
    nodes = [node for node in nodes if node in live]

    with empty_engine(files, disable) as engine:
        saturation = Saturation(engine, nodes, steady)
        for name, propose in PROPOSALS.items():
            if name not in disable:
                saturation.propose(name, list(propose(nodes)))
        saturation.saturate()
        if rewrites:
            apply_rewrites(saturation, rewrites, left_sides)
        classes = saturation.classes()
        matches = find_matches(saturation, classes, sketches)
        matched = saturation.add(node for at in matches for node in (*at.inputs, *at.outputs))
        if max(matched, default=-1) >= len(classes.of):
            classes = saturation.classes()

        def classes_of(members: Iterable[Node]) -> tuple[int, ...]:
            return tuple([classes.of[saturation.numbers[node]] for node in members])

        sites = [Site(classes_of(match.inputs), classes_of(match.outputs)) for match in matches]
        settled = {classes.of[number] for number in saturation.steady}
        forms, fitting = place(classes, classes_of([*inputs, *roots]), settled, sites)
        fusible = _fusible(engine, forms)
        report = saturation.report(classes)

    values, other_forms = _as_nodes(forms)
    return Alternatives(
        list(values.values()),
        {
            node: values[at]
            for node, at in zip(nodes, classes_of(nodes), strict=True)
            if at in values
        },
        other_forms,
        {(values[producer], values[consumer]) for producer, consumer in fusible},
        report,
        [
            match._replace(
                inputs=tuple(values[at] for at in site.inputs),
                outputs=tuple(values[at] for at in site.outputs),
            )
            for match, site in zip(matches, sites, strict=True)
            if site in fitting
        ],
    )


def _as_nodes(
    forms: Mapping[int, Sequence[Instruction]],
) -> tuple[dict[int, Node], dict[Node, list[Node]]]:
    values: dict[int, Node] = {}
    other_forms: dict[Node, list[Node]] = {}
    for number, options in forms.items():
        values[number], *others = [
            Node(op, tuple([values[at] for at in operands]), shape, dtype, attr)
            for op, operands, shape, dtype, attr in options
        ]
        if others:
            other_forms[values[number]] = others
    return values, other_forms


def _fusible(engine: Engine, forms: Mapping[int, Sequence[Instruction]]) -> list[tuple[int, int]]:
    engine.insert(
        "Feeds",
        (
            (operand, number, _KINDS[producer.op], _KINDS[consumer.op])
            for number, options in forms.items()
            for consumer in options
            for operand in consumer.operands
            for producer in forms[operand]
            if producer.operands
        ),
    )
    engine.run("fuse")
    return [(producer, consumer) for producer, consumer, _ in engine.tables().rows("Fuse")]
