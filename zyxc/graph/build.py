"""Constructors for the primitives that are not operators of `Node`.

Axes are counted from zero and nothing broadcasts or promotes: `zyxc.tensor` does that. A view that
would change nothing returns its source.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import Array, DType, Scalar, as_dtype, to_bits
from zyxc.graph.limits import MOST_BYTES
from zyxc.graph.memory import Contents
from zyxc.graph.node import Node, Shape, constant, require_alike
from zyxc.graph.ops import (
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

# Memory that a pending result keeps alive weighs as one more node per this many bytes.
_BYTES_PER_PENDING_NODE = 1 << 18


def data(array: Contents, device: str | None = None) -> Node:
    """A leaf that takes over `array`: contiguous, in native byte order, and held by no one else."""
    node = Node(Op.DATA, (), array.shape, as_dtype(array.dtype))
    node.device = device
    settle(node, array)
    return node


def data_maker(shape: Shape, dtype: DType, device: str | None) -> Callable[[Contents], Node]:
    """`data` for arrays of one form, for where a microsecond counts."""
    op, pending = Op.DATA, 1 + math.prod(shape) * dtype.itemsize // _BYTES_PER_PENDING_NODE

    def make(array: Contents) -> Node:
        node = Node(op, (), shape, dtype)
        node.value, node.device, node.pending = array, device, pending
        return node

    return make


def deferred_data(read: Callable[[], Array], shape: Shape, dtype: DType) -> Node:
    """A leaf whose array, as `data` wants it, comes from `read()` when it is first needed."""
    return Node(Op.DATA, (), shape, dtype, read)


def settle(node: Node, array: Contents) -> None:
    """Cache the value of `node`."""
    node.value = array
    if not node.inputs:
        node.pending = 1 + array.nbytes // _BYTES_PER_PENDING_NODE


def contents(node: Node) -> Array:
    """`stored`, in the host's memory."""
    return np.asarray(stored(node))


def stored(node: Node) -> Contents:
    """The array of a DATA node, or of any node that has cached its value, wherever it is."""
    if node.value is None:
        settle(node, node.attr())
    assert node.value is not None
    return node.value


def placeholder(slot: int, shape: Shape, dtype: DType) -> Node:
    return Node(Op.INPUT, (), shape, dtype, slot)


def iota(shape: Shape, axis: int, dtype: DType) -> Node:
    """Each element is its own position along `axis`."""
    return Node(Op.IOTA, (), shape, dtype, axis)


def alias(x: Node) -> Node:
    """The value of `x` as a gradient source of its own."""
    return Node(Op.ALIAS, (x,), x.shape, x.dtype)


def detach(x: Node) -> Node:
    return Node(Op.DETACH, (x,), x.shape, x.dtype)


def where(condition: Node, then: Node | Scalar, otherwise: Node | Scalar) -> Node:
    """At least one of the two branches is a node."""
    model = then if isinstance(then, Node) else otherwise
    assert isinstance(model, Node)
    branches = model.like(then), model.like(otherwise)
    require_alike("where", *branches)
    if condition.dtype is not DType.Bool:
        raise DTypeError(f"where needs a Bool condition, got {condition.dtype}; compare it first")
    if condition.shape != model.shape:
        raise ShapeError(f"where needs equal shapes, got {condition.shape} and {model.shape}")
    return Node(Op.WHERE, (condition, *branches), model.shape, model.dtype)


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
    if shape == x.shape:
        return x
    if math.prod(shape) != x.size:
        raise ShapeError(
            f"reshape keeps the number of elements, but {x.shape} has {x.size} "
            f"and {shape} has {math.prod(shape)}"
        )
    return Node(Op.RESHAPE, (x,), shape, x.dtype)


def expand(x: Node, shape: Shape) -> Node:
    """Broadcast `x` to `shape`, adding leading axes as NumPy does."""
    if shape == x.shape:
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
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return expand(reshape(reduced, kept), shape)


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
    if count <= 1:
        start, step = start if count else 0, 1
    if (start, count, step) == (0, size, 1):
        return x
    if count and not (0 <= start < size and 0 <= start + (count - 1) * step < size):
        raise IndexError(f"{count} elements from {start}, {step} apart, leave an axis of {size}")
    return Node(Op.SLICE, (x,), resized(x.shape, axis, count), x.dtype, Slice(axis, start, step))


def flip(x: Node, axis: int) -> Node:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def pad(x: Node, axis: int, before: int, after: int, fill: Scalar = 0, step: int = 1) -> Node:
    """Add `fill` around `axis`, and `step - 1` times between neighbours. No count is negative."""
    size = x.shape[axis]
    if min(before, after) < 0 or step < 1:
        raise ShapeError(f"pad cannot remove elements, got {before}, {after} and step {step}")
    padded = before + max(0, (size - 1) * step + 1) + after
    if padded == size:
        return x
    attr = Pad(axis, before, step if size > 1 else 1, to_bits(fill, x.dtype))
    return Node(Op.PAD, (x,), resized(x.shape, axis, padded), x.dtype, attr)


def window(x: Node, axis: int, size: int, step: int = 1, dilation: int = 1) -> Node:
    """Every whole window along `axis`; a new last axis runs through each one."""
    span = (size - 1) * dilation + 1
    if min(size, step, dilation) < 1 or span > x.shape[axis]:
        raise ShapeError(
            f"a window of {size} with step {step} and dilation {dilation} does not fit "
            f"axis {axis} of {x.shape}; use a smaller window or more padding"
        )
    shape = (*resized(x.shape, axis, (x.shape[axis] - span) // step + 1), size)
    # A distance beyond any axis is never gone, but it has to fit an index.
    attr = Window(axis, min(step, MOST_BYTES), min(dilation, MOST_BYTES))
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
    filled = tuple(part for part in parts if part.shape[axis]) or (first,)
    if len(filled) == 1:
        return filled[0]
    shape = resized(first.shape, axis, sum(part.shape[axis] for part in filled))
    return Node(Op.CONCAT, filled, shape, first.dtype, axis)


def reduce(x: Node, combine: Op, axes: Iterable[int]) -> Node:
    """Fold `axes` away. On Bool, MAX is "any" and MIN is "all"."""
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
    numbers = {label: axis for axis, label in enumerate(result_labels)}
    summed = [label for label in left_labels if label not in numbers]
    assert set(summed) == set(right_labels) - set(numbers)
    numbers |= {label: -1 - order for order, label in enumerate(summed)}
    attr = Contraction(
        tuple(numbers[label] for label in left_labels),
        tuple(numbers[label] for label in right_labels),
    )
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
    require_alike("scatter", updates, constant(0, indices.shape, base.dtype))
    # A kernel adds up in the result's own memory, where a sum of halves would stop growing.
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
    if indices.size and not table.shape[axis]:
        raise IndexError(f"{name} cannot index axis {axis} of {table.shape}, which is empty")


def call(
    routine: str, inputs: Sequence[Node], shape: Shape, dtype: DType, *parameters: int
) -> Node:
    """The result, of `shape` and `dtype`, of one of `graph.routines`."""
    return Node(Op.CALL, tuple(inputs), shape, dtype, Call(routine, parameters))


def without_empty_operands(node: Node) -> Node:
    """What `node` comes to if it is empty or reads something empty, so that no kernel has to."""
    if not node.size:
        return constant(0, node.shape, node.dtype)
    if node.op is Op.CALL or all(source.size for source in node.inputs):
        return node
    if node.op is Op.SCATTER:
        return node.inputs[0]
    if node.op is Op.PAD:
        return Node(Op.CONSTANT, (), node.shape, node.dtype, node.attr.fill)
    return node.like(identity(node.attr.combine if node.op is Op.REDUCE else Op.ADD, node.dtype))
