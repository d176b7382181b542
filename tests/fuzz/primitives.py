"""Random uses of each primitive, in any dtype that has it."""

import contextlib
import math

from tests.fuzz.graphs import TooLarge, op
from zyxc import DType, DTypeError
from zyxc.graph import build
from zyxc.graph.checks import checked_indices
from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import BINARY, COMPARISONS, UNARY, Op
from zyxc.graph.sizes.symbols import Size, maximum, most, value_of
from zyxc.tensor.axes import span_of

_MOST_MULTIPLICATIONS = 3_000_000
_COMBINES = (Op.ADD, Op.ADD, Op.ADD, Op.MAX, Op.MIN, Op.MUL)


def _in_order(ops):
    return sorted(ops, key=lambda each: each.value)


def _applied(graph, ops, x, *other):
    """One of those `ops` that the dtype has."""
    results = []
    for each in ops:
        with contextlib.suppress(DTypeError):
            results.append(x.apply(each, *other))
    return graph.among(*results) if results else x ^ True


def combined(graph, x, y):
    usual = [Op.ADD, Op.MUL, Op.SUB] * 5
    pair = (y, x) if graph.one_in(3) else (x, y)
    return _applied(graph, [*usual, *_in_order(BINARY - COMPARISONS)], *pair)


@op(1)
def nothing(graph, x):
    """What a step shrinks to."""


@op(6)
def unary(graph, x):
    return _applied(graph, [*[Op.NEG, Op.ABS, Op.TANH, Op.EXP] * 4, *_in_order(UNARY)], x)


@op(12)
def binary(graph, x):
    return combined(graph, x, graph.partner(x))


@op(3)
def select(graph, x):
    condition = _applied(graph, _in_order(COMPARISONS), x, graph.partner(x))
    if graph.one_in(4):
        return condition
    return build.where(condition ^ True if graph.one_in(4) else condition, x, graph.partner(x))


@op(4)
def cast(graph, x):
    if x.dtype is DType.Bool or not graph.one_in(6):
        return build.cast(x, graph.dtype())
    alike = (d for d in DType if d.itemsize == x.dtype.itemsize and d is not DType.Bool)
    return build.bitcast(x, graph.among(*alike))


@op(4)
def permute(graph, x):
    x = x if len(x.shape) > 1 else graph.with_rank(x, 2)
    return build.permute(x, graph.order(reversed(range(len(x.shape)))))


@op(3)
def reshape(graph, x):
    return graph.with_rank(graph.with_rank(x, graph.among(1, 2)), graph.among(1, 2, 2, 3, 4))


@op(2)
def expand(graph, x):
    axis = graph.below(len(x.shape) + 1)
    return build.spread(x, [axis], (*x.shape[:axis], graph.size(), *x.shape[axis:]))


@op(4)
def narrow(graph, x):
    x, axis = graph.with_axis(x)
    size, step = x.shape[axis], graph.among(1, 1, 1, -1, 2, 3, -2)
    if graph.symbols:
        ends = (None, None, 1, -1, 2, -3, size // 2, graph.varying_size())
        start, count, step = span_of(slice(graph.among(*ends), graph.among(*ends), step), size)
        return build.narrow(x, axis, start, count, step) if most(count) else build.flip(x, axis)
    skipped = graph.below(size // 2 + 1)
    left = -(-(size - skipped) // abs(step))
    count = 0 if graph.one_in(32) else graph.among(left, left - graph.below(left))
    return build.narrow(x, axis, skipped if step > 0 else size - 1 - skipped, count, step)


@op(3)
def pad(graph, x):
    x, axis = graph.with_axis(x)
    before, after = (
        graph.among(1, 0, 2, 3, 17, *map(Size.of, graph.symbols[:1])) for _ in range(2)
    )
    fill = graph.among(0, graph.number(x.dtype))
    return build.pad(x, axis, before, after, fill, step=graph.among(1, 1, 1, 2, 3))


@op(2)
def window(graph, x):
    x, axis = graph.with_axis(x)
    size, step, dilation = graph.among(2, 3, 1, 5), graph.among(1, 2, 3), graph.among(1, 1, 2)
    missing = maximum(0, (size - 1) * dilation + 1 - x.shape[axis])
    return build.window(build.pad(x, axis, 0, missing), axis, size, step, dilation)


@op(3)
def concat(graph, x):
    x, axis = graph.with_axis(x)
    parts = [x, graph.partner(x)]
    if graph.one_in(2):
        parts.append(graph.leaf(build.resized(x.shape, axis, graph.size()), x.dtype))
    return build.concat(graph.order(parts), axis)


@op(8)
def reduce(graph, x):
    """At times the result is spread over `x` again, as in a norm."""
    x, axis = graph.with_axis(x)
    axes, combine = {axis, *(a for a in range(len(x.shape)) if graph.one_in(4))}, _combine(graph, x)
    reduced = build.reduce(x, combine, axes)
    if graph.one_in(3):
        return combined(graph, x, build.spread(reduced, sorted(axes), x.shape))
    return reduced


def _combine(graph, x):
    return graph.among(*((Op.MAX, Op.MIN) if x.dtype is DType.Bool else _COMBINES))


@op(2)
def scan(graph, x):
    x, axis = graph.with_axis(x)
    return build.scan(x, _combine(graph, x), axis)


def _indices(graph, x, axis):
    """Checked, or else clamped by the primitive. They may be the same along other axes."""
    shape = build.resized(x.shape, axis, graph.size())
    graph.require_room(shape)
    own = tuple(size if at == axis else graph.among(1, size) for at, size in enumerate(shape))
    indices = graph.indices(own, x.shape[axis])
    if graph.one_in(4):
        indices = checked_indices(indices, x.shape[axis], "fuzz", wrap=graph.one_in(2))
    return build.expand(indices, shape)


@op(3)
def gather(graph, x):
    x, axis = graph.with_axis(x)
    return build.gather(x, _indices(graph, x, axis), axis) if value_of(x.shape[axis]) else None


@op(2)
def scatter(graph, x):
    x, axis = graph.with_axis(x)
    if not value_of(x.shape[axis]):
        return None
    combine = graph.among(None, Op.MAX, Op.MIN, *[Op.ADD] * 2 * (x.dtype is not DType.Bool))
    indices = _indices(graph, x, axis)
    return build.scatter(x, indices, graph.partner(build.cast(indices, x.dtype)), axis, combine)


def product(graph, x, other_of):
    """Each axis of `x` is summed, kept or shared, and the other operand may bring more."""
    x, last = graph.with_axis(x)
    sizes = dict(enumerate(x.shape))
    summed = [axis for axis in sizes if (axis == last) != graph.one_in(8)]
    kept = [axis for axis in sizes if axis not in summed]
    shared = [axis for axis in kept if len(kept) > 1 and graph.one_in(3)]
    added = {name: graph.size() for name in graph.among("n", "n", "n", "n", "", "np")}
    sizes |= added
    if math.prod(map(most, sizes.values())) > _MOST_MULTIPLICATIONS:
        raise TooLarge
    labels, result = graph.order([*shared, *summed, *added]), [*kept, *added]
    other = other_of(tuple(sizes[label] for label in labels))
    operands = [(x, range(len(x.shape))), (other, labels)]
    left, right = graph.order(operands)
    return build.contract(*left, *right, graph.order(result) if graph.one_in(3) else result)


@op(8)
def contract(graph, x):
    x = graph.as_number(x)

    def other_of(shape):
        leaf = graph.leaf(shape, x.dtype)
        if graph.one_in(6):  # It does not vary along all of its axes.
            return graph.among(graph.broadcast(leaf), leaf.like(graph.number(x.dtype)))
        return graph.among(leaf, leaf, leaf, graph.earlier(leaf), leaf * leaf)

    return product(graph, x, other_of)


@op(1)
def gram(graph, x):
    x = graph.with_rank(graph.as_number(x), 2)
    labels = graph.among(("mk", "nk"), ("km", "kn"))
    return build.contract(x, labels[0], graph.earlier(x), labels[1], "mn")


@op(3)
def narrow_product(graph, x):
    dtype = x.dtype if x.dtype in WIDE else graph.among(DType.BF16, *WIDE)
    wide = WIDE[dtype]
    other = graph.among(DType.I8, DType.U8) if dtype.is_integer else dtype
    x = build.cast(build.cast(x, dtype), wide)
    if graph.one_in(3):
        x = graph.among(pad, permute, window, narrow)(graph, x)
    return product(graph, x, lambda shape: build.cast(graph.leaf(shape, other), wide))
