"""Adjoints (VJP rules): the gradient of each primitive with respect to one of its inputs."""

import functools
import math
import operator
from collections.abc import Callable
from typing import TypeAlias

from zyxc.graph import build
from zyxc.graph.build import where
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, constant
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import is_surely, maximum, minimum, most

# (gradient of the node, the node, the position of an input) -> that input's gradient, if any
Adjoint: TypeAlias = Callable[[Node, Node, int], Node | None]


def _unary(rule: Callable[[Node, Node, Node], Node]) -> Adjoint:
    """From a rule over the gradient, the input and the result."""
    return lambda g, node, _: rule(g, node.inputs[0], node)


def _binary(*rules: Callable[[Node, Node, Node, Node], Node]) -> Adjoint:
    """From one rule per operand, over the gradient, both operands and the result."""
    return lambda g, node, position: rules[position](g, node.inputs[0], node.inputs[1], node)


def _sqrt(x: Node) -> Node:
    return x.apply(Op.SQRT)


def _erf_derivative(x: Node) -> Node:
    return (-(x * x)).apply(Op.EXP) * (2 / math.sqrt(math.pi))


def _squared_radius(a: Node, b: Node) -> Node:
    """One at the origin, so that the angle's gradient there is zero."""
    squared = a * a + b * b
    return where(squared.equals(0), 1, squared)


def _extreme_gradient(g: Node, own: Node, other: Node, loses: Node) -> Node:
    return where(loses, 0, where(own.equals(other), g * 0.5, g))


def _power_base(g: Node, base: Node, exponent: Node, _: Node) -> Node:
    return where(exponent.equals(0), 0, g * (exponent * base.apply(Op.POW, exponent - 1)))


def _power_exponent(g: Node, base: Node, exponent: Node, result: Node) -> Node:
    return where(base.equals(0) & (exponent >= 0), 0, g * (result * base.apply(Op.LOG)))


def _where(g: Node, node: Node, position: int) -> Node:
    return where(node.inputs[0], g, 0) if position == 1 else where(node.inputs[0], 0, g)


def _expand(g: Node, x: Node, _: Node) -> Node:
    grown = [axis for axis, size in enumerate(x.shape) if size != g.shape[axis]]
    return build.reshape(build.reduce(g, Op.ADD, grown), x.shape)


def _permute(g: Node, _: Node, node: Node) -> Node:
    return build.permute(g, map(node.attr.index, range(len(node.attr))))


def _unslice(g: Node, axis: int, start: int, step: int, size: int) -> Node:
    """Pad `g` with zeros to `size`, with its elements from `start` and `step` apart."""
    span = maximum(0, (g.shape[axis] - 1) * step + 1)
    if not is_surely(span - 1):  # An empty slice may start anywhere.
        start = maximum(0, minimum(start, size - span))
    return build.pad(g, axis, start, size - start - span, step=step)


def _slice(g: Node, x: Node, node: Node) -> Node:
    axis, start, step = node.attr
    if step < 0:
        g, start, step = build.flip(g, axis), start + (g.shape[axis] - 1) * step, -step
    return _unslice(g, axis, start, step, x.shape[axis])


def _pad(g: Node, x: Node, node: Node) -> Node:
    axis, before, step, _ = node.attr
    return build.narrow(g, axis, before, x.shape[axis], step)


def _window(g: Node, x: Node, node: Node) -> Node:
    axis, step, dilation = node.attr
    last, size, length = len(x.shape), g.shape[-1], x.shape[axis]
    if dilation == 1 and size <= step:
        # Windows that do not overlap only need to be concatenated again.
        beside = build.permute(g, [*range(axis + 1), last, *range(axis + 1, last)])
        spaced = build.pad(beside, axis + 1, 0, step - size)
        covered = g.shape[axis] * step
        joined = build.reshape(spaced, build.resized(x.shape, axis, covered))
        return _unslice(build.narrow(joined, axis, 0, minimum(covered, length)), axis, 0, 1, length)
    taps = (build.reshape(build.narrow(g, last, tap, 1), g.shape[:-1]) for tap in range(size))
    placed = (_unslice(part, axis, tap * dilation, step, length) for tap, part in enumerate(taps))
    return functools.reduce(operator.add, placed)


def _concat(g: Node, node: Node, position: int) -> Node:
    sizes = [part.shape[node.attr] for part in node.inputs]
    return build.narrow(g, node.attr, sum(sizes[:position]), sizes[position])


def _attains(x: Node, extreme: Node) -> Node:
    return x.equals(extreme) | x.apply(Op.NE, x)


def _split_among_ties(g: Node, ties: Node) -> Node:
    """`g / ties`, where the count may be beyond the range of a half type."""
    return build.cast(build.cast(g, ties.dtype) / ties, g.dtype)


def _reduce(g: Node, x: Node, node: Node) -> Node:
    combine, axes = node.attr
    if combine is Op.ADD or not most(x.size):
        return build.spread(g, axes, x.shape)
    if combine is Op.MUL:
        return build.spread(g, axes, x.shape) * _product_of_others(x, axes)
    won = _attains(x, build.spread(node, axes, x.shape))
    ties = build.reduce(build.cast(won, x.dtype.accumulator), Op.ADD, axes)
    return where(won, build.spread(_split_among_ties(g, ties), axes, x.shape), 0)


def _shifted(x: Node, axis: int, by: int, fill: int) -> Node:
    """`x` moved `by` places towards the end of `axis`, or towards its start if negative."""
    longer = build.pad(x, axis, max(0, by), max(0, -by), fill)
    return build.narrow(longer, axis, max(0, -by), x.shape[axis])


def _product_before(x: Node, axis: int) -> Node:
    return build.scan(_shifted(x, axis, 1, fill=1), Op.MUL, axis)


def _product_of_others(x: Node, axes: tuple[int, ...]) -> Node:
    """Computed without dividing, so that zeros do no harm."""
    others = x.like(1)
    remaining = x
    for axis in axes:
        after = build.flip(_product_before(build.flip(remaining, axis), axis), axis)
        others *= build.expand(_product_before(remaining, axis) * after, x.shape)
        kept = build.resized(remaining.shape, axis, 1)
        remaining = build.reshape(build.reduce(remaining, Op.MUL, [axis]), kept)
    return others


def _scan(g: Node, x: Node, node: Node) -> Node:
    combine, axis = node.attr
    if not most(x.size):
        return g
    if combine is Op.ADD:
        return build.flip(build.scan(build.flip(g, axis), Op.ADD, axis), axis)
    if combine is Op.MUL:
        # Solves total[i] = g[i] + x[i + 1] * total[i + 1] by doubling, since x may hold zeros.
        total, factor, reach = g, _shifted(x, axis, -1, fill=0), 1
        while reach < most(x.shape[axis]):
            total += factor * _shifted(total, axis, -reach, fill=0)
            factor *= _shifted(factor, axis, -reach, fill=0)
            reach *= 2
        return total * _shifted(node, axis, 1, fill=1)
    leads = _attains(x, node)
    leader = build.scan(where(leads, build.iota(x.shape, axis, DType.I64), 0), Op.MAX, axis)
    return build.scatter(x.like(0), leader, g, axis, Op.ADD)


def _contract(g: Node, node: Node, position: int) -> Node:
    own, other = node.attr[position], node.attr[1 - position]
    return build.contract(g, range(len(g.shape)), node.inputs[1 - position], other, own)


def _gather(g: Node, table: Node, node: Node) -> Node:
    return build.scatter(table.like(0), node.inputs[1], g, node.attr, Op.ADD)


def _scatter(g: Node, node: Node, position: int) -> Node:
    base, indices, updates = node.inputs
    combine, axis = node.attr
    if combine is Op.ADD:
        return g if position == 0 else build.gather(g, indices, axis)
    if combine is None:
        if position == 0:
            return build.scatter(g, indices, updates.like(0), axis, None)
        order = build.iota(indices.shape, axis, DType.I64)
        writer = build.scatter(constant(0, base.shape, DType.I64), indices, order, axis, None)
        is_last_write = build.gather(writer, indices, axis).equals(order)
        return where(is_last_write, build.gather(g, indices, axis), 0)
    base_won, update_won = (
        _attains(base, node),
        _attains(updates, build.gather(node, indices, axis)),
    )
    counts = [build.cast(won, g.dtype.accumulator) for won in (base_won, update_won)]
    share = _split_among_ties(g, build.scatter(counts[0], indices, counts[1], axis, Op.ADD))
    if position == 0:
        return where(base_won, share, 0)
    return where(update_won, build.gather(share, indices, axis), 0)


ADJOINTS: dict[Op, Adjoint] = {
    Op.NEG: _unary(lambda g, x, y: -g),
    Op.ABS: _unary(lambda g, x, y: where(x > 0, g, where(x < 0, -g, 0))),
    Op.SQRT: _unary(lambda g, x, y: g / (y * 2)),
    Op.EXP: _unary(lambda g, x, y: g * y),
    Op.EXP2: _unary(lambda g, x, y: g * y * math.log(2)),
    Op.EXPM1: _unary(lambda g, x, y: g * x.apply(Op.EXP)),
    Op.LOG: _unary(lambda g, x, y: g / x),
    Op.LOG2: _unary(lambda g, x, y: g / (x * math.log(2))),
    Op.LOG10: _unary(lambda g, x, y: g / (x * math.log(10))),
    Op.LOG1P: _unary(lambda g, x, y: g / (x + 1)),
    Op.SIN: _unary(lambda g, x, y: g * x.apply(Op.COS)),
    Op.COS: _unary(lambda g, x, y: -(g * x.apply(Op.SIN))),
    Op.TAN: _unary(lambda g, x, y: g * (y * y + 1)),
    Op.ASIN: _unary(lambda g, x, y: g / _sqrt((1 - x) * (x + 1))),
    Op.ACOS: _unary(lambda g, x, y: -g / _sqrt((1 - x) * (x + 1))),
    Op.ATAN: _unary(lambda g, x, y: g / (x * x + 1)),
    Op.SINH: _unary(lambda g, x, y: g * x.apply(Op.COSH)),
    Op.COSH: _unary(lambda g, x, y: g * x.apply(Op.SINH)),
    Op.TANH: _unary(lambda g, x, y: g * (1 - y * y)),
    Op.ASINH: _unary(lambda g, x, y: g / _sqrt(x * x + 1)),
    Op.ACOSH: _unary(lambda g, x, y: g / _sqrt((x - 1) * (x + 1))),
    Op.ATANH: _unary(lambda g, x, y: g / ((1 - x) * (x + 1))),
    Op.ERF: _unary(lambda g, x, y: g * _erf_derivative(x)),
    Op.ERFC: _unary(lambda g, x, y: -(g * _erf_derivative(x))),
    Op.POW: _binary(_power_base, _power_exponent),
    Op.ATAN2: _binary(
        lambda g, a, b, y: g * b / _squared_radius(a, b),
        lambda g, a, b, y: -(g * a) / _squared_radius(a, b),
    ),
    Op.ADD: lambda g, node, position: g,
    Op.SUB: _binary(lambda g, a, b, y: g, lambda g, a, b, y: -g),
    Op.MUL: _binary(lambda g, a, b, y: g * b, lambda g, a, b, y: g * a),
    Op.DIV: _binary(lambda g, a, b, y: g / b, lambda g, a, b, y: -(g * (y / b))),
    Op.REM: _binary(lambda g, a, b, y: g, lambda g, a, b, y: -(g * (a / b).apply(Op.TRUNC))),
    Op.MAX: _binary(
        lambda g, a, b, y: _extreme_gradient(g, a, b, a < b),
        lambda g, a, b, y: _extreme_gradient(g, b, a, b < a),
    ),
    Op.MIN: _binary(
        lambda g, a, b, y: _extreme_gradient(g, a, b, a > b),
        lambda g, a, b, y: _extreme_gradient(g, b, a, b > a),
    ),
    Op.WHERE: _where,
    Op.CAST: _unary(lambda g, x, y: build.cast(g, x.dtype)),
    Op.RESHAPE: _unary(lambda g, x, y: build.reshape(g, x.shape)),
    Op.EXPAND: _unary(_expand),
    Op.PERMUTE: _unary(_permute),
    Op.SLICE: _unary(_slice),
    Op.PAD: _unary(_pad),
    Op.WINDOW: _unary(_window),
    Op.CONCAT: _concat,
    Op.REDUCE: _unary(_reduce),
    Op.SCAN: _unary(_scan),
    Op.CONTRACT: _contract,
    Op.GATHER: _unary(_gather),
    Op.SCATTER: _scatter,
    **dict.fromkeys([Op.BARRIER, Op.ALIAS, Op.CALL_SITE, Op.CHECKPOINT], lambda g, node, at: g),
    Op.CHECK: lambda g, node, position: g,
}
