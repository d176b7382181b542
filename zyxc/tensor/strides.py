"""Another framework's strides as zyxc's views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from zyxc.graph import build
from zyxc.tensor.handle import node_of, wrap

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory lie between a tensor's first and its last, both included."""
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 1 + sum(steps) if all(shape) else 0


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from outermost to innermost. One along which nothing moves keeps its place."""
    moving = _moving_axes(shape, strides)
    by_stride = iter(moving)
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))


def stride_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Like `memory_order`, but axes of size 1 move too: PyTorch tells channels-last by them."""
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """The strides of a tensor without gaps, whose axes lie in `order`. Sizes may be symbols."""
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


def strided(memory: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """The view that has these strides and begins where the vector `memory` does."""
    if not all(shape):
        return memory.new_zeros(tuple(shape))
    axes = _moving_axes(shape, strides)
    span = span_of(shape, strides)
    x = build.narrow(node_of(memory), 0, 0, span)
    # The last axis is the memory under one element of the axes before it.
    for last, axis in enumerate(axes):
        span -= (shape[axis] - 1) * strides[axis]
        if span == strides[axis]:
            x = build.reshape(x, (*x.shape[:last], shape[axis], span))
        else:
            x = build.window(x, last, span, strides[axis])
    x = build.reshape(x, x.shape[:-1])
    x = build.permute(x, map(axes.index, sorted(axes)))
    repeated = [axis for axis in range(len(shape)) if axis not in axes]
    return wrap(build.spread(x, repeated, tuple(shape)))


def _moving_axes(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    moving = (axis for axis, size in enumerate(shape) if size > 1 and strides[axis])
    return sorted(moving, key=lambda axis: -strides[axis])
