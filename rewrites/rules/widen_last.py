"""Moves a matmul operand's widening cast after its views, so that intermediates stay narrow."""

from collections.abc import Iterator

from zyxc.graph import build
from zyxc.graph.narrow import is_widening
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import VIEWS, Op
from zyxc.rewrites.rules.graph import Graph, Pair


def products_widened_last(graph: Graph) -> Iterator[Pair]:
    """Each matmul that reads views of a widened value, paired with one that casts last."""
    nodes = [*graph.nodes, *graph.others]
    if any(map(is_widening, nodes)):
        for product in (node for node in nodes if node.op is Op.CONTRACT):
            operands = tuple(map(widened_last, product.inputs))
            if operands != product.inputs:
                yield product, product.with_inputs(operands)


def widened_last(operand: Node) -> Node:
    """`operand` with the cast after its views, if all their sources are widened from one dtype."""
    if not _commutes_with_cast(operand):
        return operand
    nodes = ancestors([operand], lambda node: not _commutes_with_cast(node))
    narrow = {node: node.inputs[0] for node in nodes if is_widening(node)}
    views = list(filter(_commutes_with_cast, nodes))
    if len(narrow) + len(views) < len(nodes) or len({x.dtype for x in narrow.values()}) > 1:
        return operand
    for view in views:
        sources = tuple(narrow[source] for source in view.inputs)
        narrow[view] = Node(view.op, sources, view.shape, sources[0].dtype, view.attr)
    return build.cast(narrow[operand], operand.dtype)


def _commutes_with_cast(node: Node) -> bool:
    """Zero is the one fill that has the same bits in every type."""
    return node.op in VIEWS and not (node.op is Op.PAD and node.attr.fill)
