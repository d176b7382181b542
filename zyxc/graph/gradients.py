"""Reverse-mode differentiation. Gradients are made of the same primitives, so they nest."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from zyxc.graph.adjoints import ADJOINTS
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op

# (gradient of the result, the result, its sources...) -> a gradient or None for each source
GradientRule: TypeAlias = Callable[..., Sequence[Node | None]]


def with_gradient(value: Node, sources: Sequence[Node], rule: GradientRule) -> Node:
    """`value`, differentiated by `rule` towards `sources` instead of through its own parts."""
    return Node(Op.CUSTOM_GRADIENT, (value, *sources), value.shape, value.dtype, rule)


def gradients(target: Node, sources: Sequence[Node], stop: Callable[[Node], bool]) -> list[Node]:
    """The gradient of the sum of `target` for each source, not looking behind a `stop` node."""
    history = [node for node in ancestors([target], stop) if not stop(node)]
    influenced = set(sources)
    for node in history:
        if node.dtype.is_float and not influenced.isdisjoint(_differentiable_inputs(node)):
            influenced.add(node)

    totals = {target: target.like(1)}
    for node in reversed(history):
        if node not in totals:
            continue
        wanted = [
            (position, source)
            for position, source in enumerate(_differentiable_inputs(node))
            if source in influenced
        ]
        if not wanted:
            continue
        if node.op is Op.CUSTOM_GRADIENT:
            by_rule = node.attr(totals[node], node, *node.inputs[1:])
            parts = [by_rule[position] for position, _ in wanted]
        else:
            parts = [ADJOINTS[node.op](totals[node], node, position) for position, _ in wanted]
        for (_, source), part in zip(wanted, parts, strict=True):
            if part is not None:
                assert (part.shape, part.dtype) == (source.shape, source.dtype), (node, part)
                totals[source] = totals[source] + part if source in totals else part
    return [totals.get(source) or source.like(0) for source in sources]


def _differentiable_inputs(node: Node) -> tuple[Node, ...]:
    if node.op is Op.CUSTOM_GRADIENT:
        return node.inputs[1:]
    if node.op is Op.CHECK:
        return node.inputs[:1]
    return node.inputs if node.op in ADJOINTS else ()
