"""Matmuls that share an operand become slices of one matmul with concatenated weights."""

from collections.abc import Hashable, Iterator

from zyxc.graph import build
from zyxc.graph.editing import strip_views
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.rewrites.rules.graph import Graph, Pair
from zyxc.rewrites.rules.widen_last import widened_last

_MAX_MERGED = 8


def merged_products(graph: Graph) -> Iterator[Pair]:
    """Each matmul that shares an operand with others, paired with its slice of the merged one."""
    groups: dict[tuple[int, int, Hashable], list[Node]] = {}
    for node in graph.nodes:
        if node.op is Op.CONTRACT:
            for side, weights in enumerate(node.inputs):
                if (free := node.attr.free[side]) and _is_input(weights):
                    axis = node.attr[side].index(free[0])
                    layout = build.resized(weights.shape, axis, 0)
                    shared = node.inputs[1 - side], node.attr, layout
                    groups.setdefault((side, axis, shared), []).append(node)
    for (side, axis, _), group in groups.items():
        for start in range(0, len(group) - 1, _MAX_MERGED):
            yield from _merged(group[start : start + _MAX_MERGED], side, axis)


def _is_input(node: Node) -> bool:
    """The weights must be available before the first matmul, as an input always is."""
    return strip_views(node, (Op.PERMUTE, Op.CAST))[0].op is Op.INPUT


def _merged(products: list[Node], side: int, axis: int) -> Iterator[Pair]:
    first = products[0]
    operands = list(first.inputs)
    operands[side] = build.concat([product.inputs[side] for product in products], axis)
    along = first.attr[side][axis]
    shape = build.resized(first.shape, along, operands[side].shape[axis])
    whole = Node(Op.CONTRACT, tuple(map(widened_last, operands)), shape, first.dtype, first.attr)
    start = 0
    for product in products:
        yield product, build.narrow(whole, along, start, product.shape[along])
        start += product.shape[along]
