"""Norms. Each backward reads the statistics that its forward returned."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from zyxc.graph import build
from zyxc.pytorch.ops.table import aten, lowers, widened
from zyxc.tensor.functional.common import average
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.tensor import Tensor

_Gradients: TypeAlias = list[Tensor | None]


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and variance as zyxc's norms spell them, so that they are computed once."""
    values = node_of(widened(x))
    mean = average(values, axes)
    centred = values - build.spread(mean, axes, x.shape)
    return wrap(mean), wrap(average(centred * centred, axes))


def _scale(variance: Tensor, eps: float) -> Tensor:
    return 1 / (widened(variance) + eps).sqrt()


def _input_gradient(g: Tensor, standard: Tensor, scale: Tensor, axes: Sequence[int]) -> Tensor:
    """From the gradient `g` of the standardized values."""
    along = (g * standard).mean(axes, keepdim=True)
    return (g - g.mean(axes, keepdim=True) - standard * along) * scale


def _gradients(
    wanted: Sequence[bool], of_input: Tensor, g: Tensor, standard: Tensor, shared: Sequence[int]
) -> _Gradients:
    """Those of the input, and of a weight and a bias that are the same along the `shared` axes."""
    found = of_input, *(each.sum(shared) if shared else each for each in (g * standard, g))
    return [each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True)]


@lowers(aten.native_layer_norm)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    mean, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    kept = (*mean.shape, *[1] * len(shape))
    statistics = (each.reshape(kept) for each in (mean, _scale(variance, eps)))
    return x.layer_norm(shape, weight, bias, eps), *statistics


@lowers(aten.native_layer_norm_backward)
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> _Gradients:
    g, standard = widened(gradient), (widened(x) - mean) * scale
    weighted = g if weight is None else g * weight
    of_input = _input_gradient(weighted, standard, scale, range(-len(shape), 0))
    return _gradients(wanted, of_input, g, standard, range(x.ndim - len(shape)))


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return widened(vector).reshape(x.shape[1], *[1] * (x.ndim - 2))


def _besides_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, x.shape[1] // groups))


@lowers(aten.native_group_norm)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    *_sizes, groups, eps = rest
    mean, variance = _moments(_grouped(x, groups), range(2, x.ndim + 1))
    return x.group_norm(groups, weight, bias, eps), mean, _scale(variance, eps)


@lowers(aten.native_group_norm_backward)
def _group_norm_backward(
    gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *rest: Any
) -> _Gradients:
    batch, _channels, _places, groups, wanted = rest
    mean, scale = (each.reshape(batch, groups, *[1] * (x.ndim - 1)) for each in (mean, scale))
    g, standard = widened(gradient), (_grouped(widened(x), groups) - mean) * scale
    weighted = _grouped(g if weight is None else g * _by_channel(weight, x), groups)
    of_input = _input_gradient(weighted, standard, scale, range(2, x.ndim + 1)).reshape(x.shape)
    return _gradients(wanted, of_input, g, standard.reshape(x.shape), _besides_channels(x))


@lowers(aten._native_batch_norm_legit_no_training)
def _batch_norm_by_running_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    nothing = widened(x).new_zeros(0)
    return x.batch_norm(running_mean, running_var, weight, bias, eps=eps), nothing, nothing


@lowers(aten._native_batch_norm_legit.no_stats)
def _batch_norm_by_batch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    mean, variance = _moments(x, _besides_channels(x))
    y = x.batch_norm(None, None, weight, bias, training, eps=eps)
    return y, mean, _scale(variance, eps)


@lowers(aten._native_batch_norm_legit_functional)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    running = running_mean, running_var
    if not training:
        results = _batch_norm_by_running_statistics(x, weight, bias, *running, momentum, eps)
        return *results, *running
    mean, variance = _moments(x, _besides_channels(x))
    count = math.prod(x.shape[axis] for axis in _besides_channels(x))
    moved = (
        widened(old) * (1 - momentum) + new * momentum
        for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True)
    )
    return *_batch_norm_by_batch(x, weight, bias, training, momentum, eps), *moved


@lowers(aten.native_batch_norm_backward)
def _batch_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    running_mean, running_var, mean, scale, training, eps, wanted = rest
    if not training:
        mean, scale = running_mean, _scale(running_var, eps)
    g, axes, scale = widened(gradient), _besides_channels(x), _by_channel(scale, x)
    standard = (widened(x) - _by_channel(mean, x)) * scale
    # The weight is constant over the axes of the statistics, so it can join the scale.
    scale = scale if weight is None else scale * _by_channel(weight, x)
    of_input = _input_gradient(g, standard, scale, axes) if training else g * scale
    return _gradients(wanted, of_input, g, standard, axes)


@lowers(aten._weight_norm_interface_backward)
def _weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    g, unit = widened(gradient), widened(direction) / norms
    others = [axis for axis in range(g.ndim) if axis != dim]
    along = (g * unit).sum(others, keepdim=True) if others else g * unit
    return (g - unit * along) * (length / norms), along
