"""Reverse-mode differentiation. Gradients are made of the same primitives, so they nest."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from zyxc.graph.adjoints import ADJOINTS
from zyxc.graph.node import Node, next_serial
from zyxc.graph.ops import Op

# (gradient of the result, the result, its sources...) -> a gradient or None for each source
GradientRule: TypeAlias = Callable[..., Sequence[Node | None]]

_SEED = "seed"


def with_gradient(value: Node, sources: Sequence[Node], rule: GradientRule) -> Node:
    """`value`, differentiated by `rule` towards `sources` instead of through its own parts."""
    return Node(Op.CUSTOM_GRADIENT, (value, *sources), value.shape, value.dtype, rule)


def is_seed(node: Node) -> bool:
    """Whether a differentiation starts at `node`: whatever depends on it is a gradient."""
    return node.op is Op.DETACH and node.attr == _SEED


def gradients(
    target: Node,
    sources: Sequence[Node],
    history: Sequence[Node],
    ends: list[tuple[int, int]] | None = None,
) -> list[Node]:
    """The gradient of the sum of `target` for each source, through `history`, oldest first.

    `ends` receives, for each node that is differentiated, a serial from just after, and its own.
    """
    influenced, path = set(sources), []
    for node in history:
        inputs = _differentiable_inputs(node)
        if node.dtype.is_float and not influenced.isdisjoint(inputs):
            influenced.add(node)
            path.append((node, inputs))

    totals = {target: Node(Op.DETACH, (target.like(1),), target.shape, target.dtype, _SEED)}
    for node, inputs in reversed(path):
        if node not in totals:
            continue
        total, adjoint = totals[node], ADJOINTS.get(node.op)
        by_rule = node.attr(total, node, *inputs) if node.op is Op.CUSTOM_GRADIENT else ()
        for position, source in enumerate(inputs):
            if source in influenced:
                part = adjoint(total, node, position) if adjoint else by_rule[position]
                if part is not None:
                    assert part.shape == source.shape and part.dtype is source.dtype, (node, part)
                    totals[source] = totals[source] + part if source in totals else part
        if ends is not None:
            ends.append((next_serial(), node.serial))
    return [totals.get(source) or source.like(0) for source in sources]


def _differentiable_inputs(node: Node) -> tuple[Node, ...]:
    if node.op is Op.CUSTOM_GRADIENT:
        return node.inputs[1:]
    if node.op is Op.CHECK:
        return node.inputs[:1]
    return node.inputs if node.op in ADJOINTS else ()
