"""A product or a sum moves before the linear ops that act on its operand's other axes.

`f(x) @ w` is `f(x @ w)` if `f` is linear and treats every column alike. If `f` only copies
elements, as a nearest-neighbour upsampling does, that is true of floats too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import VIEWS, Op
from zyxc.rewrites.rules.graph import Graph, Pair
from zyxc.rewrites.rules.products.selections import (
    PLAIN_VIEWS,
    Pick,
    Selection,
    batched,
    lengths,
    operand_selections,
    remainder,
    selected,
    slope,
)

_COPIES = PLAIN_VIEWS | {Op.SLICE, Op.WINDOW, Op.GATHER, Op.CAST}
_ADDITIVE = frozenset({Op.ADD, Op.SUB, Op.NEG})
_LINEAR = _COPIES | _ADDITIVE | {Op.MUL, Op.DIV, Op.CONTRACT, Op.REDUCE}
_MAX_MOVES = 48
_MAX_SHARE = 0.75  # of the multiply-adds


def products_before_copies(graph: Graph) -> Iterator[Pair]:
    """Each contraction of repeated elements, paired with one that is repeated afterwards."""
    for node in graph.nodes:
        if node.op is Op.CONTRACT:
            sums = [_product(node, side) for side in (0, 1) if _repeats(node.inputs[side])]
            yield from _cheapest(graph, node, sums, _COPIES)


def products_first(graph: Graph) -> Iterator[Pair]:
    """Each contraction, paired with the cheapest way to move it into an operand."""
    for node in graph.nodes:
        # A dot product of rows is often subtracted from its own terms, as in softmax's gradient,
        # and cancels exactly only while it is computed from them.
        if node.op is Op.CONTRACT and node.dtype is not DType.F16 and any(node.attr.free):
            # The rule file regroups a product of a product.
            sums = [_product(node, at) for at, x in enumerate(node.inputs) if x.op is not node.op]
            yield from _cheapest(graph, node, sums, _LINEAR)


def sums_first(graph: Graph) -> Iterator[Pair]:
    """Each sum of a product, paired with a product of sums."""
    for node in graph.nodes:
        if node.op is Op.REDUCE and node.attr.combine is Op.ADD and node.dtype is not DType.F16:
            (x,), every = node.inputs, node.attr.axes
            subsets = dict.fromkeys([every, *((axis,) for axis in every)])
            sums = [_Sum(node, x, (), axes, None) for axes in subsets]
            yield from _cheapest(graph, node, sums, _LINEAR)


def _repeats(x: Node) -> bool:
    while x.op in _COPIES:
        if x.op in (Op.EXPAND, Op.GATHER) and x.size > x.inputs[0].size:
            return True
        x = x.inputs[0]
    return False


class _Sum(NamedTuple):
    """`node` sums `operand` over the axes `summed`, perhaps times weights that share `batch`."""

    node: Node
    operand: Node
    batch: Sequence[int]
    summed: Sequence[int]
    side: int | None  # of `operand`, in a contraction

    @property
    def new_axes(self) -> list[int]:
        """The axes of the result that come from the weights alone."""
        return [] if self.side is None else self.node.attr.free[1 - self.side]

    @property
    def leading(self) -> Shape:
        batch = (self.operand.shape[axis] for axis in self.batch)
        return (*batch, *(self.node.shape[axis] for axis in self.new_axes))

    def of(self, x: Node) -> Node:
        """The sum of `x`, which starts with the batch axes and the summed axes."""
        count, axes = len(self.batch), [*self.batch, *self.summed]
        if self.side is None:
            return build.reduce(x, Op.ADD, range(len(axes)))
        labels = [self.node.attr[self.side][axis] for axis in axes]
        rest = [(axis,) for axis in range(len(axes), len(x.shape))]
        weights, theirs = self.node.inputs[1 - self.side], self.node.attr[1 - self.side]
        result = [*labels[:count], *self.new_axes, *rest]
        return build.contract(x, [*labels, *rest], weights, theirs, result)

    def finished(self, x: Node) -> Node:
        """`node`, given `x`, which is the sum of the selected `operand`."""
        if self.side is None:
            return build.reshape(build.reduce(x, Op.ADD, self._other_axes), self.node.shape)
        own = self.node.attr[self.side]
        labels = [*(own[at] for at in self.batch), *self.new_axes, *self.node.attr.free[self.side]]
        x = build.reshape(x, tuple(self.node.shape[label] for label in labels))
        return build.permute(x, map(labels.index, range(len(labels))))

    @property
    def _other_axes(self) -> list[int]:
        return [axis for axis in self.node.attr.axes if axis not in self.summed]


def _product(node: Node, side: int) -> _Sum:
    labels = node.attr[side]
    batch = [axis for axis, label in enumerate(labels) if label in node.attr.batch]
    summed = [axis for axis, label in enumerate(labels) if label < 0]
    return _Sum(node, node.inputs[side], batch, summed, side)


class _Term(NamedTuple):
    """A value to be summed, with a pick for each batch axis and summed axis."""

    node: Node
    selection: Selection
    casts: tuple[DType, ...] = ()  # that it needs first, which only copies commute with


# A term that the sum moves past, and its operands: terms, or factors that are already selected.
_Move = tuple[_Term, list[_Term | tuple[Node, Selection]]]


def _cheapest(graph: Graph, node: Node, sums: list[_Sum], ops: frozenset[Op]) -> Iterator[Pair]:
    options = [(*_moves(graph, each, ops), each) for each in sums if each.operand.op in ops]
    if options:
        _, moves, best = max(options, key=lambda option: option[0])
        if moves:
            yield node, _rebuilt(best, moves)


def _moves(graph: Graph, total: _Sum, ops: frozenset[Op]) -> tuple[float, list[_Move]]:
    """Sweep backwards, and stop where most multiply-adds are saved. Returns that saving too."""
    x, count = total.operand, len(total.batch)
    columns = math.prod(total.leading[count:])
    depth = math.prod(x.shape[axis] for axis in total.summed)
    frontier = {_Term(x, tuple(Pick.along(x.shape, at) for at in (*total.batch, *total.summed))): 0}
    before, after = float(x.size * columns), float(x.size * columns)
    best, moves, seen = (0.0, 0), list[_Move](), set(frontier)
    replaced = {total.node}  # what is no longer needed, once the sum has moved past it
    while frontier and depth > 1 and len(moves) < _MAX_MOVES:
        del frontier[term := max(frontier, key=lambda term: term.node.serial)]
        node = term.node
        if node.op not in ops or not (operands := _operands(term, count)):
            continue
        moves.append((term, operands))
        if node not in graph.roots and replaced.issuperset(graph.users.get(node, ())):
            replaced.add(node)
            before += _multiply_adds(node)
        after += _multiply_adds(node) * columns / depth - node.size * columns
        for each in operands:
            if isinstance(each, _Term) and each not in seen:
                seen.add(each)
                frontier[each] = 0
                after += each.node.size * columns
        # A kernel reads through views anyway, so a sum gains only by passing a product.
        is_fused = total.side is None and all(x.node.op is not Op.CONTRACT for x, _ in moves)
        if after <= _MAX_SHARE * before and before - after > best[0] and not is_fused:
            best = before - after, len(moves)
    return best[0], moves[: best[1]]


def _multiply_adds(node: Node) -> int:
    if node.op is Op.CONTRACT:
        return int(node.size * node.attr.summed_size(node.inputs[0].shape))
    return node.inputs[0].size if node.op is Op.REDUCE else 0


def _operands(term: _Term, count: int) -> list[_Term | tuple[Node, Selection]] | None:
    """None unless the op is linear in the operands that vary along the summed axes."""
    node, selection, casts = term
    inner = operand_selections(node, selection)
    if node.op is Op.CAST:
        casts = (node.dtype, *casts)
    elif node.op not in _COPIES and (casts or not _is_linear(node)):
        return None
    operands: list[_Term | tuple[Node, Selection]] = []
    for at, (x, own) in enumerate(zip(node.inputs, inner, strict=True) if inner else ()):
        may_be_factor = node.op not in VIEWS | _ADDITIVE and len(node.inputs) > 1
        if may_be_factor and all(slope(x, pick) == 0 for pick in own[count:]):
            operands.append((x, own))
        elif any(pick.span < pick.limit for pick in own) or (at and node.op in _FIRST_ONLY):
            return None
        else:
            operands.append(_Term(x, own, casts))
    terms = sum(isinstance(each, _Term) for each in operands)
    return operands if terms == 1 or node.op in _ADDITIVE else None


_FIRST_ONLY = (Op.DIV, Op.GATHER)  # These are linear in their first operand alone.


def _is_linear(node: Node) -> bool:
    if node.op is Op.REDUCE:
        return node.attr.combine is Op.ADD
    return node.op is not Op.DIV or node.dtype.is_float


def _rebuilt(total: _Sum, moves: list[_Move]) -> Node:
    count, leading = len(total.batch), total.leading
    sums: dict[_Term, Node] = {}

    def operand(each: _Term | tuple[Node, Selection]) -> Node:
        if not isinstance(each, _Term):
            x, own = each
            firsts = tuple(pick._replace(indices=range(1)) for pick in own[count:])
            shape = (*lengths(own[:count]), *[1] * len(total.new_axes), *remainder(x.shape, own))
            return build.reshape(selected(x, own[:count] + firsts), shape)
        if each not in sums:
            x = selected(each.node, each.selection)
            for dtype in each.casts:
                x = build.cast(x, dtype)
            sums[each] = total.of(x)
        return sums[each]

    for term, operands in reversed(moves):
        inputs, shape = list(map(operand, operands)), remainder(term.node.shape, term.selection)
        is_cast = term.node.op is Op.CAST
        sums[term] = inputs[0] if is_cast else batched(term.node, inputs, leading, shape)
    return total.finished(sums[moves[0][0]])
