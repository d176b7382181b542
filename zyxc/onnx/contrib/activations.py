"""GELU and its approximations."""

from zyxc.onnx.contrib.signatures import contrib
from zyxc.tensor.tensor import Tensor


@contrib("Gelu")
def gelu(x: Tensor) -> Tensor:
    return x.gelu()


@contrib("BiasGelu")
def biased_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).gelu()


@contrib("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return (x if bias is None else x + bias).gelu("tanh")


@contrib("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x.silu() if alpha == 1 else x * (x * alpha).sigmoid()
