"""Products of narrow numbers: a wide contraction whose operands are each cast from a narrow type.

A kernel recognises that form and uses its device's dot-product instructions.
"""

from collections.abc import Callable, Collection, Container, Mapping, Sequence

from zyxc.graph import build
from zyxc.graph.adjoints import ADJOINTS
from zyxc.graph.dtypes import DType, from_bits, to_bits
from zyxc.graph.gradients import with_gradient
from zyxc.graph.node import Node
from zyxc.graph.ops import MARKERS, Op

# Each narrow type, and the type that its products are summed in.
WIDE = {DType.BF16: DType.F32, DType.F16: DType.F32, DType.I8: DType.I32, DType.U8: DType.I32}
# The views that show every element of their source, and nothing else.
REARRANGING = frozenset({Op.RESHAPE, Op.EXPAND, Op.PERMUTE, Op.WINDOW})


def is_widening(node: Node) -> bool:
    return node.op is Op.CAST and WIDE.get(node.inputs[0].dtype) is node.dtype


def beneath(node: Node, ops: Collection[Op], ends: Container[Node] = ()) -> tuple[Node, list[Node]]:
    """What `node` is a view of by way of `ops`, and those that are no markers, innermost first."""
    views = []
    while node.op in ops and node not in ends:
        views += [node] * (node.op not in MARKERS)
        node = node.inputs[0]
    return node, views[::-1]


def viewed(source: Node, views: Sequence[Node]) -> Node:
    """The same views of another source, which may have another dtype."""
    for view in views:
        attr = view.attr
        if view.op is Op.PAD and view.dtype is not source.dtype:
            fill = from_bits(attr.fill, view.dtype).item()
            attr = attr._replace(fill=to_bits(fill, source.dtype))
        source = Node(view.op, (source,), view.shape, source.dtype, attr)
    return source


def widened_product(product: Node, operands: Sequence[Node]) -> Node:
    """The contraction `product`, of narrow `operands` instead of its own."""
    wide = WIDE[operands[0].dtype]
    inputs = tuple(build.cast(operand, wide) for operand in operands)
    return Node(Op.CONTRACT, inputs, product.shape, wide, product.attr)


def standing_for(product: Node, estimate: Node) -> Node:
    """`estimate`, with the gradient of the contraction `product`: rounding has none of its own."""

    def rule(gradient: Node, _: Node, *operands: Node) -> list[Node | None]:
        return [ADJOINTS[Op.CONTRACT](gradient, product.over(operands), side) for side in (0, 1)]

    return with_gradient(estimate, product.inputs, rule)


def rebuilt(
    nodes: Sequence[Node], change: Callable[[Node, Node], Node], replacements: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Each of `nodes`, oldest first, over `replacements` and as `change(original, copy)` has it."""
    copies = dict(replacements)
    for node in nodes:
        inputs = tuple(copies.get(source, source) for source in node.inputs)
        copies[node] = change(node, node if inputs == node.inputs else node.over(inputs))
    return copies
