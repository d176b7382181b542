"""Activations that take attributes, softmax and dropout."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from zyxc.graph.dtypes import DType
from zyxc.onnx.ops.axes import along, normalized
from zyxc.onnx.reading.refusals import UnsupportedError
from zyxc.onnx.table import Foreseen, op
from zyxc.tensor.handle import with_gradient
from zyxc.tensor.tensor import Tensor

_LARGEST_F16 = 65504


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.leaky_relu(alpha)


@op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return Tensor.where(x < 0, x * slope, x)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return Tensor.where(x > alpha, x, 0)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.elu(alpha)


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.celu(alpha)


@op("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return x.elu(alpha) * gamma


@op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return x.gelu(approximate)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@op("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return Tensor.where(x < -lambd, x + bias, Tensor.where(x > lambd, x - bias, 0)).to(x.dtype)


def _softmax(x: Tensor, axis: int) -> Tensor:
    # ONNX defines it step by step in the input's type, but a long row's sum would overflow F16.
    if x.dtype is not DType.F16 or not 0 < x.shape[axis] <= _LARGEST_F16:
        return x.softmax(axis)
    powers = (x - x.detach().amax(axis, keepdim=True)).exp()
    return powers / powers.sum(axis, keepdim=True)


def log_softmax_over(x: Tensor, axes: list[int] | None = None) -> Tensor:
    """ONNX wants a logarithm near zero to its full precision, so the largest power stays apart."""

    def rule(g: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return [g - y.exp() * g.sum(axes, keepdim=True)]

    if not x.numel():
        return x
    axes, wide = normalized(axes or None, x.ndim), x.to(x.dtype.accumulator)
    shifted = wide - wide.amax(axes, keepdim=True)
    is_peak = shifted.eq(0)
    others = Tensor.where(is_peak, 0, shifted.exp()).sum(axes, keepdim=True)
    ties = is_peak.to(wide.dtype).sum(axes, keepdim=True) - 1
    return with_gradient(shifted - (others + ties).log1p(), [wide], rule).to(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = along(Tensor.arange(x.shape[axis]), axis, x.ndim)
    return places.eq(x.argmax(axis, keepdim=True)).to(x.dtype)


def _enter_softmax(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @op(name)
    def over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        (axis,) = normalized([axis], x.ndim)
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return function(rows, axis).reshape(x.shape)

    @op(name, since=13)
    def over_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, axis)


_enter_softmax("Softmax", _softmax)
_enter_softmax("LogSoftmax", lambda x, axis: log_softmax_over(x, [axis]))
_enter_softmax("Hardmax", _hardmax)


def _seeded_draw(attributes: Mapping[str, Any], inputs: Sequence[Foreseen]) -> str | None:
    """Exporters leave a seed on a dropout that is switched off, where it does no harm."""
    _, ratio, is_training, *_ = *inputs, None, None
    drops = _is_surely_nonzero(is_training) and (ratio is None or _is_surely_nonzero(ratio))
    return "a seed, in training" if drops and "seed" in attributes else None


def _is_surely_nonzero(value: Foreseen) -> bool:
    return isinstance(value, np.ndarray) and bool(value.any())


@op("Dropout", folds=False, objection=_seeded_draw)
def dropout(
    x: Tensor,
    ratio: float | None = None,
    is_training: bool | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    ratio = 0.5 if ratio is None else ratio
    if not (is_training and ratio):
        return x, Tensor.ones(x.shape, dtype=DType.Bool)
    if seed is not None:
        raise UnsupportedError("zyxc does not support its seed; drop it, and use zyxc.manual_seed")
    is_kept = Tensor.rand(x.shape) >= ratio
    return x * is_kept / (1 - ratio), is_kept
