"""`A @ B + A @ C` is `A @ (B + C)`, wherever the two products are in a sum."""

import functools
import operator
from collections.abc import Iterator

from zyxc.graph import build
from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Contraction, Op
from zyxc.rewrites.rules.graph import Graph, Pair

_Term = tuple[float, Node]  # a coefficient, and a value of any shape with as many elements


def factored_sums(graph: Graph) -> Iterator[Pair]:
    """Each sum with products that share an operand, paired with one that has fewer products."""
    inside: set[Node] = set()
    for total in reversed(graph.nodes):
        is_sum = total.op in (Op.ADD, Op.SUB) and total not in inside
        if not is_sum or not total.dtype.is_float or total.dtype is DType.F16:
            continue
        terms, waiting = list[_Term](), _summands(1.0, total)
        for scale, x in waiting:
            if graph.has_one_use(x) and (parts := _summands(scale, x)):
                inside.add(x)
                waiting += parts
            else:
                terms.append((scale, x))
        groups: dict[tuple[Node, Shape, Shape], list[int]] = {}
        for at, (_, x) in enumerate(terms):
            for side in (0, 1) if x.op is Op.CONTRACT and graph.has_one_use(x) else ():
                groups.setdefault((x.inputs[side], _labels(x, side).left, x.shape), []).append(at)
        left, merged = dict(enumerate(terms)), list[_Term]()
        for (shared, labels, _), group in sorted(groups.items(), key=lambda each: -len(each[1])):
            if len(group := [at for at in dict.fromkeys(group) if at in left]) > 1:
                merged.append((1.0, _factored(shared, labels, [left.pop(at) for at in group])))
        if merged:
            every = [*merged, *left.values()]
            yield total, _sum([(scale, build.reshape(x, total.shape)) for scale, x in every])


def _summands(scale: float, x: Node) -> list[_Term]:
    signs = {Op.ADD: (1, 1), Op.SUB: (1, -1), Op.NEG: (-1,), Op.RESHAPE: (1,)}
    if x.op in signs:
        return [(scale * sign, each) for sign, each in zip(signs[x.op], x.inputs, strict=True)]
    for at in {Op.MUL: (0, 1), Op.DIV: (1,)}.get(x.op, ()):
        factor = x.inputs[at]
        if factor.op is Op.CONSTANT and (value := float(from_bits(factor.attr, x.dtype))):
            return [(scale * value if x.op is Op.MUL else scale / value, x.inputs[1 - at])]
    return []


def _labels(product: Node, side: int) -> Contraction:
    """Its labels, with the operand at `side` on the left."""
    return Contraction.of(product.attr[side], product.attr[1 - side], range(len(product.shape)))


def _factored(shared: Node, labels: tuple[int, ...], products: list[_Term]) -> Node:
    weights: list[_Term] = []
    order: tuple[int, ...] = ()
    for scale, x in products:
        side = 0 if x.inputs[0] is shared and _labels(x, 0).left == labels else 1
        theirs = _labels(x, side).right
        order = order or theirs
        weights.append((scale, build.permute(x.inputs[1 - side], map(theirs.index, order))))
    return build.contract(shared, labels, _sum(weights), order, range(len(products[0][1].shape)))


def _sum(terms: list[_Term]) -> Node:
    return functools.reduce(operator.add, (x if scale == 1 else x * scale for scale, x in terms))
