"""Skipping the columns that a mask hides from a whole block.

A block first runs on the range of columns that its masks leave visible. Interval arithmetic then
bounds what the other columns would have added to each reduction. Unless that is nothing, as it is
not for a fully masked row or an infinite value, the block runs again on all columns.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, ancestors, topological_order
from zyxc.graph.ops import ELEMENTWISE, Op, identity
from zyxc.kernel.tiled.block import Block

_HIDING = -9000.0  # A score this low is taken for a mask. Some models use -10000, in BF16.
_FIRST, _LAST = DType.I32.bounds
_VIEWS = frozenset({Op.RESHAPE, Op.PERMUTE, Op.EXPAND})
_INCREASING = frozenset(
    {Op.BARRIER, Op.ADD, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.CAST, Op.SQRT, Op.TANH, Op.ERF}
    | {Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG1P}
)

Interval: TypeAlias = tuple[Node, Node]


class Mask(NamedTuple):
    """An entry that hides a column where it is between `low` and `high`."""

    entry: Node
    low: float
    high: float

    def visible_range(self, block: Block, is_stored: bool) -> list[Node]:
        """The first column that some row sees, and the end of the last."""
        entry, axes = self.entry, range(len(self.entry.shape))
        is_hidden = entry.equals(self.high) if self.low == self.high else entry <= self.high
        column = block.columns[entry]
        at, count = build.iota(entry.shape, column, DType.I32), entry.shape[column]
        ends = build.where(is_hidden, count, at), build.where(is_hidden, 0, at + 1)
        if is_stored:  # Beyond the sizes it may hold anything.
            ends = block.masked(ends[0], entry, _LAST), block.masked(ends[1], entry, _FIRST)
        return [build.reduce(ends[0], Op.MIN, axes), build.reduce(ends[1], Op.MAX, axes)]


class Skipping(NamedTuple):
    masks: list[Mask]
    is_safe: Node  # an I32 scalar: 1 if the hidden columns change nothing


class _Unsupported(Exception):
    pass


def find_skipping(
    block: Block,
    outputs: Collection[Node],
    varying: set[Node],
    constants: Mapping[Node, float],
    ignored: Container[Node],
) -> Skipping | None:
    """`varying` are the entries that differ from column to column. None of `ignored` is a mask."""
    core = [node for node in block.own.values() if node in block.columns]
    sums = [x for x in core if block.columns[x] < 0 or block.is_accumulated(block.whole[x])]
    wide_outputs = {x for x in outputs if block.columns.get(x, -1) >= 0}
    known = ELEMENTWISE | _VIEWS | {Op.REDUCE, Op.CONTRACT}
    if not (block.has_plain_columns and sums and wide_outputs <= {*sums}):
        return None
    behind_all = set.intersection(*(set(ancestors([node])) for node in sums))
    nodes = [node for node in topological_order(behind_all) if block.whole[node] not in ignored]
    masks = list(dict.fromkeys(_masks(nodes, varying, constants)))
    if not any(node.op in (Op.EXP, Op.EXP2) for node in core):  # What is added is then a bias.
        masks = [mask for mask in masks if mask.low == mask.high]
    if not masks or not all(node.op in known for node in core):
        return None
    extreme = functools.cache(functools.partial(_extreme, block))
    by_size: dict[int, list[Node]] = {}
    try:
        for mask in masks:
            bounds = _Bounds(block, mask, varying, extreme)
            for node in sums:
                holds = bounds.adds_nothing(node)
                by_size.setdefault(holds.size, []).append(build.reshape(holds, (holds.size,)))
    except _Unsupported:
        return None
    every = (functools.reduce(operator.and_, each) for each in by_size.values())
    is_safe = functools.reduce(operator.and_, (build.reduce(x, Op.MIN, [0]) for x in every))
    return Skipping(masks, build.cast(is_safe, DType.I32))


def _masks(
    nodes: Collection[Node], varying: set[Node], constants: Mapping[Node, float]
) -> Iterator[Mask]:
    for node in (node for node in nodes if node.dtype.is_float):
        if node.op is Op.WHERE and node.inputs[0] in varying:
            for chosen, fill in zip((True, False), node.inputs[1:], strict=True):
                if constants.get(fill, 1) == 0 or constants.get(fill, 1) <= _HIDING:
                    yield Mask(node.inputs[0], chosen, chosen)
        elif node.op in (Op.ADD, Op.MUL):
            ends = (-math.inf, _HIDING) if node.op is Op.ADD else (0, 0)
            yield from (Mask(each, *ends) for each in node.inputs if each in varying)


def _extreme(block: Block, node: Node, combine: Op | None) -> Node:
    """Over a whole tile. With no `combine`, the largest magnitude."""
    terms = node if combine else node.apply(Op.ABS)
    terms = block.masked(terms, node, identity(combine or Op.MAX, node.dtype))
    return build.reduce(terms, combine or Op.MAX, range(len(node.shape)))


class _Bounds:
    """Intervals for the values of the columns that `mask` hides. They read no such column."""

    def __init__(
        self,
        block: Block,
        mask: Mask,
        varying: set[Node],
        extreme: Callable[[Node, Op | None], Node],
    ) -> None:
        self._block, self._varying, self._extreme = block, varying, extreme
        low = mask.entry.like(mask.low)
        self._known = {mask.entry: (low, low if mask.low == mask.high else low.like(mask.high))}

    def _is_wide(self, node: Node) -> bool:
        return node not in self._block.entries and self._block.columns.get(node, -1) >= 0

    def adds_nothing(self, node: Node) -> Node:
        """For each row, whether the hidden columns leave this reduction as it is."""
        wide = list(filter(self._is_wide, node.inputs))
        if not wide or not node.dtype.is_float:
            raise _Unsupported
        terms, column = self.of(wide[0]), self._block.columns[wide[0]]
        combine = node.attr.combine if node.op is Op.REDUCE else Op.ADD
        if len(wide) == 2 and node.attr.left == node.attr.right:
            terms = _corners(Op.MUL, terms, self.of(wide[1]))
        elif len(wide) < len(node.inputs):
            (other,) = set(node.inputs) - set(wide)
            factor = build.expand(self._extreme(other, None), wide[0].shape)
            terms = terms[0] * factor, terms[1] * factor
        elif node.op is Op.CONTRACT:
            raise _Unsupported
        if combine is Op.ADD:
            holds = terms[0].equals(0) & terms[1].equals(0)
        elif combine is Op.MAX and not self._block.is_accumulated(self._block.whole[node]):
            holds = terms[1] <= build.spread(node, node.attr.axes, wide[0].shape)
        else:
            raise _Unsupported
        like = wide[0]  # A mask's operand has all its limits.
        while like.op is Op.WHERE and {*self._block.limits(like)} < {
            *self._block.limits(like.inputs[1])
        }:
            like = like.inputs[1]
        return build.narrow(self._block.masked(holds, like, True), column, 0, 1)

    def of(self, node: Node) -> Interval:
        if node not in self._known:
            is_exact = not self._is_wide(node) and node not in self._varying
            self._known[node] = (node, node) if is_exact else self._compute(node)
        return self._known[node]

    def _compute(self, node: Node) -> Interval:
        op, shape = node.op, node.shape
        if op is Op.INPUT and node.dtype.is_float:
            low, high = (build.expand(self._extreme(node, x), shape) for x in (Op.MIN, Op.MAX))
            return low, high
        if op is Op.CONTRACT and node.dtype.is_float and not any(map(self._is_wide, node.inputs)):
            left, right = (self._extreme(operand, None) for operand in node.inputs)
            most = build.expand(
                left * right * 2 * node.attr.summed_size(node.inputs[0].shape), shape
            )
            return -most, most
        if op in _VIEWS or op in ELEMENTWISE:
            is_ordered = not any(each.dtype.is_integer for each in (node, *node.inputs))
            if found := (is_ordered or op in _VIEWS) and self._elementwise(node):
                return found
        return node.like(node.dtype.bounds[0]), node.like(node.dtype.bounds[1])

    def _elementwise(self, node: Node) -> Interval | None:
        op = node.op
        if op is Op.WHERE:
            return self._where(*node.inputs)
        operands = list(map(self.of, node.inputs))
        a, b = operands[0], operands[-1]
        if op in _VIEWS or (op in _INCREASING and (op, node.dtype) != (Op.CAST, DType.Bool)):
            lows, highs = zip(*operands, strict=True)
            low = node.with_inputs(lows)
            return low, low if lows == highs else node.with_inputs(highs)
        if op is Op.NEG:
            return -a[1], -a[0]
        if op is Op.SUB:
            return a[0] - b[1], a[1] - b[0]
        if op is Op.MUL or (op is Op.DIV and b[0] is b[1]):
            return _corners(op, a, b)
        if op is Op.EQ and node.inputs[0].dtype.is_float:
            return node.like(False), ((a[1] < b[0]) | (b[1] < a[0])) ^ True
        if op is Op.NE and node.inputs[0] is node.inputs[1]:
            return node.like(False), a[0].apply(Op.NE, a[0]) | a[1].apply(Op.NE, a[1])
        return None

    def _where(self, condition: Node, then: Node, otherwise: Node) -> Interval:
        always, ever = self.of(condition)
        if always is ever and always.op is Op.CONSTANT:
            return self.of(then if always.attr else otherwise)
        ends = zip(self.of(then), self.of(otherwise), (Op.MIN, Op.MAX), strict=True)
        low, high = (
            build.where(always, a, build.where(ever, a.apply(join, b), b)) for a, b, join in ends
        )
        return low, high


def _corners(op: Op, a: Interval, b: Interval) -> Interval:
    corners = [x.apply(op, y) for x, y in dict.fromkeys(itertools.product(a, b))]
    low, high = (
        functools.reduce(functools.partial(_joined, join), corners) for join in (Op.MIN, Op.MAX)
    )
    return low, high


def _joined(join: Op, a: Node, b: Node) -> Node:
    return a.apply(join, b)
