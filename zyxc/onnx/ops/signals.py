"""Fourier transforms, on the host. A last axis holds the real and the imaginary parts."""

import numpy as np

from zyxc.graph import build
from zyxc.graph.dtypes import Array, DType
from zyxc.onnx.ops.axes import normalized, padded
from zyxc.onnx.table import op
from zyxc.onnx.values import Value, constant
from zyxc.tensor.handle import node_of, with_gradient, wrap
from zyxc.tensor.tensor import Tensor


def _complex_transform(x: Tensor, is_inverse: bool) -> Tensor:
    def rule(g: Tensor, *_: Tensor) -> list[Tensor]:
        opposite = _complex_transform(g, not is_inverse)
        return [opposite / g.shape[-2] if is_inverse else opposite * g.shape[-2]]

    result = build.call("ifft" if is_inverse else "fft", [node_of(x)], x.shape, x.dtype)
    return with_gradient(wrap(result), [x], rule)


def _transformed(signal: Tensor, length: int, is_inverse: bool, is_onesided: bool) -> Tensor:
    """The transform of (..., samples, 1 or 2), cut or padded with zeros to `length` samples."""
    half, is_mirrored = length // 2 + 1, is_inverse and is_onesided
    *_, samples, parts = signal.shape
    margins = [(0, (half if is_mirrored else length) - samples), (0, 2 - parts)]
    x = padded(signal.to(signal.dtype.accumulator), margins)
    if is_mirrored:
        conjugates = x[..., 1 : length - half + 1, :] * Tensor([1, -1], x.dtype)
        x = Tensor.cat([x, conjugates.flip(-2)], -2)
    result = _complex_transform(x, is_inverse).to(signal.dtype)
    if is_mirrored:
        return result[..., :1]
    return result[..., :half, :] if is_onesided else result


@op("DFT", since=20)
def fourier(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    (axis,) = normalized([-2 if axis is None else axis], x.ndim)
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    result = _transformed(x.movedim(axis, -2), length, bool(inverse), bool(onesided))
    return result.movedim(-2, axis)


@op("DFT", since=17)
def fourier_by_attribute(
    x: Tensor, length: int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return fourier(x, length, axis, inverse=inverse, onesided=onesided)


@op("STFT")
def short_time_fourier(
    signal: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = signal.unsqueeze(2) if signal.ndim == 2 else signal
    length = length or (signal.shape[1] if window is None else len(window))
    frames = signal.unfold(1, length, step)
    frames = frames if window is None else frames * window
    return _transformed(frames.transpose(-1, -2), length, False, bool(onesided))


@op("MelWeightMatrix")
def mel_weights(
    bands: int,
    length: int,
    rate: int,
    lowest: float,
    highest: float,
    *,
    output_datatype: DType = DType.F32,
) -> Value:
    """A triangle for each band, between the bins of its neighbours' centres."""
    low, high = np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** np.linspace(low, high, bands + 2, endpoint=False) - 1)
    edges: Array = (length + 1) * hertz // rate
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    widths = np.where(bins < centre, centre - left, right - centre).clip(min=1)
    weights = (1 - np.abs(bins - centre) / widths).clip(min=0)
    return constant(weights.astype(output_datatype.numpy))
