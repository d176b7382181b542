"""Mixed precision: rounding contractions' operands to BF16 or F16, with loss scaling for F16."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from zyxc.graph import build, control
from zyxc.graph.control import Cond, Loop
from zyxc.graph.dtypes import DType
from zyxc.graph.editing import REARRANGING, descendants, rebuild, strip_views, with_views
from zyxc.graph.narrow import is_widening, straight_through, widened_product
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, MARKERS, VIEWS, Op
from zyxc.graph.transforms.gradients import is_seed
from zyxc.tensor.ops.random import is_draw_count
from zyxc.tensor.tracing.trace import Trace

# Casts are pushed below these, so that a convolution's input is stored once, and narrow.
_VIEWS = REARRANGING | MARKERS | {Op.PAD}
_POINTWISE = ELEMENTWISE | VIEWS | MARKERS
# A gradient is scaled so that its largest element is just above 2**14; F16 overflows near 2**16.
_SCALED_EXPONENT = 14
_MIN_SCALED = 2.0**-100


def in_precision(trace: Trace, dtype: DType) -> Trace:
    """`trace` with the operands of every F32 contraction cast to `dtype`."""
    nodes = ancestors([*trace.results, *trace.collectives])
    seeds = set(filter(is_seed, nodes))
    gradients = descendants(seeds, nodes)
    if dtype is DType.F16:
        copies = _rounded(nodes, {}, gradients, dtype)
    else:
        copies = _rounded(nodes, {}, set(), dtype, _activations(nodes, gradients, trace.results))
    lowered = replace(
        trace,
        results=[copies[node] for node in trace.results],
        collectives=[copies[node] for node in trace.collectives],
        origins=[(copies[node], origin) for node, origin in trace.origins if node in copies],
    )
    if not seeds or dtype is not DType.F16:
        return lowered
    return _skipping_overflows(lowered, {copies[x] for x in nodes if copies[x] is not x})


def _rounded(
    nodes: Sequence[Node],
    given: Mapping[Node, Node],
    gradients: set[Node],
    dtype: DType,
    stored_narrow: Container[Node] = (),
) -> dict[Node, Node]:
    """A copy of each node. Operands that are `gradients` are scaled into range first."""
    products = set(filter(_is_f32_contraction, nodes))
    results, inner = control.results_by_control(nodes), dict[Node, dict[Node, Node]]()
    narrowed = functools.cache(functools.partial(_narrowed, dtype))

    def change(original: Node, node: Node) -> Node:
        if isinstance(body := node.attr, Loop | Cond):
            updates = body.updates if isinstance(body, Loop) else sum(body.branches, ())
            history = body.history([*updates, *control.stacked_values(results.get(original, ()))])
            bound = dict(zip(body.parameters, original.inputs, strict=True))
            entering = [x for x in bound if bound[x] in gradients]
            entering += body.carries if entering and isinstance(body, Loop) else ()
            entering += filter(is_seed, history if dtype is DType.F16 else ())
            parameters = {x: control.parameter_like(x) for x in bound}
            inner[original] = _rounded(history, parameters, descendants(entering, history), dtype)
            return control.control(body.copied(inner[original]), node.inputs)
        if node.op is Op.RESULT and isinstance(node.attr, Node):
            return control.stacked(node.inputs[0], inner[original.inputs[0]][node.attr])
        if original not in products:
            return node
        operands, factors = [], []
        for traced, operand in zip(original.inputs, node.inputs, strict=True):
            source, views = strip_views(operand, _VIEWS)
            if any(view.op is Op.PAD and view.attr.fill for view in views):
                source, views = strip_views(operand, _VIEWS - {Op.PAD})  # A fill is scaled too.
            narrow, factor = narrowed(source, traced in gradients)
            operands.append(with_views(narrow, views))
            if factor:
                factors.append(factor)
        result = widened_product(node, operands)
        for factor in factors:
            result *= build.expand(factor, result.shape)
        if original in stored_narrow:
            result = build.cast(build.cast(result, dtype), result.dtype)
        return straight_through(node, result)

    return rebuild(nodes, change, given)


def _is_f32_contraction(node: Node) -> bool:
    if node.op is not Op.CONTRACT or node.dtype is not DType.F32:
        return False
    is_narrow = all(is_widening(strip_views(operand, _VIEWS)[0]) for operand in node.inputs)
    return not is_narrow and all(operand.size for operand in node.inputs)


def _narrowed(dtype: DType, x: Node, is_scaled: bool) -> tuple[Node, Node | None]:
    """`x` as `dtype`, and the power of two that a product of it must be multiplied by, if any."""
    if not is_scaled or not x.size:
        return build.cast(x, dtype), None
    size = x.apply(Op.ABS)
    largest = build.reduce(build.where(size < math.inf, size, 0), Op.MAX, range(len(x.shape)))
    exponent = largest.apply(Op.MAX, _MIN_SCALED).apply(Op.LOG2).apply(Op.FLOOR)
    factor = (exponent - _SCALED_EXPONENT).apply(Op.EXP2)
    return build.cast(x * build.expand(1 / factor, x.shape), dtype), factor


def _skipping_overflows(trace: Trace, affected: set[Node]) -> Trace:
    """`trace`, with its assigns skipped on any step where an `affected` value would overflow."""
    outputs, assigns = trace.results[: trace.output_count], trace.results[trace.output_count :]
    slots = [*trace.written_slots, *range(trace.input_count, trace.input_count + len(trace.state))]
    before = {
        at: trace.placeholders[slot]
        for at, (slot, cell) in enumerate(zip(slots, [*trace.written, *trace.state], strict=True))
        if slot is not None and not is_draw_count(cell)
    }
    overflows = [
        _turns_infinite(old, assigns[at])
        for at, old in before.items()
        if assigns[at] in affected and old.dtype.is_float and old.size
    ]
    if not overflows:
        return trace
    is_skipped = functools.reduce(operator.or_, overflows)
    for at, old in before.items():
        assigns[at] = build.where(build.expand(is_skipped, old.shape), old, assigns[at])
    return replace(trace, results=[*outputs, is_skipped, *assigns], may_skip=True)


def _turns_infinite(old: Node, new: Node) -> Node:
    was_finite, is_finite = (x.apply(Op.ABS) < math.inf for x in (old, new))
    return build.reduce(was_finite & (is_finite ^ True), Op.MAX, range(len(old.shape)))


def _activations(nodes: Sequence[Node], gradients: set[Node], results: Sequence[Node]) -> set[Node]:
    """The forward products of a training step, but for its results and for what a softmax reads."""
    exact = set(results)  # with all that they follow from, element by element
    for node in reversed(nodes) if gradients else ():
        is_maximum = node.op is Op.REDUCE and node.attr.combine is Op.MAX
        if is_maximum or (node in exact and node.op in _POINTWISE):
            exact.update(node.inputs[:1] if node.op in MARKERS else node.inputs)
    return set(filter(_is_f32_contraction, nodes)) - gradients - exact if gradients else set()
