"""Normalization layers. Variances are taken in two passes, so a large mean cancels nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import is_zero
from zyxc.tensor.axes import Ints
from zyxc.tensor.functional.common import average, laid_along, rounded
from zyxc.tensor.functional.operands import coefficients, real
from zyxc.tensor.handle import Handle, assign
from zyxc.tensor.promotion import conformed, term_of, with_rule
from zyxc.tensor.tracing.subroutine import composite

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


@composite
def layer_norm(
    self: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Zero mean and unit variance over the last axes, whose sizes are `normalized_shape`."""
    x = real("layer_norm", self)
    axes = _last_axes("layer_norm", x, normalized_shape)
    standard = _standardized(x, axes, eps)
    return rounded(_affine("layer_norm", standard, axes, weight, bias), self.dtype)


@composite
def rms_norm(
    self: Tensor, normalized_shape: Ints, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Unit mean square over the last axes, whose sizes are `normalized_shape`."""
    x = real("rms_norm", self)
    axes = _last_axes("rms_norm", x, normalized_shape)
    if eps is None:
        eps = float(np.finfo(x.dtype.numpy).eps)
    scaled = _standardized(x, axes, eps, centre=False)
    return rounded(_affine("rms_norm", scaled, axes, weight, None), self.dtype)


@composite
def group_norm(
    self: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Zero mean and unit variance over each sample's groups of channels."""
    x = _with_channels("group_norm", self)
    batch, channels, *spatial = x.shape
    if num_groups < 1 or channels % num_groups:
        raise ShapeError(
            f"group_norm: num_groups must be positive and divide the {channels} channels of "
            f"shape {x.shape}, got {num_groups}"
        )
    grouped = build.reshape(x, (batch, num_groups, channels // num_groups, *spatial))
    standard = build.reshape(_standardized(grouped, range(2, len(grouped.shape)), eps), x.shape)
    return rounded(_affine("group_norm", standard, [1], weight, bias), self.dtype)


def batch_norm(
    self: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each channel: by the running statistics, or in training by the batch's own.

    Training assigns the running statistics, moved by `momentum` towards those of the batch.
    """
    axes = [0, *range(2, self.ndim)] if training else None
    running = running_mean, running_var
    return _by_channel("batch_norm", self, axes, running, weight, bias, momentum, eps)


def instance_norm(
    self: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm` of each sample on its own."""
    axes = range(2, self.ndim) if use_input_stats else None
    running = running_mean, running_var
    return _by_channel("instance_norm", self, axes, running, weight, bias, momentum, eps)


def _by_channel(
    name: str,
    source: Tensor,
    axes: Sequence[int] | None,
    running: tuple[Tensor | None, Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Standardize over `axes` and update the `running` statistics, or with no axes use them."""
    x = _with_channels(name, source)
    kept = [tensor for tensor in running if tensor is not None]
    if len(kept) == 1 or (axes is None and not kept):
        raise ValueError(
            f"{name} needs both running_mean and running_var, or neither when it takes the "
            "statistics from its input"
        )
    statistics = [coefficients(name, "running statistic", one, x.shape[1:2], x) for one in kept]
    if axes is None:
        mean, variance = statistics
        scale = _inverse_deviation(variance, eps)
        if weight is not None:
            scale *= coefficients(name, "weight", weight, scale.shape, x)
        scaled = (x - laid_along(mean, 1, x.shape)) * laid_along(scale, 1, x.shape)
        return rounded(_affine(name, scaled, [1], None, bias), source.dtype)

    if not all(isinstance(tensor, Handle) for tensor in kept):
        raise DTypeError(f"{name} assigns its running statistics; wrap each in Tensor(...)")
    count = math.prod(x.shape[axis] for axis in axes)
    if is_zero(count - 1):
        raise ShapeError(
            f"{name} needs more than one value per channel to take statistics from, "
            f"got shape {x.shape}; use a larger input, or evaluation mode"
        )
    gain = None if weight is None else coefficients(name, "weight", weight, x.shape[1:2], x)
    standard = _standardized(x, axes, eps, gain=gain and laid_along(gain, 1, x.shape))
    result = _affine(name, standard, [1], None, bias)
    if kept and not is_zero(x.size):
        centred = _centred(x, axes)
        observed = average(x, axes), average(centred * centred, axes) * (count / (count - 1))
        for tensor, old, new in zip(kept, statistics, observed, strict=True):
            new = new if 0 in axes else average(new, [0])
            rate = conformed(term_of(name, momentum), old.shape, old.dtype)
            moved = old * (1 - rate) + new * rate
            assign(tensor, build.detach(build.cast(moved, tensor.dtype)))
    return rounded(result, source.dtype)


def _standardized(
    x: Node, axes: Sequence[int], eps: float, *, centre: bool = True, gain: Node | None = None
) -> Node:
    """The result is multiplied by any `gain`, which must be constant along `axes`."""

    def mean_of(values: Node) -> Node:
        return build.spread(average(values, axes), axes, values.shape)

    def rule(g: Node, y: Node, _: Node, scale: Node) -> list[Node | None]:
        # The first gradient already covers the path through `scale`.
        return [((g - mean_of(g) if centre else g) - y * mean_of(g * y)) * scale, None]

    def gained(g: Node, _: Node, x: Node, y: Node, scale: Node, gain: Node) -> list[Node | None]:
        # With the gain outside the means, their sums are also the gradients of gain and bias.
        return [*rule(g, y, x, scale * gain), None, g * y]

    centred = _centred(x, axes) if centre else x
    scale = build.spread(_inverse_deviation(average(centred * centred, axes), eps), axes, x.shape)
    y = with_rule(centred * scale, [x, scale], rule)
    return y if gain is None else with_rule(y * gain, [x, y, scale, gain], gained)


def _centred(x: Node, axes: Sequence[int]) -> Node:
    return x - build.spread(average(x, axes), axes, x.shape)


def _inverse_deviation(variance: Node, eps: float) -> Node:
    return 1 / (variance + eps).apply(Op.SQRT)


def _affine(
    name: str, x: Node, axes: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> Node:
    """`x * weight + bias`, where both run along `axes`."""
    shape = tuple(x.shape[axis] for axis in axes)
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    if weight is not None:
        x *= build.spread(coefficients(name, "weight", weight, shape, x), others, x.shape)
    if bias is not None:
        x += build.spread(coefficients(name, "bias", bias, shape, x), others, x.shape)
    return x


def _last_axes(name: str, x: Node, normalized_shape: Ints) -> range:
    sizes = tuple(
        normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    )
    if not sizes or x.shape[-len(sizes) :] != sizes:
        raise ShapeError(
            f"{name}: normalized_shape must be the last one or more sizes of the input, "
            f"got {sizes} for {x.shape}"
        )
    return range(len(x.shape) - len(sizes), len(x.shape))


def _with_channels(name: str, source: Tensor) -> Node:
    x = real(name, source)
    if len(x.shape) < 2:
        raise ShapeError(f"{name} needs an input of shape (batch, channels, ...), got {x.shape}")
    return x
