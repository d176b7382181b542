"""Reverse-mode differentiation. Gradients are made of the same primitives, so they nest."""

import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeAlias

from zyxc.graph import build
from zyxc.graph.adjoints import ADJOINTS
from zyxc.graph.inline import Inline
from zyxc.graph.node import Node, next_serial
from zyxc.graph.ops import Op

# (gradient of the result, the result, its sources...) -> a gradient or None for each source
GradientRule: TypeAlias = Callable[..., Sequence[Node | None]]

_SEED = "seed"
_CUSTOM_GRADIENT, _CHECK = Op.CUSTOM_GRADIENT, Op.CHECK

_backward = weakref.WeakKeyDictionary[Inline, list[tuple[int, Inline]]]()


def with_gradient(value: Node, sources: Sequence[Node], rule: GradientRule) -> Node:
    """`value`, differentiated by `rule` towards `sources` instead of through its own parts."""
    return Node(_CUSTOM_GRADIENT, (value, *sources), value.shape, value.dtype, rule)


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
    seed = Node(Op.DETACH, (target.like(1),), target.shape, target.dtype, _SEED)
    totals = _totals(target, seed, sources, history, ends)
    return [totals.get(source) or source.like(0) for source in sources]


def _totals(
    target: Node,
    seed: Node,
    sources: Sequence[Node],
    history: Sequence[Node],
    ends: list[tuple[int, int]] | None = None,
) -> dict[Node, Node]:
    """The gradient of each node on a path from `sources` to `target`, whose own is `seed`."""
    influenced, path = set(sources), []
    for node in history:
        inputs = _differentiable_inputs(node)
        if node.dtype.is_float and not influenced.isdisjoint(inputs):
            influenced.add(node)
            path.append((node, inputs))

    totals = {target: seed}
    for node, inputs in reversed(path):
        if node not in totals:
            continue
        for source, part in _parts(totals[node], node, inputs, influenced):
            if part is not None:
                assert part.shape == source.shape and part.dtype is source.dtype, (node, part)
                totals[source] = totals[source] + part if source in totals else part
        if ends is not None:
            ends.append((next_serial(), node.serial))
    return totals


def _differentiable_inputs(node: Node) -> tuple[Node, ...]:
    if node.op is _CUSTOM_GRADIENT:
        return node.inputs[1:]
    if node.op is _CHECK:
        return node.inputs[:1]
    return node.inputs if node.op in ADJOINTS or isinstance(node.attr, Inline) else ()


def _parts(
    total: Node, node: Node, inputs: tuple[Node, ...], wanted: Container[Node]
) -> Iterator[tuple[Node, Node | None]]:
    """What the gradient of `node` adds to that of each of its `inputs` that is `wanted`."""
    if adjoint := ADJOINTS.get(node.op):
        for position, source in enumerate(inputs):
            if source in wanted:
                yield source, adjoint(total, node, position)
    elif isinstance(node.attr, Inline):
        for position, backward in _backward_of(node.attr):
            if inputs[position] in wanted:
                yield inputs[position], backward.of((*inputs, total))
    else:
        for source, part in zip(inputs, node.attr(total, node, *inputs), strict=False):
            if source in wanted:
                yield source, part


def _backward_of(inline: Inline) -> list[tuple[int, Inline]]:
    """By an input's position, its gradient from all the inputs and the result's gradient."""
    if (found := _backward.get(inline)) is None:
        inputs, result = inline.inputs, inline.result
        seed = build.placeholder(len(inputs), result.shape, result.dtype)
        totals = _totals(result, seed, [x for x in inputs if x.dtype.is_float], inline.steps)
        # In the order of a plain call's gradients, since kernels run in the order of the trace.
        reached = sorted(totals.keys() & inputs, key=lambda x: (totals[x].serial, x.serial))
        found = [(inputs.index(x), Inline([*inputs, seed], totals[x])) for x in reached]
        _backward[inline] = found
    return found
