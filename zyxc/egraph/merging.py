"""Matmuls that share an operand, as slices of one product with their weights side by side."""

from collections.abc import Hashable, Iterable, Iterator

from zyxc.egraph.widening import widened_last
from zyxc.graph import build
from zyxc.graph.editing import beneath
from zyxc.graph.node import Node
from zyxc.graph.ops import Op

_MOST_MERGED = 8


def merged_products(nodes: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    """Each product that has siblings, with the slice that equals it."""
    families: dict[tuple[int, int, Hashable], list[Node]] = {}
    for node in nodes:
        if node.op is Op.CONTRACT:
            for side, weights in enumerate(node.inputs):
                own, other = node.attr[side], node.attr[1 - side]
                free = [axis for axis, label in enumerate(own) if label not in other]
                if free and _is_stored(weights):
                    layout = build.resized(weights.shape, free[0], 0)
                    shared = node.inputs[1 - side], node.attr, layout
                    families.setdefault((side, free[0], shared), []).append(node)
    for (side, axis, _), family in families.items():
        for start in range(0, len(family) - 1, _MOST_MERGED):
            yield from _merged(family[start : start + _MOST_MERGED], side, axis)


def _is_stored(node: Node) -> bool:
    """Weights must be at hand by the first product, as an input always is."""
    return beneath(node, (Op.PERMUTE, Op.CAST))[0].op is Op.INPUT


def _merged(products: list[Node], side: int, axis: int) -> Iterator[tuple[Node, Node]]:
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
