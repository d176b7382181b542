"""Normalization. ONNX defines some of these by a difference of squares, which would cancel."""

from typing import Literal

from zyxc.graph.dtypes import DType
from zyxc.onnx.ops.axes import along, normalized
from zyxc.onnx.table import op
from zyxc.tensor.promotion import promote_types
from zyxc.tensor.tensor import Tensor


def _moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, keepdim=True)
    return mean, (x - mean).square().mean(axes, keepdim=True)


def _stashed(x: Tensor, stash_type: DType) -> Tensor:
    return x.to(promote_types(x.dtype, stash_type))


@op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
) -> tuple[Tensor, Tensor, Tensor]:
    (axis,) = normalized([axis], x.ndim)
    wide = _stashed(x, stash_type)
    result = wide.layer_norm(x.shape[axis:], eps=epsilon) * scale
    result = result if bias is None else result + bias
    mean, variance = _moments(wide, list(range(axis, x.ndim)))
    return result.to(x.dtype), mean.to(stash_type), (variance + epsilon).rsqrt().to(stash_type)


@op("RMSNormalization")
def rms_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
) -> Tensor:
    (axis,) = normalized([axis], x.ndim)
    return (_stashed(x, stash_type).rms_norm(x.shape[axis:], eps=epsilon) * scale).to(scale.dtype)


@op("GroupNormalization", since=18)
def group_norm_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    scale, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in (scale, bias))
    return x.group_norm(num_groups, scale, bias, epsilon)


@op("GroupNormalization", since=21)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
) -> Tensor:
    wide = _stashed(x, stash_type)
    result = wide.group_norm(num_groups, scale.to(wide.dtype), bias.to(wide.dtype), epsilon)
    return result.to(x.dtype)


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return x.group_norm(x.shape[1], scale, bias, epsilon)


@op("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
    output_count: int,
) -> Tensor | tuple[Tensor, ...]:
    """Before opset 14, asking for the running statistics is what selects training."""
    wide = x.to(x.dtype.accumulator).reshape(x.shape if x.ndim > 1 else (-1, 1))
    if not training_mode and output_count == 1:
        statistics = (each.to(wide.dtype) for each in (mean, variance, scale, bias))
        old_mean, old_variance, gain, shift = statistics
        result = wide.batch_norm(old_mean, old_variance, gain, shift, eps=epsilon)
        return result.reshape(x.shape).to(x.dtype)
    seen_mean, seen_variance = _moments(wide, [0, *range(2, wide.ndim)])
    standard = (wide - seen_mean) * (seen_variance + epsilon).rsqrt()
    result = standard * along(scale, 1, wide.ndim) + along(bias, 1, wide.ndim)
    running = (
        (old * momentum + new.flatten() * (1 - momentum)).to(old.dtype)
        for old, new in ((mean, seen_mean), (variance, seen_variance))
    )
    return result.reshape(x.shape).to(x.dtype), *running


@op("MeanVarianceNormalization")
def standardize(x: Tensor, *, axes: list[int] | None = None, epsilon: float = 1e-9) -> Tensor:
    wide = x.to(x.dtype.accumulator)
    mean, variance = _moments(wide, [0, 2, 3] if axes is None else axes)
    return ((wide - mean) / (variance.sqrt() + epsilon)).to(x.dtype)


@op("LpNormalization")
def normalize(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    length = x.norm(p, axis, keepdim=True)
    return x / Tensor.where(length.eq(0), 1, length)


@op("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = x.to(x.dtype.accumulator)
    squares = wide.square().movedim(1, -1).pad(((size - 1) // 2, size // 2))
    sums = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    return (wide / (sums * (alpha / size) + bias).pow(beta)).to(x.dtype)
