"""Making a tensor's sizes vary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc.errors import DTypeError
from zyxc.graph import build
from zyxc.graph.host.memory import copied
from zyxc.graph.node import Node, Shape
from zyxc.graph.sizes.dim import Dim
from zyxc.graph.sizes.symbols import value_of
from zyxc.tensor import eager
from zyxc.tensor.axes import axes_of
from zyxc.tensor.handle import view_of

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def dynamic(self: Tensor, dims: Mapping[int, Dim]) -> Tensor:
    """The same values, with a Dim as the size of each of these axes.

    A tape that has the result as an input replays at any sizes within the Dims' ranges.
    """
    if not isinstance(dims, Mapping) or not all(isinstance(dim, Dim) for dim in dims.values()):
        raise DTypeError(
            f"dynamic needs a Dim for each axis, got {dims!r}; "
            "write x.dynamic({0: zyxc.Dim('batch', max=64)})"
        )
    shape: list[Any] = list(self.shape)
    for axis, dim in zip(axes_of("dynamic", list(dims), self.ndim), dims.values(), strict=True):
        shape[axis] = dim.bound_to(value_of(shape[axis]))
    return view_of(with_shape(self, tuple(shape)), type(self))


def with_shape(tensor: Tensor, shape: Shape) -> Node:
    """The tensor's values, under a shape that is the same for the examples of its symbols."""
    (array,) = eager.stored_values([source := tensor.realize()._node])
    array = copied(np.asarray(array), source.dtype) if source.is_state else array
    return build.data(array, source.device, shape)
