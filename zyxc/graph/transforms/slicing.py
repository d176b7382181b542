"""Slicing a graph: moving a slice of a value up through the ops that compute it."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from zyxc.graph import build
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, Op


class Span(NamedTuple):
    """`length` consecutive elements along `axis`."""

    axis: int
    start: int
    length: int


def sliced(
    wanted: Iterable[tuple[Node, Span]], leaves: Container[Node]
) -> dict[tuple[Node, Span], Node]:
    """A node for each wanted span, and for each span that those read, computing no more than that.

    Where a slice can move no further, as at the `leaves`, it becomes a SLICE of the whole value.
    """
    spans: dict[Node, dict[Span, Sequence[Span | None] | None]] = {}
    for node, span in wanted:
        spans.setdefault(node, {})[span] = None
    graph = ancestors(spans, leaves.__contains__)
    for node in reversed(graph):
        for span in spans.get(node, ()) if node not in leaves else ():
            spans[node][span] = reads = operand_spans(node, span)
            for operand, read in zip(node.inputs, reads or (), strict=False):
                if read:
                    spans.setdefault(operand, {})[read] = None
    parts: dict[tuple[Node, Span], Node] = {}
    for node in graph:
        for span, reads in spans.get(node, {}).items():
            if reads is None:
                parts[node, span] = build.narrow(node, *span)
                continue
            pairs = zip(node.inputs, reads, strict=True)
            operands = tuple(parts[x, read] if read else x for x, read in pairs)
            is_absorbed = node.op is Op.SLICE and node.attr.axis == span.axis
            attr = node.attr._replace(start=0) if is_absorbed else node.attr
            shape = build.resized(node.shape, span.axis, span.length)
            parts[node, span] = Node(node.op, operands, shape, node.dtype, attr)
    return parts


def operand_spans(node: Node, span: Span) -> Sequence[Span | None] | None:
    """The span of each operand that a span of `node` reads, or None for an operand read whole.

    None if the op cannot compute that span alone.
    """
    op, attr, axis = node.op, node.attr, span.axis
    if op in ELEMENTWISE or op is Op.CONSTANT:
        return [span] * len(node.inputs)
    match op:
        case Op.IOTA | Op.CONCAT | Op.GATHER if attr != axis:
            return [span] * len(node.inputs)
        case Op.SLICE | Op.PAD | Op.SCAN | Op.SCATTER if attr.axis != axis:
            return [span] * len(node.inputs)
        case Op.WINDOW if axis not in (attr.axis, len(node.shape) - 1):
            return [span]
        case Op.SLICE if attr.step == 1:
            return [span._replace(start=span.start + attr.start)]
        case Op.GATHER:
            return [None, span]
        case Op.EXPAND:
            return [span if node.inputs[0].shape[axis] > 1 else None]
        case Op.PERMUTE:
            return [span._replace(axis=attr[axis])]
        case Op.REDUCE:
            kept = [at for at in range(len(node.inputs[0].shape)) if at not in attr.axes]
            return [span._replace(axis=kept[axis])]
        case Op.CONTRACT:
            return [span._replace(axis=x.index(axis)) if axis in x else None for x in attr]
        case Op.RESHAPE if node.size:
            return _before_reshape(node, span)
    return None


def _before_reshape(node: Node, span: Span) -> list[Span] | None:
    """The span may move to a source axis that starts at the same place, if it covers whole rows."""
    source, outer = node.inputs[0].shape, math.prod(node.shape[: span.axis])
    inner = math.prod(node.shape[span.axis + 1 :])
    for axis, size in enumerate(source):
        row = math.prod(source[axis + 1 :])
        (start, lost), (length, cut) = (divmod(n * inner, row) for n in (span.start, span.length))
        if size > 1 and math.prod(source[:axis]) == outer and not (lost or cut):
            return [Span(axis, start, length)]
    return None
