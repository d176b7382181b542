"""Reading images between their pixels, at places that are themselves tensors."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from zyxc.graph.dtypes import DType
from zyxc.onnx.ops.axes import along
from zyxc.onnx.ops.resize import cubic_weights
from zyxc.onnx.ops.windows import Windows
from zyxc.onnx.table import op
from zyxc.onnx.values import as_array
from zyxc.tensor.tensor import Tensor

_Mode: TypeAlias = Literal["nearest", "linear", "bilinear", "cubic", "bicubic"]
_Padding: TypeAlias = Literal["zeros", "border", "reflection"]


class _Tap(NamedTuple):
    place: Tensor  # a whole number along one axis, as a float
    weight: Tensor


def _taps(place: Tensor, mode: _Mode) -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(place.round(), place.ones_like())]
    below = place.floor()
    past = place - below
    if mode.endswith("linear"):
        return [_Tap(below, 1 - past), _Tap(below + 1, past)]
    weights = [
        cubic_weights(abs(past - offset), -0.75)[offset in (-1, 2)] for offset in range(-1, 3)
    ]
    return [_Tap(below + offset, weight) for offset, weight in enumerate(weights, -1)]


def _sampled(images: Tensor, taps: Sequence[Sequence[_Tap]]) -> Tensor:
    """(samples, channels, *points), from each axis' taps (samples, *points). Outside is zero."""
    pixels, terms = images.flatten(2), []
    for corner in itertools.product(*taps):
        number, is_inside = Tensor.zeros((), dtype=DType.I64), Tensor.ones((), dtype=DType.Bool)
        for tap, size in zip(corner, images.shape[2:], strict=True):
            fits = (tap.place >= 0) & (tap.place < size)
            number = number * size + Tensor.where(fits, tap.place, 0).to(DType.I64)
            is_inside = is_inside & fits
        wanted = number.flatten(1).unsqueeze(1).expand(*pixels.shape[:2], -1)
        values = pixels.gather(2, wanted).unflatten(2, number.shape[1:])
        weight = functools.reduce(Tensor.mul, (tap.weight for tap in corner))
        terms.append(Tensor.where(is_inside.unsqueeze(1), values * weight.unsqueeze(1), 0))
    return functools.reduce(Tensor.add, terms)


def _brought_inside(place: Tensor, size: int, padding: _Padding, align_corners: int) -> Tensor:
    if padding == "reflection" and size > 1:
        edge, width = (0, size - 1) if align_corners else (-0.5, size)
        place = edge + width - abs((place - edge) % (2 * width) - width)
    return place if padding == "zeros" else place.clamp(0, size - 1)


@op("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: _Mode = "linear",
    padding_mode: _Padding = "zeros",
) -> Tensor:
    taps = []
    # The grid lists its coordinates from the last axis to the first.
    shares = grid.to(grid.dtype.accumulator).unbind(-1)[::-1]
    for share, size in zip(shares, x.shape[2:], strict=True):
        place = (share + 1) / 2 * (size - 1) if align_corners else ((share + 1) * size - 1) / 2
        inside = functools.partial(
            _brought_inside, size=size, padding=padding_mode, align_corners=align_corners
        )
        if mode.endswith("cubic"):
            taps.append([_Tap(inside(tap.place), tap.weight) for tap in _taps(place, mode)])
        else:
            taps.append(_taps(inside(place), mode))
    return _sampled(x, taps).to(x.dtype)


@op("DeformConv", passes_to=Windows)
def deformable_convolve(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Tensor:
    kernel, points, rank = weight.shape[2:], offsets.shape[2:], x.ndim - 2
    images = x.reshape(len(x) * offset_group, -1, *x.shape[2:])
    shifts = offsets.to(x.dtype.accumulator).reshape(len(images), *kernel, rank, *points)
    taps = []
    for at, axis in enumerate(Windows(**attributes).axes(x.shape[2:], kernel)):
        within = along(Tensor.arange(axis.taps) * axis.dilation, at, 2 * rank)
        starts = along(Tensor.arange(points[at]) * axis.stride - axis.before, rank + at, 2 * rank)
        taps.append(_taps(shifts.select(1 + rank, at) + (starts + within), "linear"))
    samples = _sampled(images, taps).to(x.dtype)
    if mask is not None:
        samples = samples * mask.reshape(len(images), 1, *kernel, *points)
    columns = samples.reshape(len(x), group, -1, math.prod(points))
    filters = weight.reshape(group, len(weight) // group, -1)
    result = (filters @ columns).reshape(len(x), -1, *points)
    return result if bias is None else result + along(bias, 1, x.ndim)


@op("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    regions: Tensor,
    owners: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if not len(regions):
        return x.new_zeros(0, x.shape[1], output_height, output_width)
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = regions.to(x.dtype.accumulator) * spatial_scale - 0.5 * is_centred
    left, top, right, bottom = corners.unbind(1)
    height, width = bottom - top, right - left
    if not is_centred:
        height, width = height.clamp(min=1), width.clamp(min=1)
    rows = _bin_taps(top, height, output_height, x.shape[2], sampling_ratio)
    columns = _bin_taps(left, width, output_width, x.shape[3], sampling_ratio)
    taps = [
        [_Tap(*(each[:, :, :, None, None] for each in tap)) for tap in rows],
        [_Tap(*(each[:, None, None] for each in tap)) for tap in columns],
    ]
    return _sampled(x.index_select(0, owners), taps).sum((3, 5)).to(x.dtype)


@op("RoiAlign", since=10, passes_to=roi_align)
def roi_align_uncentred(x: Tensor, regions: Tensor, owners: Tensor, **attributes: Any) -> Tensor:
    attributes["coordinate_transformation_mode"] = "output_half_pixel"
    return roi_align(x, regions, owners, **attributes)


def _bin_taps(start: Tensor, extent: Tensor, bins: int, size: int, ratio: int) -> list[_Tap]:
    """(regions, bins, points) along one axis, weighted so that a bin's points sum to its mean."""
    start, width = start[:, None, None], extent[:, None, None] / bins
    count = width.full_like(ratio) if ratio > 0 else width.ceil()
    points = Tensor.arange(ratio if ratio > 0 else max(1, int(as_array(count).max())))
    share = 1 / count.clamp(min=1)
    place = start + (Tensor.arange(bins)[:, None] + (points + 0.5) * share) * width
    weight = share * ((points < count) & (place >= -1) & (place <= size))
    return [
        _Tap(tap.place, tap.weight * weight) for tap in _taps(place.clamp(0, size - 1), "linear")
    ]
