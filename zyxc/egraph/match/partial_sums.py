"""Regrouping short sums, so that the terms that a pattern computes are added up first.

A backward graph adds a residual's gradient into the middle of the terms of a norm's gradient. The
pattern's result is then no value of the graph, until the sum is regrouped.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import Op

_MAX_TERMS = 6


class PartialSum(NamedTuple):
    """Some of the terms of a sum."""

    adds: tuple[Node, ...]  # the nodes of the whole sum, its result first
    terms: list[tuple[Node, bool]]  # all its terms, and whether each is subtracted
    chosen: tuple[int, ...]

    def added(self, positions: Sequence[int], copies: Mapping[Node, Node]) -> Node:
        terms = (self.terms[at] for at in positions)
        signed = (
            -copies.get(x, x) if is_negative else copies.get(x, x) for x, is_negative in terms
        )
        return functools.reduce(operator.add, signed)


def partial_sums(nodes: Sequence[Node], roots: Sequence[Node]) -> Iterator[PartialSum]:
    uses = collections.Counter([*roots, *(source for node in nodes for source in node.inputs)])
    inner: set[Node] = set()
    for node in reversed(nodes):
        if node in inner or not _is_sum(node):
            continue
        adds, terms, waiting = [], [], [(node, False)]
        while waiting:
            each, is_negative = waiting.pop()
            if each is node or (_is_sum(each) and uses[each] == 1):
                adds.append(each)
                left, right = each.inputs
                waiting += [(right, is_negative != (each.op is Op.SUB)), (left, is_negative)]
            else:
                terms.append((each, is_negative))
        inner.update(adds)
        for count in range(2, len(terms)) if len(terms) <= _MAX_TERMS else ():
            for chosen in itertools.combinations(range(len(terms)), count):
                yield PartialSum(tuple(adds), terms, chosen)


def _is_sum(node: Node) -> bool:
    return node.op in (Op.ADD, Op.SUB) and node.dtype in (DType.F32, DType.F64)


def regrouped(nodes: Sequence[Node], sums: Mapping[Node, PartialSum]) -> dict[Node, Node]:
    """A copy of each node, in the same order, with each of `sums` as its part plus the rest."""
    copies: dict[Node, Node] = {}
    for node in nodes:
        if part := sums.get(node):
            rest = [at for at in range(len(part.terms)) if at not in part.chosen]
            copies[node] = part.added(part.chosen, copies) + part.added(rest, copies)
        else:
            sources = tuple([copies[source] for source in node.inputs])
            copies[node] = node if node.op is Op.INPUT else node.with_inputs(sources)
    return copies
