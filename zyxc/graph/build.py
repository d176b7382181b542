"""Constructors for the primitives that are not operators of `Node`.

Axes are counted from zero and nothing broadcasts or promotes: `zyxc.tensor` does that. A view that
would change nothing returns its source.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import Array, DType, Scalar, as_dtype, to_bits
from zyxc.graph.host.memory import Contents
from zyxc.graph.host.routines import ROUTINES
from zyxc.graph.limits import MAX_BYTES
from zyxc.graph.node import Node, Shape, constant, require_same_type
from zyxc.graph.ops import (
    OPAQUE,
    Call,
    Contraction,
    Op,
    Pad,
    Reduction,
    Scan,
    Scatter,
    Slice,
    Window,
    identity,
)
from zyxc.graph.sizes.symbols import fixed, is_zero, maximum, most, same, symbols_in, value_of

# In `Node.pending`, this many bytes that a lazy result keeps alive count as one node.
_BYTES_PER_PENDING_NODE = 1 << 18


def data(array: Contents, device: str | None = None, shape: Shape | None = None) -> Node:
    """A leaf that owns `array`, which must be contiguous, in native byte order and unshared.

    `shape` may have sizes that vary in place of the array's own.
    """
    node = Node(Op.DATA, (), shape or array.shape, as_dtype(array.dtype))
    node.device = device
    cache_value(node, array)
    return node


def deferred_data(read: Callable[[], Array], shape: Shape, dtype: DType) -> Node:
    """A leaf whose array, as `data` wants it, comes from `read()` when it is first needed."""
    return Node(Op.DATA, (), shape, dtype, read)


def cache_value(node: Node, array: Contents) -> None:
    node.value = array
    if not node.inputs:
        node.pending = 1 + array.nbytes // _BYTES_PER_PENDING_NODE


def contents(node: Node) -> Array:
    """The node's value in host memory; see `stored`."""
    return np.asarray(stored(node))


def stored(node: Node) -> Contents:
    """The value of a DATA node or of one that has cached it, in host or device memory."""
    if node.value is None:
        cache_value(node, node.attr())
    assert node.value is not None
    return node.value


def placeholder(slot: int, shape: Shape, dtype: DType) -> Node:
    node = Node(Op.INPUT, (), shape, dtype, slot)
    node.pending = -math.inf
    return node


def iota(shape: Shape, axis: int, dtype: DType) -> Node:
    """Each element is its own position along `axis`."""
    return Node(Op.IOTA, (), shape, dtype, axis)


def alias(x: Node) -> Node:
    """An identity op, so that gradients can be taken with respect to it apart from `x`."""
    return Node(Op.ALIAS, (x,), x.shape, x.dtype)


def strip_aliases(node: Node) -> Node:
    """The node under any aliases, or the first of them that has cached its value."""
    while node.op is Op.ALIAS and node.value is None:
        node = node.inputs[0]
    return node


def detach(x: Node) -> Node:
    return Node(Op.DETACH, (x,), x.shape, x.dtype)


def piecewise_constant(x: Node) -> Node:
    """`x` with a gradient of zero. Unlike `detach`, it still counts as depending on its inputs."""
    return Node(Op.DETACH, (x,), x.shape, x.dtype, "piecewise constant")


def is_detached(node: Node) -> bool:
    return node.op is Op.DETACH and node.attr is None


def where(condition: Node, then: Node | Scalar, otherwise: Node | Scalar) -> Node:
    """At least one of the two branches is a node."""
    typed = then if isinstance(then, Node) else otherwise
    assert isinstance(typed, Node)
    branches = typed.like(then), typed.like(otherwise)
    require_same_type("where", *branches)
    if condition.dtype is not DType.Bool:
        raise DTypeError(f"where needs a Bool condition, got {condition.dtype}; compare it first")
    if condition.shape != typed.shape:
        raise ShapeError(f"where needs equal shapes, got {condition.shape} and {typed.shape}")
    return Node(Op.WHERE, (condition, *branches), typed.shape, typed.dtype)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node(Op.CAST, (x,), x.shape, dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    if x.dtype is dtype:
        return x
    if x.dtype.itemsize != dtype.itemsize or DType.Bool in (x.dtype, dtype):
        raise DTypeError(
            f"bitcast needs two numeric dtypes of one size, got {x.dtype} and {dtype}; "
            "convert values with .to()"
        )
    return Node(Op.BITCAST, (x,), x.shape, dtype)


def reshape(x: Node, shape: Shape) -> Node:
    if same(shape, x.shape):
        return x
    if math.prod(shape) != x.size:
        raise ShapeError(
            f"reshape keeps the number of elements, but {x.shape} has {x.size} "
            f"and {shape} has {math.prod(shape)}"
        )
    return Node(Op.RESHAPE, (x,), shape, x.dtype)


def expand(x: Node, shape: Shape) -> Node:
    """Broadcast `x` to `shape`, adding leading axes as NumPy does."""
    if same(shape, x.shape):
        return x
    aligned = (1,) * (len(shape) - len(x.shape)) + x.shape
    if len(aligned) != len(shape) or any(
        have not in (1, want) for have, want in zip(aligned, shape, strict=True)
    ):
        raise ShapeError(f"cannot broadcast {x.shape} to {shape}: only axes of size 1 can grow")
    x = reshape(x, aligned)
    return x if aligned == shape else Node(Op.EXPAND, (x,), shape, x.dtype)


def spread(reduced: Node, axes: Sequence[int], shape: Shape) -> Node:
    """Broadcast the result of reducing `axes` back to the `shape` it was reduced from."""
    keepdim = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return expand(reshape(reduced, keepdim), shape)


def broadcast_along(x: Node, axes: Sequence[int], shape: Shape) -> Node:
    """Broadcast `x` to `shape`, with its own axes becoming those `axes` of the result."""
    ordered = permute(x, sorted(range(len(axes)), key=axes.__getitem__))
    return spread(ordered, [axis for axis in range(len(shape)) if axis not in axes], shape)


def permute(x: Node, order: Iterable[int]) -> Node:
    order = tuple(order)
    unchanged = tuple(range(len(x.shape)))
    if order == unchanged:
        return x
    if tuple(sorted(order)) != unchanged:
        raise ShapeError(f"permute needs each axis of {x.shape} exactly once, got {order}")
    return Node(Op.PERMUTE, (x,), tuple(x.shape[axis] for axis in order), x.dtype, order)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """`shape` with another size along `axis`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def narrow(x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    """`count` elements along `axis`, from `start` and `step` apart."""
    size = x.shape[axis]
    if type(count) is int and count <= 1:
        start, step = start if count else 0, 1
    if same((start, count, step), (0, size, 1)):
        return x
    # Where sizes vary, the caller has clamped them, in ways that a guard could not express.
    first, length, last, whole = map(value_of, (start, count, start + (count - 1) * step, size))
    if length and not (0 <= first < whole and 0 <= last < whole):
        raise IndexError(f"{count} elements from {start}, {step} apart, leave an axis of {size}")
    return Node(Op.SLICE, (x,), resized(x.shape, axis, count), x.dtype, Slice(axis, start, step))


def with_fixed_sizes(x: Node, axes: Iterable[int]) -> Node:
    """`x` with integers as the sizes of `axes`. Any that varied are held to their examples."""
    for axis in axes:
        x = narrow(x, axis, 0, fixed(x.shape[axis]))
    return x


def flip(x: Node, axis: int) -> Node:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def pad(x: Node, axis: int, before: int, after: int, fill: Scalar = 0, step: int = 1) -> Node:
    """Add `fill` around `axis`, and `step - 1` times between neighbours. No count is negative."""
    size = x.shape[axis]
    if before < 0 or after < 0 or step < 1:
        raise ShapeError(f"pad cannot remove elements, got {before}, {after} and step {step}")
    padded = before + maximum(0, (size - 1) * step + 1) + after
    if same(padded, size):
        return x
    attr = Pad(axis, before, step if most(size) > 1 else 1, to_bits(fill, x.dtype))
    return Node(Op.PAD, (x,), resized(x.shape, axis, padded), x.dtype, attr)


def window(x: Node, axis: int, size: int, step: int = 1, dilation: int = 1) -> Node:
    """Every whole window along `axis`; a new last axis runs through each one."""
    if symbols_in(size) and same((size, dilation), (x.shape[axis], 1)):  # as in global pooling
        others = [other for other in range(len(x.shape)) if other != axis]
        return reshape(permute(x, [*others, axis]), (*resized(x.shape, axis, 1), size))
    size, step, dilation = map(fixed, (size, step, dilation))
    span = (size - 1) * dilation + 1
    if min(size, step, dilation) < 1 or span > x.shape[axis]:
        raise ShapeError(
            f"a window of {size} with step {step} and dilation {dilation} does not fit "
            f"axis {axis} of {x.shape}; use a smaller window or more padding"
        )
    shape = (*resized(x.shape, axis, (x.shape[axis] - span) // step + 1), size)
    # A step or dilation longer than any axis is never taken, but it has to fit an index.
    attr = Window(axis, min(step, MAX_BYTES), min(dilation, MAX_BYTES))
    return Node(Op.WINDOW, (x,), shape, x.dtype, attr)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    for part in parts:
        if resized(part.shape, axis, 0) != resized(first.shape, axis, 0):
            raise ShapeError(
                f"joining along axis {axis} needs equal sizes on the other axes, "
                f"got {first.shape} and {part.shape}"
            )
        if part.dtype is not first.dtype:
            raise DTypeError(f"joining needs equal dtypes, got {first.dtype} and {part.dtype}")
    nonempty = tuple(part for part in parts if most(part.shape[axis])) or (first,)
    if len(nonempty) == 1:
        return nonempty[0]
    shape = resized(first.shape, axis, sum(part.shape[axis] for part in nonempty))
    return Node(Op.CONCAT, nonempty, shape, first.dtype, axis)


def reduce(x: Node, combine: Op, axes: Iterable[int]) -> Node:
    """On Bool, MAX is "any" and MIN is "all"."""
    axes = tuple(sorted(axes))
    if not axes:
        return x
    _require_numeric(x, combine)
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return Node(Op.REDUCE, (x,), shape, x.dtype, Reduction(combine, axes))


def scan(x: Node, combine: Op, axis: int) -> Node:
    _require_numeric(x, combine)
    return Node(Op.SCAN, (x,), x.shape, x.dtype, Scan(combine, axis))


def _require_numeric(x: Node, combine: Op | None) -> None:
    if x.dtype is DType.Bool and combine in (Op.ADD, Op.MUL):
        raise DTypeError("sums and products are not defined on Bool; cast with .to() first")


def contract(
    left: Node,
    left_labels: Sequence[object],
    right: Node,
    right_labels: Sequence[object],
    result_labels: Sequence[object],
) -> Node:
    """An einsum of two operands: `contract(a, "mk", b, "kn", "mn")`.

    No operand repeats a label, and a label missing from the result is in both operands.
    """
    _require_numeric(left, Op.ADD)
    if left.dtype is not right.dtype:
        raise DTypeError(
            f"a product of matrices needs equal dtypes, got {left.dtype} and {right.dtype}; "
            "cast one with .to()"
        )
    sizes = dict(zip(left_labels, left.shape, strict=True))
    for label, size in zip(right_labels, right.shape, strict=True):
        if sizes.setdefault(label, size) != size:
            raise ShapeError(
                f"cannot multiply {left.shape} by {right.shape}: "
                f"axes of size {sizes[label]} and {size} must agree"
            )
    assert set(left_labels) ^ set(right_labels) <= set(result_labels)
    attr = Contraction.of(left_labels, right_labels, result_labels)
    shape = tuple(sizes[label] for label in result_labels)
    return Node(Op.CONTRACT, (left, right), shape, left.dtype, attr)


def gather(table: Node, indices: Node, axis: int) -> Node:
    """`table` at `indices` along `axis`. The two agree in size on every other axis."""
    _require_indices("gather", table, indices, axis)
    return Node(Op.GATHER, (table, indices), indices.shape, table.dtype, axis)


def scatter(base: Node, indices: Node, updates: Node, axis: int, combine: Op | None) -> Node:
    """`base` with `updates` applied at `indices`, the mirror image of `gather`."""
    _require_indices("scatter", base, indices, axis)
    _require_numeric(base, combine)
    require_same_type("scatter", updates, constant(0, indices.shape, base.dtype))
    # A kernel accumulates in the result's own memory, where an F16 or BF16 sum would stall.
    wide = base.dtype.accumulator if combine is Op.ADD else base.dtype
    inputs = cast(base, wide), indices, cast(updates, wide)
    return cast(Node(Op.SCATTER, inputs, base.shape, wide, Scatter(combine, axis)), base.dtype)


def _require_indices(name: str, table: Node, indices: Node, axis: int) -> None:
    if not indices.dtype.is_integer:
        raise DTypeError(f"{name} needs integer indices, got {indices.dtype}; cast with .to()")
    if resized(table.shape, axis, 0) != resized(indices.shape, axis, 0):
        raise ShapeError(
            f"{name} along axis {axis} needs equal sizes on the other axes, "
            f"got {table.shape} and indices {indices.shape}"
        )
    if is_zero(table.shape[axis]) and not is_zero(indices.size):
        raise IndexError(f"{name} cannot index axis {axis} of {table.shape}, which is empty")


def call(
    routine: str, inputs: Sequence[Node], shape: Shape, dtype: DType, *parameters: int
) -> Node:
    """The result, of `shape` and `dtype`, of one of `graph.routines`."""
    if routine != "argsort":  # The others work on two whole axes, or on more.
        whole = -2 if routine in ROUTINES else 0
        fixed([source.shape[whole:] for source in inputs])
    return Node(Op.CALL, tuple(inputs), shape, dtype, Call(routine, parameters))


def without_empty_operands(node: Node) -> Node:
    """Simplify a node that is empty or has an empty operand, so that kernels see neither."""
    if not most(node.size):
        return constant(0, node.shape, node.dtype)
    if node.op in OPAQUE or all(most(source.size) for source in node.inputs):
        return node
    if node.op is Op.SCATTER:
        return node.inputs[0]
    if node.op is Op.PAD:
        return Node(Op.CONSTANT, (), node.shape, node.dtype, node.attr.fill)
    return node.like(identity(node.attr.combine if node.op is Op.REDUCE else Op.ADD, node.dtype))
