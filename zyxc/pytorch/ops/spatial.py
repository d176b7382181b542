"""Convolution and pooling."""

from collections.abc import Callable, Sequence
from typing import Any

from zyxc.pytorch.ops.table import aten, lowers, pulled_back, widened
from zyxc.tensor.tensor import Tensor


def _per_axis(option: Any) -> Any:
    """In ATen, a list of one number stands for that number on every axis."""
    return option[0] if isinstance(option, Sequence) and len(option) == 1 else option


@lowers(aten.convolution)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, is_transposed, output_padding, groups = map(_per_axis, options)
    rank = weight.ndim - 2
    if is_transposed:
        transposed = (x.conv_transpose1d, x.conv_transpose2d, x.conv_transpose3d)[rank - 1]
        return transposed(weight, bias, stride, padding, output_padding, groups, dilation)
    return (x.conv1d, x.conv2d, x.conv3d)[rank - 1](weight, bias, stride, padding, dilation, groups)


@lowers(aten.convolution_backward)
def _convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> list[Tensor | None]:
    *options, wanted = rest
    found = pulled_back(gradient, lambda x, w: _convolution(x, w, None, *options), x, weight)
    found.append(widened(gradient).sum([0, *range(2, gradient.ndim)]))
    return [each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True)]


def _enter_pooling(name: str, pool: Callable[..., Any], rank: int) -> None:
    has_indices = "max" in name

    def pooled(x: Tensor, *options: Any) -> Any:
        wanted = {"return_indices": True} if has_indices else {}
        return pool(x, *map(_per_axis, options), **wanted)

    def gradient_of(gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
        options = list(map(_per_axis, rest[:-1] if has_indices else rest))
        # An adaptive pool's backward has no options, since the gradient shows the size.
        options = options or [gradient.shape[-rank:]]
        return pulled_back(gradient, lambda x: pool(x, *options), x)[0]

    lowers(getattr(aten, name))(pooled)
    lowers(getattr(aten, f"{name}_backward"))(gradient_of)


_enter_pooling("avg_pool2d", Tensor.avg_pool2d, 2)
_enter_pooling("avg_pool3d", Tensor.avg_pool3d, 3)
_enter_pooling("_adaptive_avg_pool2d", Tensor.adaptive_avg_pool2d, 2)
_enter_pooling("_adaptive_avg_pool3d", Tensor.adaptive_avg_pool3d, 3)
_enter_pooling("max_pool2d_with_indices", Tensor.max_pool2d, 2)
_enter_pooling("max_pool3d_with_indices", Tensor.max_pool3d, 3)
_enter_pooling("adaptive_max_pool2d", Tensor.adaptive_max_pool2d, 2)
_enter_pooling("adaptive_max_pool3d", Tensor.adaptive_max_pool3d, 3)
