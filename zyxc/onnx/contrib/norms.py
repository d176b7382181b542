"""Layer and RMS normalization, alone or after a sum."""

from zyxc.graph.dtypes import DType
from zyxc.onnx.contrib.signatures import contrib
from zyxc.onnx.ops.axes import normalized
from zyxc.onnx.ops.norms import layer_norm, rms_norm
from zyxc.tensor.tensor import Tensor

# ONNX Runtime writes these two in ONNX's own domain, in any opset.
contrib("LayerNormalization", domain="")(layer_norm)


@contrib("SimplifiedLayerNormalization", domain="")
def simplified_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
) -> tuple[Tensor, Tensor]:
    (axis,) = normalized([axis], x.ndim)
    squares = x.to(x.dtype.accumulator).square().mean(list(range(axis, x.ndim)), keepdim=True)
    result = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return result, (squares + epsilon).rsqrt().to(stash_type)


def wide_sum(first: Tensor, *others: Tensor | None) -> Tensor:
    return sum((x for x in others if x is not None), first.to(first.dtype.accumulator))


@contrib("SkipLayerNormalization")
def skip_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = wide_sum(x, bias, skip)
    result, mean, inverse_deviation = layer_norm(total, gamma, beta, epsilon=epsilon)
    return result.to(x.dtype), mean, inverse_deviation, total.to(x.dtype)


@contrib("SkipSimplifiedLayerNormalization")
def skip_simplified_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = wide_sum(x, bias, skip)
    result, inverse_root = simplified_norm(total, gamma, epsilon=epsilon)
    return result, inverse_root.zeros_like(), inverse_root, total.to(x.dtype)
