"""Mixed precision: a trace with its products' operands rounded to BF16 or F16."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.editing import REARRANGING, beneath, descendants, rebuilt, viewed
from zyxc.graph.gradients import is_seed
from zyxc.graph.narrow import is_widening, standing_for, widened_product
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, MARKERS, VIEWS, Op
from zyxc.tensor.random import is_draw_count
from zyxc.tensor.trace import Trace

# Rounding goes beneath these, so that what is stored for a convolution is narrow, and stored once.
_VIEWS = REARRANGING | MARKERS | {Op.PAD}
_POINTWISE = ELEMENTWISE | VIEWS | MARKERS
# A gradient's largest element is brought just above 2**14; F16 ends short of 2**16.
_SCALED_EXPONENT = 14
_LEAST_SCALED = 2.0**-100


def in_precision(trace: Trace, dtype: DType) -> Trace:
    """`trace` with every F32 product but attention's taking its operands as `dtype`."""
    nodes = ancestors([*trace.results, *trace.collectives])
    products = set(filter(_is_full_product, nodes)) - _attention_products(nodes)
    seeds = set(filter(is_seed, nodes)) if dtype is DType.F16 else set()
    gradients = descendants(seeds, nodes)
    narrowed = functools.cache(functools.partial(_narrowed, dtype))

    def change(original: Node, node: Node) -> Node:
        if original not in products:
            return node
        operands, factors = [], []
        for traced, operand in zip(original.inputs, node.inputs, strict=True):
            source, views = beneath(operand, _VIEWS)
            if any(view.op is Op.PAD and view.attr.fill for view in views):
                source, views = beneath(operand, _VIEWS - {Op.PAD})  # A fill is scaled too.
            narrow, factor = narrowed(source, traced in gradients)
            operands.append(viewed(narrow, views))
            if factor:
                factors.append(factor)
        result = widened_product(node, operands)
        for factor in factors:
            result *= build.expand(factor, result.shape)
        return standing_for(node, result)

    copies = rebuilt(nodes, change, {})
    lowered = replace(
        trace,
        results=[copies[node] for node in trace.results],
        collectives=[copies[node] for node in trace.collectives],
        origins=[(copies[node], origin) for node, origin in trace.origins if node in copies],
    )
    if not seeds:
        return lowered
    return _skipping_overflows(lowered, {copies[node] for node in descendants(products, nodes)})


def _is_full_product(node: Node) -> bool:
    if node.op is not Op.CONTRACT or node.dtype is not DType.F32:
        return False
    is_narrow = all(is_widening(beneath(operand, _VIEWS)[0]) for operand in node.inputs)
    return not is_narrow and all(operand.size for operand in node.inputs)


def _narrowed(dtype: DType, x: Node, is_scaled: bool) -> tuple[Node, Node | None]:
    """`x` as `dtype`, and the power of two that a product of it must be multiplied by, if any."""
    if not is_scaled or not x.size:
        return build.cast(x, dtype), None
    size = x.apply(Op.ABS)
    largest = build.reduce(build.where(size < math.inf, size, 0), Op.MAX, range(len(x.shape)))
    exponent = largest.apply(Op.MAX, _LEAST_SCALED).apply(Op.LOG2).apply(Op.FLOOR)
    factor = (exponent - _SCALED_EXPONENT).apply(Op.EXP2)
    return build.cast(x * build.expand(1 / factor, x.shape), dtype), factor


def _skipping_overflows(trace: Trace, affected: set[Node]) -> Trace:
    """`trace`, assigning nothing on a step that would make an `affected` value not finite."""
    outputs, assigns = trace.results[: trace.output_count], trace.results[trace.output_count :]
    slots = [*trace.replaced, *range(trace.input_count, trace.input_count + len(trace.state))]
    before = {
        at: trace.placeholders[slot]
        for at, (slot, cell) in enumerate(zip(slots, [*trace.written, *trace.state], strict=True))
        if slot is not None and not is_draw_count(cell)
    }
    ruined = [
        _turns_infinite(old, assigns[at])
        for at, old in before.items()
        if assigns[at] in affected and old.dtype.is_float and old.size
    ]
    if not ruined:
        return trace
    is_skipped = functools.reduce(operator.or_, ruined)
    for at, old in before.items():
        assigns[at] = build.where(build.expand(is_skipped, old.shape), old, assigns[at])
    return replace(trace, results=[*outputs, is_skipped, *assigns], may_skip=True)


def _turns_infinite(old: Node, new: Node) -> Node:
    was_finite, is_finite = (x.apply(Op.ABS) < math.inf for x in (old, new))
    return build.reduce(was_finite & (is_finite ^ True), Op.MAX, range(len(old.shape)))


def _attention_products(nodes: Sequence[Node]) -> set[Node]:
    """The batched products on both sides of a softmax, forward and backward.

    Rounding their operands would keep the tiled kernels, whose memory is linear, from matching.
    """
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in _value_inputs(node):
            users[source].append(node)
    found: set[Node] = set()
    for powers in nodes:
        if powers.op is Op.EXP and any(user.op is Op.REDUCE for user in users[powers]):
            scores = _pointwise_relatives(powers, users)
            makers = set(filter(_is_batched, scores))
            readers = {user for node in scores for user in users[node] if _is_batched(user)}
            if makers and readers:
                found |= makers | readers
    return found


def _pointwise_relatives(start: Node, users: dict[Node, list[Node]]) -> set[Node]:
    """The values of the size of `start` that only elementwise work and views separate from it."""
    found, waiting = {start}, [start]
    for node in waiting:
        sources = _value_inputs(node) if node.op in _POINTWISE else ()
        for other in (*sources, *(user for user in users[node] if user.op in _POINTWISE)):
            if other.size == start.size and other not in found:
                found.add(other)
                waiting.append(other)
    return found


def _value_inputs(node: Node) -> tuple[Node, ...]:
    return node.inputs[:1] if node.op in MARKERS else node.inputs


def _is_batched(node: Node) -> bool:
    return node.op is Op.CONTRACT and any(
        label >= 0 and label in node.attr.right for label in node.attr.left
    )
