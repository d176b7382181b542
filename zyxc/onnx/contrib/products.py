"""Products with an activation, a transpose or a quantization fused into them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from zyxc.graph.dtypes import DType
from zyxc.onnx.contrib.signatures import contrib
from zyxc.onnx.ops import OPERATORS
from zyxc.onnx.ops.convolution import convolve, too_many_axes
from zyxc.onnx.ops.products import gemm
from zyxc.onnx.ops.quantization import dequantize, integer_matmul, quantize
from zyxc.onnx.ops.windows import Windows
from zyxc.onnx.table import Foreseen
from zyxc.tensor.tensor import Tensor

_Activation = Literal[
    "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid",
    "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
]  # fmt: skip

contrib("QuantizeLinear")(quantize)
contrib("DequantizeLinear")(dequantize)


def _settings_of(activation: str) -> list[str]:
    """Its parameters after the operand, in the order in which FusedConv lists their values."""
    return [name for entry in OPERATORS.get(activation, [])[-1:] for name in entry.hints][1:]


def _odd_settings(attributes: Mapping[str, Any], inputs: Sequence[Foreseen]) -> str | None:
    activation = attributes.get("activation", "")
    names, values = _settings_of(activation), attributes.get("activation_params")
    given = [name for name in ("alpha", "beta", "gamma") if f"activation_{name}" in attributes]
    if set(given) <= set(names) and (values is None or len(values) == len(names)):
        return too_many_axes(attributes, inputs)
    return f"{given or values} as the settings of {activation or 'no activation'}"


def _activated(x: Tensor, activation: str | None, settings: Mapping[str, float | None]) -> Tensor:
    given = {name: value for name, value in settings.items() if value is not None}
    return OPERATORS[activation][-1].function(x, **given) if activation else x


@contrib("FusedGemm", objection=_odd_settings, passes_to=gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: _Activation | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    settings = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(gemm(a, b, c, **attributes), activation, settings)


@contrib("FusedConv", objection=_odd_settings, passes_to=Windows)
def fused_convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: _Activation | None = None,
    activation_params: list[float] | None = None,
    group: int = 1,
    **attributes: Any,
) -> Tensor:
    result = convolve(x, weight, bias, group=group, **attributes)
    settings = dict(zip(_settings_of(activation or ""), activation_params or [], strict=False))
    return _activated(result if skip is None else result + skip, activation, settings)


@contrib("FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, rows_lead: int, is_transposed: int) -> Tensor:
        x = x.movedim(0, -2) if rows_lead else x
        return x.mT if is_transposed and x.ndim > 1 else x

    a, b = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    if alpha == 1:
        return a @ b
    wide = a.dtype.accumulator  # The product alone may overflow F16.
    return (a.to(wide) @ b.to(wide) * alpha).to(a.dtype)


@contrib("MatMulIntegerToFloat")
def scaled_integer_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = integer_matmul(a, b, None if a_zero is None else a_zero.reshape(()), b_zero)
    result = sums.float() * (a_scale.float() * b_scale.float())
    return (result if bias is None else result + bias).to(a_scale.dtype)


@contrib("DynamicQuantizeMatMul")
def dynamically_quantized_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    low, high = a.amin().clamp(max=0), a.amax().clamp(min=0)
    scale = Tensor.where(high.eq(low), 1, (high - low) / 255)
    zero = quantize(-low, scale, output_dtype=DType.U8)
    return scaled_integer_matmul(quantize(a, scale, zero), b, scale, b_scale, zero, b_zero, bias)
