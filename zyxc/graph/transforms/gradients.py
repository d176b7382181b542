"""Reverse-mode differentiation. Gradients are made of the same primitives, so they nest."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from zyxc.graph import build
from zyxc.graph.host.collectives import is_collective
from zyxc.graph.inline import Inline
from zyxc.graph.node import Node, ancestors, next_serial
from zyxc.graph.ops import Op
from zyxc.graph.transforms.adjoints import ADJOINTS

# (gradient of the result, the result, its sources...) -> a gradient or None for each source
GradientRule: TypeAlias = Callable[..., Sequence[Node | None]]

_SEED = "seed"
_CUSTOM_GRADIENT, _CONTROL, _RESULT = Op.CUSTOM_GRADIENT, Op.CONTROL, Op.RESULT
_CHECKPOINT = Op.CHECKPOINT
PASS_FIRST = Op.CHECK, Op.CALL_SITE, _CHECKPOINT
_DIFFERENTIABLE = {*ADJOINTS, _CONTROL, _RESULT}

_backward = weakref.WeakKeyDictionary[Inline, list[tuple[int, Inline]]]()


def with_gradient(value: Node, sources: Sequence[Node], rule: GradientRule) -> Node:
    """`value` with a custom gradient: `rule` gives the gradients of `sources`."""
    return Node(_CUSTOM_GRADIENT, (value, *sources), value.shape, value.dtype, rule)


def checkpointed(value: Node, sources: Iterable[Node]) -> Node:
    """`value`, whose gradient reads none of the values between `sources` and it, but copies."""
    return Node(_CHECKPOINT, (value, *sources), value.shape, value.dtype)


def _recomputed(marker: Node, earlier: Mapping[Node, Node]) -> dict[Node, Node]:
    """A copy of each node under a checkpoint. `earlier` has those of an enclosing one."""
    value, *sources = marker.inputs
    given, copies = set(sources), dict[Node, Node]()

    def is_source(node: Node) -> bool:
        return node in given or is_collective(node.attr)

    for node in ancestors([value], is_source):
        if is_source(node):
            copies[node] = earlier.get(node, node).apply(Op.BARRIER)
        elif node.op is Op.CHECK:  # It has passed already.
            copies[node] = build.alias(copies[node.inputs[0]])
        else:
            inputs = tuple(copies[source] for source in node.inputs)
            copies[node] = node.with_inputs(inputs) if inputs else node
    return {node: copy for node, copy in copies.items() if not is_source(node)}


def as_seed(cotangent: Node) -> Node:
    """Marks where a backward pass starts, so that whatever depends on it counts as a gradient."""
    return Node(Op.ALIAS, (cotangent,), cotangent.shape, cotangent.dtype, _SEED)


def is_seed(node: Node) -> bool:
    return node.attr is _SEED


def gradients(
    target: Node,
    sources: Sequence[Node],
    history: Sequence[Node],
    ends: list[tuple[int, int]] | None = None,
) -> list[Node | None]:
    """The gradient of the sum of `target` for each source, or None where none reaches it."""
    totals = backpropagate([(target, as_seed(target.like(1)))], sources, history, ends)
    return list(map(totals.get, sources))


def backpropagate(
    seeds: Iterable[tuple[Node, Node]],
    sources: Iterable[Node],
    history: Sequence[Node],
    ends: list[tuple[int, int]] | None = None,
) -> dict[Node, Node]:
    """The gradient of each node on a path from `sources` to the nodes that have `seeds`.

    `history` has the recorded nodes in topological order. For each differentiated node, `ends`
    receives a serial taken just after its gradient was built, and the node's own serial.
    """
    influenced = influenced_by(sources, history)
    totals: dict[Node, Node] = {}
    # For a loop or a branch, the gradient of each of its results, by that result's attribute.
    of_results: dict[Node, dict[Any, Node]] = {}
    copies: dict[Node, Node] = {}
    for node, seed in seeds:
        _accumulate(totals, node, seed)
    for node in reversed(history):
        if node in of_results:
            parts = _through_control(node, copies.get(node, node), of_results[node], influenced)
        elif node not in totals or influenced.isdisjoint(inputs := differentiable_inputs(node)):
            continue
        elif node.op is _RESULT:
            _accumulate(of_results.setdefault(inputs[0], {}), node.attr, totals[node])
            continue
        elif node.op is _CHECKPOINT:
            copies |= _recomputed(node, copies)
            parts = iter([(inputs[0], totals[node])])
        elif copies and node in copies:
            parts = _through_copy(totals[node], copies[node], inputs, influenced)
        else:
            parts = _contributions(totals[node], node, inputs, influenced)
        for source, part in parts:
            if part is not None:
                assert part.shape == source.shape and part.dtype is source.dtype, (node, part)
                _accumulate(totals, source, part)
        if ends is not None:
            ends.append((next_serial(), node.serial))
    return totals


def _accumulate(totals: dict[Any, Node], key: object, part: Node) -> None:
    totals[key] = totals[key] + part if key in totals else part


def influenced_by(sources: Iterable[Node], history: Iterable[Node]) -> set[Node]:
    """`sources`, and the nodes of `history` that may have a derivative with respect to them."""
    influenced = set(sources)
    for node in history:
        is_float = node.dtype.is_float or node.op is _CONTROL
        if is_float and not influenced.isdisjoint(differentiable_inputs(node)):
            influenced.add(node)
    return influenced


def differentiable_inputs(node: Node) -> tuple[Node, ...]:
    if node.op is _CUSTOM_GRADIENT:
        return node.inputs[1:]
    if node.op in PASS_FIRST:
        return node.inputs[:1]
    return node.inputs if node.op in _DIFFERENTIABLE or isinstance(node.attr, Inline) else ()


def _through_control(
    node: Node, copy: Node, seeds: Mapping[Any, Node], wanted: Container[Node]
) -> Iterator[tuple[Node, Node | None]]:
    from zyxc.graph.transforms.control_gradients import control_gradients  # It recurses into here.

    bound = dict(zip(node.attr.parameters, node.inputs, strict=True))
    sources = [parameter for parameter, operand in bound.items() if operand in wanted]
    for parameter, part in control_gradients(copy, seeds, sources).items():
        yield bound[parameter], part


def _through_copy(
    total: Node, copy: Node, inputs: tuple[Node, ...], wanted: Container[Node]
) -> Iterator[tuple[Node, Node | None]]:
    """`_contributions` of the node with these `inputs`, computed from the values of its `copy`."""
    own = differentiable_inputs(copy)
    originals = {new: old for new, old in zip(own, inputs, strict=True) if old in wanted}
    for source, part in _contributions(total, copy, own, originals):
        yield originals[source], part


def _contributions(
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
    """Each input's position, and an Inline from (inputs..., result's gradient) to its gradient."""
    if (found := _backward.get(inline)) is None:
        inputs, result = inline.inputs, inline.result
        seed = build.placeholder(len(inputs), result.shape, result.dtype)
        sources = [x for x in inputs if x.dtype.is_float]
        totals = backpropagate([(result, seed)], sources, inline.steps)
        # Keep the order that tracing the body directly gives, since kernels run in trace order.
        reached = sorted(totals.keys() & inputs, key=lambda x: (totals[x].serial, x.serial))
        found = [(inputs.index(x), Inline([*inputs, seed], totals[x])) for x in reached]
        _backward[inline] = found
    return found
