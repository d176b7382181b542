"""Ops on quantized integers."""

from typing import Any

from zyxc.graph.dtypes import DType
from zyxc.onnx.ops.axes import along
from zyxc.onnx.ops.convolution import convolve, too_many_axes
from zyxc.onnx.ops.windows import Windows
from zyxc.onnx.table import op
from zyxc.tensor.tensor import Tensor


def _spread(setting: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, which is one for all of `x`, for each slice or for each block."""
    if setting.numel() == 1:
        return setting.reshape(())
    if block_size:
        return setting.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return along(setting, axis, x.ndim) if setting.ndim == 1 else setting


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    wide = x.to(DType.I32)
    return wide if zero is None else wide - _spread(zero, x, axis, block_size).to(DType.I32)


def _saturated(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    whole = steps.to(steps.dtype.accumulator).round()
    return (whole if zero is None else whole + zero).clamp(*dtype.bounds).to(dtype)


@op("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Tensor:
    working = precision or (scale.dtype if scale.dtype.is_float else DType.F64)
    steps = x.to(working) / _spread(scale, x, axis, block_size).to(working)
    if zero is None:
        return _saturated(steps, None, output_dtype or DType.U8)
    return _saturated(steps, _spread(zero, x, axis, block_size), zero.dtype)


@op("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    steps = _centred(x, zero, axis, block_size).to(scale.dtype.accumulator)
    return (steps * _spread(scale, x, axis, block_size)).to(output_dtype or scale.dtype)


@op("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """The bytes are multiplied as they are, and the zero points accounted for afterwards."""
    if min(a.ndim, b.ndim) < 2:
        return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)
    # Dot-product instructions take an unsigned byte and a signed one.
    left, left_zero = _as_bytes(a, a_zero, -2, DType.U8)
    right, right_zero = _as_bytes(b, b_zero, -1, DType.I8)
    rows = (left - left_zero).sum(-1, keepdim=True, dtype=DType.I32)
    columns = right.sum(-2, keepdim=True, dtype=DType.I32)
    return left @ right - left_zero * columns - rows * right_zero


def _as_bytes(x: Tensor, zero: Tensor | None, axis: int, dtype: DType) -> tuple[Tensor, Tensor]:
    """Values and zero point, both shifted into the range of `dtype` and then widened."""
    shift = dtype.bounds[0] - x.dtype.bounds[0]
    values = (x.to(DType.I32) + shift).to(dtype) if shift else x
    point = x.new_zeros(()) if zero is None else _spread(zero, x, axis)
    return values.to(DType.I32), point.to(DType.I32) + shift


@op("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero)
    factor = _spread(a_scale, a, -2).float() * _spread(b_scale, b, -1).float()
    steps = sums.float() * (factor / _spread(scale, sums, -2).float())
    return _saturated(steps, _spread(zero, sums, -2), zero.dtype)


@op("ConvInteger", objection=too_many_axes, passes_to=Windows)
def integer_convolve(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    **attributes: Any,
) -> Tensor:
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    return convolve(x, weight, group=group, **attributes)


@op("QLinearConv", objection=too_many_axes, passes_to=Windows)
def quantized_convolve(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    **attributes: Any,
) -> Tensor:
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    sums = convolve(x, weight, bias, group=group, **attributes)
    factor = x_scale * _spread(weight_scale, sums, 1) / scale
    return _saturated(sums.float() * factor, zero, zero.dtype)
