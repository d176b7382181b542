"""Proving matches: a reference, traced over a candidate's inputs, must land in the same classes."""

from collections.abc import Iterator, Mapping, Sequence

from zyxc.egraph.candidates import Finder, Source
from zyxc.egraph.classes import Classes
from zyxc.egraph.patterns import Match, Operand, Pattern, Rewrite, applied, traced
from zyxc.egraph.saturation import Saturation
from zyxc.egraph.sketch import Sketch
from zyxc.graph.node import Node
from zyxc.graph.program import Program

# A rule's result may hold the left side of a rule again.
_REWRITE_ROUNDS = 3


def find_matches(
    saturation: Saturation, classes: Classes, sketches: Mapping[Pattern, Sketch]
) -> list[Match]:
    """Every proven match, over nodes of `saturation` or views of them."""
    present = {form.op for forms in classes.forms for form in forms}
    sketches = {key: sketch for key, sketch in sketches.items() if sketch.landmarks <= present}
    if not sketches:
        return []
    saturation.name_every_class(classes)
    with saturation.scratch() as scratch:
        scratch.saturate(matching=True)
        spelled = scratch.classes()
        nodes = _first_nodes(saturation, spelled)
        finder = Finder(spelled, nodes)
        claims = [
            claim
            for pattern, sketch in sketches.items()
            for claim in _claims(pattern, sketch, finder, nodes)
        ]
        if claims:
            scratch.add(node for claim in claims for node in (*claim.inputs, *claim.outputs))
            scratch.saturate(matching=True)
            spelled = scratch.classes()
    if saturation.matching_stopped in (None, "saturated"):
        saturation.matching_stopped = "candidate limit" if finder.truncated else scratch.stopped

    nodes = _first_nodes(saturation, spelled)
    proven: dict[tuple[Pattern, tuple[int, ...]], list[Match]] = {}
    for pattern, inputs, scalars, outputs in claims:
        given, landed = ([spelled.of[scratch.numbers[x]] for x in xs] for xs in (inputs, outputs))
        if all(number in nodes and number not in given for number in landed):
            inputs = tuple(map(nodes.get, given, inputs))
            match = Match(pattern, inputs, scalars, tuple(nodes[number] for number in landed))
            proven.setdefault((pattern, tuple(landed)), []).append(match)
    return [match for rivals in proven.values() for match in _distinct(rivals, saturation)]


def _first_nodes(saturation: Saturation, classes: Classes) -> dict[int, Node]:
    """The earliest node of `saturation` in each class that has one."""
    nodes: dict[int, Node] = {}
    for number, node in zip(classes.of, saturation.nodes, strict=False):
        nodes.setdefault(number, node)
    return nodes


def _claims(
    pattern: Pattern, sketch: Sketch, finder: Finder, nodes: Mapping[int, Node]
) -> Iterator[Match]:
    """Each candidate that the reference accepts, with its outputs as new nodes."""
    programs: dict[tuple[tuple[Operand, ...], str], Program | None] = {}
    count = len(sketch.operands)
    for size, binding in finder.candidates(sketch):
        inputs = tuple(_node(source, nodes) for source in binding[:count])
        scalars = tuple(guess.value for guess in binding[count:])
        # Text tells 0.0 from -0.0.
        key = _operands(inputs), repr(scalars)
        if key not in programs:
            programs[key] = traced(pattern, key[0], scalars)
        program = programs[key]
        if program is not None:
            outputs = applied(program, inputs)
            if outputs[0].size == size:
                yield Match(pattern, inputs, scalars, tuple(outputs))


def _operands(nodes: Sequence[Node]) -> tuple[Operand, ...]:
    return tuple(Operand(node.shape, node.dtype) for node in nodes)


def _node(source: Source, nodes: Mapping[int, Node]) -> Node:
    node = nodes[source.number]
    for view in source.views:
        node = Node(view.op, (node,), view.shape, node.dtype, view.attr)
    return node


def _distinct(rivals: list[Match], saturation: Saturation) -> list[Match]:
    """Of a pattern's matches for the same outputs, those that are not a lesser version of another.

    A match is lesser if it needs more views that the graph lacks, assumes more factors of one, or
    reads more memory. Those that tie differ in more than the order of their inputs.
    """

    def shortfall(match: Match) -> tuple[int, int, int]:
        lacking = sum(node not in saturation.numbers for node in match.inputs)
        return lacking, match.scalars.count(1), sum(node.size for node in match.inputs)

    least = min(map(shortfall, rivals))
    kept: dict[frozenset[Node], Match] = {}
    for match in rivals:
        if shortfall(match) == least:
            kept.setdefault(frozenset(match.inputs), match)
    return list(kept.values())[: 1 if least[0] else None]


def apply_rewrites(
    saturation: Saturation, rewrites: Sequence[Rewrite], sketches: Mapping[Pattern, Sketch]
) -> None:
    """Add the right side of each rule wherever its left side is proven to be."""
    right_sides = {rewrite.pattern: rewrite.counterpart for rewrite in rewrites}
    sketches = {pattern: sketches[pattern] for pattern in right_sides}
    for _ in range(_REWRITE_ROUNDS):
        classes = saturation.classes()
        grew = False
        for pattern, inputs, scalars, outputs in find_matches(saturation, classes, sketches):
            program = traced(right_sides[pattern], _operands(inputs), scalars)
            if program is not None:
                pairs = zip(outputs, applied(program, inputs), strict=True)
                grew |= saturation.propose(pattern.name, list(pairs))
        if not grew:
            return
        saturation.saturate()
    saturation.stopped = "iteration limit"
