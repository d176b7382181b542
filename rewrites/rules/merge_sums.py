"""Merges the like terms of a long sum into one op, as in a weight's gradient in an RNN."""

import functools
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from zyxc.graph import build
from zyxc.graph.node import Node, topological_order
from zyxc.graph.ops import Op
from zyxc.rewrites.rules.graph import Graph, Pair
from zyxc.rewrites.rules.widen_last import widened_last

_MIN_TERMS = 4


def merged_sums(graph: Graph) -> Iterator[Pair]:
    """Each long sum that has like terms, with the shorter one that equals it."""
    uses = Counter(source for node in graph.nodes for source in node.inputs)
    sums = [node for node in graph.nodes if node.op is Op.ADD and not node.dtype.is_half]
    partial = {x for node in sums for x in node.inputs if x.op is Op.ADD and uses[x] == 1}
    for total in (node for node in sums if node not in partial):
        additions = [total]
        for addition in additions:
            additions += (source for source in addition.inputs if source in partial)
        additions = topological_order(additions)
        groups: dict[Hashable, list[Node]] = {}
        for term in (source for addition in additions for source in addition.inputs):
            if key := _merge_key(term, uses):
                groups.setdefault(key, []).append(term)
        if shorter := _regrouped(additions, groups.values()):
            yield total, shorter


def _regrouped(additions: list[Node], groups: Iterable[list[Node]]) -> Node | None:
    """The last of `additions`, with each merged group in the place of its last term.

    The other terms keep their grouping, since two of them may be large and cancel.
    """
    replaced: dict[Node, list[Node]] = {}
    for terms in groups:
        if len(merged := _merged(terms)) < len(terms):
            replaced |= {term: [] for term in terms} | {terms[-1]: merged}
    if not replaced:
        return None
    for addition in additions:
        parts = [part for source in addition.inputs for part in replaced.get(source, [source])]
        replaced[addition] = [functools.reduce(operator.add, parts)] if parts else []
    return replaced[additions[-1]][0]


def _merge_key(term: Node, uses: Counter[Node]) -> Hashable | None:
    """Terms merge if their keys are equal. None for a term that is used elsewhere too."""
    if uses[term] > 1:
        return None
    if term.op in (Op.RESHAPE, Op.PERMUTE):
        inner = _merge_key(term.inputs[0], uses)
        return inner and (term.op, term.attr, term.shape, inner)
    if term.op is Op.CONTRACT or (term.op is Op.REDUCE and term.attr.combine is Op.ADD):
        return term.op, term.attr, *(source.shape for source in term.inputs)
    if term.op is Op.PAD and (term.attr.step, term.attr.fill) == (1, 0):
        return term.op, term.attr.axis, term.shape
    return None


def _merged(terms: list[Node]) -> list[Node]:
    first = terms[0]
    if len(terms) < _MIN_TERMS:
        return terms
    if first.op in (Op.RESHAPE, Op.PERMUTE):
        return [first.with_inputs((x,)) for x in _merged([term.inputs[0] for term in terms])]
    if first.op is Op.PAD:
        return _concatenated(terms)
    stacks = [
        build.concat([build.reshape(term.inputs[at], (1, *source.shape)) for term in terms], 0)
        for at, source in enumerate(first.inputs)
    ]
    if first.op is Op.REDUCE:
        return [build.reduce(stacks[0], Op.ADD, [0, *(axis + 1 for axis in first.attr.axes)])]
    left, right = (["term", *labels] for labels in first.attr)
    stacks = list(map(widened_last, stacks))
    return [build.contract(stacks[0], left, stacks[1], right, range(len(first.shape)))]


def _concatenated(pads: list[Node]) -> list[Node]:
    """A sum of disjoint zero-padded parts is a concatenation. The `+ 0` still turns -0 into 0."""
    first, axis = pads[0], pads[0].attr.axis
    parts, end = [], 0
    for pad in sorted(pads, key=lambda pad: pad.attr.before):
        if pad.attr.before < end:
            return pads
        parts.append(build.pad(pad.inputs[0], axis, pad.attr.before - end, 0))
        end = pad.attr.before + pad.inputs[0].shape[axis]
    return [build.pad(build.concat(parts, axis) + 0, axis, 0, first.shape[axis] - end)]
