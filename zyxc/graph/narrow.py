"""Low-precision matmuls: a wide contraction whose operands are each cast from a narrow type.

A kernel recognizes that pattern and uses its device's dot-product instructions.
"""

from collections.abc import Sequence

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.transforms.adjoints import ADJOINTS
from zyxc.graph.transforms.gradients import with_gradient

# Each narrow type, and the type that its products are summed in.
WIDE = {DType.BF16: DType.F32, DType.F16: DType.F32, DType.I8: DType.I32, DType.U8: DType.I32}


def is_widening(node: Node) -> bool:
    return node.op is Op.CAST and WIDE.get(node.inputs[0].dtype) is node.dtype


def widened_product(product: Node, operands: Sequence[Node]) -> Node:
    """The contraction `product` applied to narrow `operands`, which are widened first."""
    wide = WIDE[operands[0].dtype]
    inputs = tuple(build.cast(operand, wide) for operand in operands)
    return Node(Op.CONTRACT, inputs, product.shape, wide, product.attr)


def straight_through(product: Node, estimate: Node) -> Node:
    """A straight-through estimator: `estimate`, with the gradient of the contraction `product`."""

    def rule(gradient: Node, _: Node, *operands: Node) -> list[Node | None]:
        exact = product.with_inputs(operands)
        return [ADJOINTS[Op.CONTRACT](gradient, exact, side) for side in (0, 1)]

    return with_gradient(estimate, product.inputs, rule)
