"""A product's narrow operand is widened last, so that whatever is stored on the way is narrow."""

from collections.abc import Iterator, Sequence

from zyxc.graph import build
from zyxc.graph.narrow import is_widening
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import VIEWS, Op


def products_widened_last(nodes: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """Each product that reads views of a widened value, with the one that widens the views."""
    if any(map(is_widening, nodes)):
        for product in (node for node in nodes if node.op is Op.CONTRACT):
            operands = tuple(map(widened_last, product.inputs))
            if operands != product.inputs:
                yield product, product.over(operands)


def widened_last(operand: Node) -> Node:
    """`operand`, with the cast outside its views if all that they show is widened from one type."""
    if not _is_passed(operand):
        return operand
    nodes = ancestors([operand], lambda node: not _is_passed(node))
    narrow = {node: node.inputs[0] for node in nodes if is_widening(node)}
    views = list(filter(_is_passed, nodes))
    if len(narrow) + len(views) < len(nodes) or len({x.dtype for x in narrow.values()}) > 1:
        return operand
    for view in views:
        sources = tuple(narrow[source] for source in view.inputs)
        narrow[view] = Node(view.op, sources, view.shape, sources[0].dtype, view.attr)
    return build.cast(narrow[operand], operand.dtype)


def _is_passed(node: Node) -> bool:
    """Zero is the one fill that has the same bits in every type."""
    return node.op in VIEWS and not (node.op is Op.PAD and node.attr.fill)
