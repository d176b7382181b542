"""A weight as bytes and scales, and the graphs that compute with it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zyxc.graph import build
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.editing import REARRANGING, strip_views, with_views
from zyxc.graph.host.memory import copied
from zyxc.graph.narrow import straight_through, widened_product
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.quantization.uses import Use
from zyxc.tensor.handle import as_state, from_array, node_of, value_of
from zyxc.tensor.tensor import Tensor

_LARGEST_WEIGHT, _LARGEST_INPUT = 127, 255
_LEAST_SCALE = float(np.finfo(np.float32).smallest_normal)


class Range(NamedTuple):
    """It always holds zero, which padding and ReLU need to be exact."""

    low: float = 0.0
    high: float = 0.0


@dataclass(frozen=True)
class Weight:
    """Stands for `values * scale`. What it multiplies is `(byte - input_zero) * input_scale`."""

    values: Tensor  # I8
    scale: Tensor  # of size 1 along the axes that a channel spans
    input_scale: Tensor
    input_zero: Tensor
    is_multiplied: bool  # Calibration saw it in a product, and not only in lookups.

    @classmethod
    def of(
        cls, array: Array, channel_axes: Collection[int], seen: Range | None, device: str | None
    ) -> Weight:
        """`seen` is what calibration multiplied it by, if anything."""

        def tensor(values: Array | float, dtype: DType) -> Tensor:
            return as_state(from_array(copied(np.asarray(values), dtype), device))

        spanned = tuple(axis for axis in range(array.ndim) if axis not in channel_axes)
        largest = np.abs(array).max(axis=spanned, keepdims=True)
        scale = np.maximum(largest / _LARGEST_WEIGHT, _LEAST_SCALE)
        low, high = seen or Range()
        step = max((high - low) / _LARGEST_INPUT, _LEAST_SCALE)
        return cls(
            tensor(np.rint(array / scale), DType.I8),
            tensor(scale, DType.F32),
            tensor(step, DType.F32),
            tensor(round(-low / step), DType.I32),
            is_multiplied=seen is not None,
        )

    def tensors(self, name: str) -> dict[str, Tensor]:
        """By their names in a state dict."""
        return {
            name: self.values,
            f"{name}.scale": self.scale,
            f"{name}.input_scale": self.input_scale,
            f"{name}.input_zero": self.input_zero,
        }

    def in_floats(self, dtype: DType) -> Node:
        values, scales = self._viewed([])
        return build.cast(build.cast(values, DType.F32) * scales, dtype)

    def on_demand(self, dtype: DType) -> Node:
        """The same as a leaf, which is worked out only if it is read."""

        def read() -> Array:
            return copied(value_of(self.values) * value_of(self.scale), dtype)

        return build.deferred_data(read, self.values.shape, dtype)

    def computing(self, use: Use, node: Node) -> Node:
        """`node`, a copy of the use's over `in_floats`, computed from the bytes if it can be."""
        values, scales = self._viewed(use.views)
        if not use.is_product:
            values, scales = (build.gather(x, node.inputs[1], node.attr) for x in (values, scales))
            return build.cast(build.cast(values, DType.F32) * scales, node.dtype)
        varying = {axis for axis, size in enumerate(self.scale.shape) if size > 1}
        if not (self.is_multiplied and use.fits_integers and varying <= use.channel_axes()):
            return node
        product = self._product(use, node, values, scales)
        return straight_through(node, build.cast(product, node.dtype))

    def _viewed(self, views: list[Node]) -> tuple[Node, Node]:
        scales = build.expand(node_of(self.scale), self.values.shape)
        return with_views(node_of(self.values), views), with_views(scales, views)

    def _product(self, use: Use, node: Node, values: Node, scales: Node) -> Node:
        step, zero = node_of(self.input_scale), node_of(self.input_zero)
        # Not beneath markers: one may be how an input enters an open tape.
        source, views = strip_views(node.inputs[1 - use.side], REARRANGING)
        operands = [values, with_views(_in_bytes(source, step, zero), views)]
        sums = widened_product(node, operands[::-1] if use.side else operands)

        # All that depends on the weight alone has one value a channel, and is computed once.
        totals = build.reduce(build.cast(values, DType.I32), Op.ADD, use.crossed)
        for axis in use.crossed:
            scales = build.narrow(scales, axis, 0, 1)
        offsets = totals * build.expand(zero, totals.shape)
        factors = build.reshape(scales, totals.shape) * build.expand(step, totals.shape)
        axes = [label for label in node.attr[use.side] if label >= 0]
        offsets, factors = (build.broadcast_along(x, axes, sums.shape) for x in (offsets, factors))
        return build.cast(sums - offsets, DType.F32) * factors


def _in_bytes(x: Node, step: Node, zero: Node) -> Node:
    steps = (build.cast(x, DType.F32) * build.expand(1 / step, x.shape)).apply(Op.ROUND)
    shifted = steps + build.expand(build.cast(zero, DType.F32), x.shape)
    return build.cast(shifted.apply(Op.MAX, 0).apply(Op.MIN, _LARGEST_INPUT), DType.U8)
