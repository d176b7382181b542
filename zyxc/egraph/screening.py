"""Leaving out the patterns that a graph cannot hold, before any time goes into their sketches."""

from collections.abc import Iterable, Iterator, Sequence

from zyxc.egraph.patterns import Pattern
from zyxc.graph.editing import descendants
from zyxc.graph.node import Node
from zyxc.graph.ops import TRANSCENDENTAL, Op

_BATCH_OF_PRODUCTS = "batch of matrix products"


def plausible(patterns: Iterable[Pattern], nodes: Sequence[Node]) -> list[Pattern]:
    """Those whose functions and kinds of product the graph has, or the built-in rules can make."""
    present = set(_traits(nodes))
    for node in nodes:
        if node.op is Op.REDUCE and node.inputs[0].op is Op.MUL:
            present |= {Op.CONTRACT, _BATCH_OF_PRODUCTS} if len(node.shape) > 2 else {Op.CONTRACT}
    return [each for each in patterns if present.issuperset(_traits(_varying(each)))]


def _varying(pattern: Pattern) -> set[Node]:
    nodes = pattern.program.nodes()
    return descendants(nodes[: pattern.program.input_count], nodes)


def _traits(nodes: Iterable[Node]) -> Iterator[Op | str]:
    for node in nodes:
        if node.op is Op.CONTRACT:
            yield Op.CONTRACT
            left, right = ({label for label in labels if label >= 0} for labels in node.attr)
            if left & right and left - right and right - left:
                yield _BATCH_OF_PRODUCTS
        elif node.op in TRANSCENDENTAL and node.op is not Op.POW:
            yield node.op
