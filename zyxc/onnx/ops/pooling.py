"""Pooling over any number of spatial axes."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from zyxc.graph.sizes.symbols import symbols_in
from zyxc.onnx.ops.windows import Axis, Windows
from zyxc.onnx.table import op
from zyxc.onnx.values import as_tensor
from zyxc.tensor.functional.sliding import Slide, windows_of
from zyxc.tensor.handle import node_of, value_of, wrap
from zyxc.tensor.tensor import Tensor


def _windows(x: Tensor, slides: Sequence[Slide], fill: float) -> tuple[Tensor, list[int]]:
    """The windows, and the axes that run through each."""
    return wrap(windows_of(node_of(x), slides, fill)), list(range(-len(slides), 0))


@op("MaxPool", passes_to=Windows)
def max_pool(
    x: Tensor, *, storage_order: Literal[0, 1] = 0, output_count: int, **attributes: Any
) -> Tensor | tuple[Tensor, Tensor]:
    slides = Windows(**attributes).slides(x.shape[2:])
    windows, taps = _windows(x, slides, x.dtype.bounds[0])
    peaks = windows.amax(taps)
    if output_count == 1:
        return peaks
    numbers, nowhere = Tensor.arange(x.numel()), x.numel()
    places, _ = _windows(numbers.reshape(x.shape), slides, nowhere)
    has_won = windows.eq(windows.amax(taps, keepdim=True)) | windows.isnan()
    winners = Tensor.where(has_won, places, nowhere).amin(taps)
    if storage_order:
        by_column = numbers.reshape(*x.shape[:2], *x.shape[:1:-1])
        winners = by_column.permute(0, 1, *range(x.ndim - 1, 1, -1)).take(winners)
    return peaks, winners


def _disputed_divisor(attributes: Mapping[str, Any], inputs: object) -> str | None:
    """For a dilated window that overhangs, ONNX and ONNX Runtime count different taps."""
    is_dilated = max(attributes.get("dilations") or [1]) > 1
    is_disputed = is_dilated and attributes.get("ceil_mode") and attributes.get("count_include_pad")
    return "dilations, ceil_mode and count_include_pad together" if is_disputed else None


@op("AveragePool", objection=_disputed_divisor, passes_to=Windows)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    placing = Windows(**attributes)
    axes, slides = placing.axes(x.shape[2:]), placing.slides(x.shape[2:])
    windows, taps = _windows(x.to(x.dtype.accumulator), slides, 0)
    counts = [_tap_counts(*each, count_include_pad) for each in zip(axes, slides, strict=True)]
    divisors = functools.reduce(lambda outer, inner: outer.unsqueeze(-1) * inner, counts)
    return (windows.sum(taps) / divisors.to(windows.dtype)).to(x.dtype)


def _tap_counts(axis: Axis, slide: Slide, counts_padding: int) -> Tensor:
    """How many taps of each window count. Those that overhang the padding never do."""
    first = -axis.before if counts_padding else 0
    end = axis.length + axis.after if counts_padding else axis.length
    starts = Tensor.arange(slide.windows).unsqueeze(1) * axis.stride - axis.before
    places = starts + Tensor.arange(axis.taps) * axis.dilation
    counts = ((places >= first) & (places < end)).sum(1)
    return counts if symbols_in([*axis]) else as_tensor(value_of(counts))


@op("LpPool", passes_to=Windows)
def norm_pool(x: Tensor, *, p: int = 2, **attributes: Any) -> Tensor:
    windows, taps = _windows(x, Windows(**attributes).slides(x.shape[2:]), 0)
    return windows.norm(p, taps)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@op("GlobalLpPool")
def global_norm_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return x.norm(p, list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x.abs()


@op("MaxUnpool", passes_to=Windows)
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: list[int] | None = None, **attributes: Any
) -> Tensor:
    axes = Windows(**attributes).axes(x.shape[2:])
    sizes = [(a.length - 1) * a.stride + a.taps - a.before - a.after for a in axes]
    shape = output_shape or [*x.shape[:2], *sizes]
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).reshape(shape)
