"""Masks, by which a padded program ignores what lies beyond a varying size.

A mask is `where(iota < size, value, fill)`, for a size that is an input. If the fill comes from an
input whose upper bound is `UNUSED`, the mask only says that nothing depends on the rest.
"""

from typing import Any, NamedTuple, TypeAlias

from zyxc.graph import build
from zyxc.graph.dtypes import Scalar
from zyxc.graph.node import Node, Shape

UNUSED = 0


class Limit(NamedTuple):
    """Holds where `position[axis] // stride % extent` is less than `size`."""

    axis: int
    stride: int
    extent: int
    size: Any  # a scalar input: its node, or in a program its slot


Limits: TypeAlias = tuple[Limit, ...]


def holds(limit: Limit, shape: Shape) -> Node:
    axis, stride, extent, size = limit
    is_inside = build.iota((extent,), 0, size.dtype) < build.expand(size, (extent,))
    digits = shape[axis] // (extent * stride), extent, stride
    along = build.reshape(build.spread(is_inside, [0, 2], digits), (shape[axis],))
    return build.broadcast_along(along, [axis], shape)


def masked(value: Node, limit: Limit, fill: Node | Scalar) -> Node:
    if isinstance(fill, Node):
        fill = build.expand(build.cast(fill, value.dtype), value.shape)
    return build.where(holds(limit, value.shape), value, fill)
