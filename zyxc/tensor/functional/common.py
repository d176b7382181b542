"""Small graphs that several functional ops are made of."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import maximum, minimum
from zyxc.tensor.handle import wrap

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def rounded(node: Node, dtype: DType) -> Tensor:
    """The tensor that an op returns for a result it computed in a wider type."""
    return wrap(build.cast(node, dtype))


def total(x: Node, axes: Sequence[int]) -> Node:
    return build.reduce(x, Op.ADD, axes)


def average(x: Node, axes: Sequence[int]) -> Node:
    return total(x, axes) / math.prod(x.shape[axis] for axis in axes)


def laid_along(vector: Node, axis: int, shape: Shape) -> Node:
    """Broadcast a `vector` that runs along `axis` of `shape`."""
    return build.spread(vector, [other for other in range(len(shape)) if other != axis], shape)


def padded(x: Node, axis: int, before: int, after: int, fill: float = 0) -> Node:
    """Like `build.pad`, but a negative count removes elements."""
    length = before + x.shape[axis] + after
    start = maximum(0, -before)
    count = maximum(0, minimum(x.shape[axis], x.shape[axis] + after) - start)
    leading = minimum(maximum(0, before), length)
    kept = build.narrow(x, axis, start, count)
    return build.pad(kept, axis, leading, length - leading - count, fill)


def product(
    left: Node,
    left_labels: Sequence[Hashable],
    right: Node,
    right_labels: Sequence[Hashable],
    labels: Sequence[Hashable],
) -> Node:
    """`build.contract`, where an axis of the result may have size 1 in one of the operands."""
    left_sizes = dict(zip(left_labels, left.shape, strict=True))
    right_sizes = dict(zip(right_labels, right.shape, strict=True))

    def without_broadcast(
        x: Node, own: dict[Hashable, int], other: dict[Hashable, int]
    ) -> tuple[Node, list[Hashable]]:
        kept = [label for label in own if own[label] != 1 or other.get(label, 1) == 1]
        return build.reshape(x, tuple(own[label] for label in kept)), kept

    return build.contract(
        *without_broadcast(left, left_sizes, right_sizes),
        *without_broadcast(right, right_sizes, left_sizes),
        labels,
    )
