"""A product with a one-hot or diagonal matrix is a gather."""

from collections.abc import Iterator

from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.rewrites.rules.graph import Graph, Pair
from zyxc.rewrites.rules.products.selections import (
    PLAIN_VIEWS,
    Pick,
    batched,
    first_along,
    operand_selections,
    remainder,
    slope,
)

_MAX_DEPTH = 12
# The operands whose zeros are zeros of the result.
_KEEP_ZEROS = {
    **dict.fromkeys([*PLAIN_VIEWS, Op.CAST, Op.NEG, Op.DIV], (0,)),
    **dict.fromkeys([Op.MUL, Op.AND, Op.WHERE], (0, 1)),
}


def one_hot_products(graph: Graph) -> Iterator[Pair]:
    """Each contraction with at most one term along a summed axis, paired with that term."""
    for node in graph.nodes:
        for side, x in enumerate(node.inputs if node.op is Op.CONTRACT else ()):
            for axis in (axis for axis, label in enumerate(node.attr[side]) if label < 0):
                if places := _only_nonzero(x, Pick.along(x.shape, axis), _MAX_DEPTH):
                    yield node, _term(node, side, axis, places)


def _only_nonzero(x: Node, pick: Pick, depth: int) -> Node | None:
    """The one index along `pick` at which `x` may differ from zero. It may be out of range."""
    inner = operand_selections(x, (pick,)) if depth and pick.span == pick.limit > 1 else None
    if not inner:
        return None
    if x.op is Op.EQ:
        left, right = (slope(side, pick) for side in x.inputs)
        if left is None or right is None or abs(left - right) != 1:
            return None
        a, b = (first_along(side, (pick,)) for side in x.inputs)
        return b - a if left > right else a - b
    if x.op is Op.WHERE and (x.inputs[2].op, x.inputs[2].attr) != (Op.CONSTANT, 0):
        return None
    for at in _KEEP_ZEROS.get(x.op, ()):
        if places := _only_nonzero(x.inputs[at], inner[at][0], depth - 1):
            is_view = x.op in PLAIN_VIEWS
            return batched(x, [places], (1,), remainder(x.shape, (pick,))) if is_view else places
    return None


def _term(product: Node, side: int, axis: int, places: Node) -> Node:
    """Where a place is out of range, the gathers clamp it, and so find a factor of zero."""
    x, weights = product.inputs[side], product.inputs[1 - side]
    places = build.reshape(places, build.resized(x.shape, axis, 1))
    # The axes of the result, then the summed ones.
    rank, summed = len(product.shape), sum(label < 0 for label in product.attr.left)
    own, theirs = (
        [a if a >= 0 else rank - 1 - a for a in product.attr[at]] for at in (side, 1 - side)
    )
    sizes = dict(enumerate(product.shape)) | dict(zip(own, x.shape, strict=True))
    every = tuple(sizes[at] for at in range(rank + summed))
    shape = build.resized(every, own[axis], 1)
    table = build.broadcast_along(weights, theirs, every)
    rows = build.gather(table, build.broadcast_along(places, own, shape), own[axis])
    terms = rows * build.broadcast_along(build.gather(x, places, axis), own, shape)
    others = [at for at in range(rank, len(shape)) if shape[at] > 1]
    return build.reshape(build.reduce(terms, Op.ADD, others), product.shape)
