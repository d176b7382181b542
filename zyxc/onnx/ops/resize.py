"""Resize, one axis at a time. The places and weights of the taps are worked out while tracing."""

import functools
import itertools
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from zyxc.errors import ShapeError
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.sizes.symbols import Size, exact_quotient
from zyxc.onnx.ops.axes import along, like, normalized
from zyxc.onnx.table import op
from zyxc.tensor.tensor import Tensor

_Mapping: TypeAlias = Literal[
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]
_Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]


class _Stretch(NamedTuple):
    """What becomes of one axis."""

    axis: int
    length: int
    size: int
    scale: float
    start: float  # of the region, as a share of the axis
    end: float

    def fixed(self) -> "_Stretch":
        return self._replace(length=int(self.length), size=int(self.size), scale=float(self.scale))

    def sources(self, mapping: _Mapping) -> Array:
        """Where in the input each output lies."""
        at, last = np.arange(self.size, dtype=np.float64), self.length - 1
        match mapping:
            case "asymmetric":
                return at / self.scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / self.scale
            case "align_corners":
                return at * last / max(1, self.size - 1)
            case "tf_crop_and_resize":
                shares = at / (self.size - 1) if self.size > 1 else at + 0.5
                return (self.start + shares * (self.end - self.start)) * last
            case "pytorch_half_pixel" if self.size == 1:
                return at
        margin = (self.length - self.size / self.scale) / 2 if mapping.endswith("symmetric") else 0
        return margin + (at + 0.5) / self.scale - 0.5


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: _Mapping = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: _Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: _Rounding = "round_prefer_floor",
) -> Tensor:
    is_cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    stretches = _stretches(
        x, axes, roi if is_cropping else None, scales, sizes, keep_aspect_ratio_policy
    )
    working = x.dtype.accumulator if x.dtype.is_float else DType.F64
    result, is_outside = x if mode == "nearest" else x.to(working), []
    for stretch in stretches:
        if isinstance(stretch.length, Size) and _repeats(
            stretch, coordinate_transformation_mode, mode, nearest_mode
        ):
            result = result.repeat_interleave(int(stretch.scale), stretch.axis)
            continue
        stretch = stretch.fixed()
        sources = stretch.sources(coordinate_transformation_mode)
        if np.array_equal(sources, np.arange(stretch.length)):
            continue
        if mode == "nearest":
            result = _nearest(result, stretch, sources, nearest_mode)
        else:
            cubic_a = cubic_coeff_a if mode == "cubic" else None
            narrowing = min(1, stretch.scale) if antialias else 1
            result = _blended(result, stretch, sources, cubic_a, narrowing, bool(exclude_outside))
        if is_cropping:
            outside = (sources < 0) | (sources > stretch.length - 1)
            is_outside.append(along(outside, stretch.axis, x.ndim))
    for mask in is_outside:
        result = Tensor.where(mask, result.new_full((), extrapolation_value), result)
    if result.dtype.is_float and not x.dtype.is_float:
        result = result.round().clamp(*x.dtype.bounds)
    return result.to(x.dtype)


@op("Upsample")
def upsample(x: Tensor, scales: Array, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    mapping: _Mapping = "asymmetric"
    factors = np.asarray(scales)
    return resize(
        x, None, factors, mode=mode, coordinate_transformation_mode=mapping, nearest_mode="floor"
    )


def _stretches(
    x: Tensor,
    axes: list[int] | None,
    roi: Array | None,
    scales: Array | None,
    sizes: list[int] | None,
    policy: _Policy,
) -> list[_Stretch]:
    axes = normalized(axes, x.ndim)
    lengths = [x.shape[axis] for axis in axes]
    if sizes:
        pairs = zip(sizes, lengths, strict=True)
        factors = list(itertools.starmap(_ratio, pairs))
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(axes)
            sizes = [math.floor(factors[0] * int(length) + 0.5) for length in lengths]
    elif scales is not None and scales.size:
        factors = scales.tolist()
        sizes = list(itertools.starmap(_scaled, zip(lengths, factors, strict=True)))
    else:
        raise ShapeError("it needs either scales or sizes")
    whole = [[0] * len(axes), [1] * len(axes)]
    starts, ends = roi.reshape(2, -1).tolist() if roi is not None and roi.size else whole
    return [_Stretch(*row) for row in zip(axes, lengths, sizes, factors, starts, ends, strict=True)]


def _ratio(size: int, length: int) -> float:
    whole = 1 if size == length else exact_quotient(size, length)  # 0 to 0 too
    return whole if type(whole) is int else int(size) / int(length)


def _scaled(length: int, factor: float) -> int:
    if isinstance(length, Size) and factor % 1 == 0:
        return length * int(factor)
    # In single precision, as the scales are: 10 elements times 0.7 make 7.
    return int(np.float32(factor * int(length)))


def _repeats(stretch: _Stretch, mapping: _Mapping, mode: str, rounding: _Rounding) -> bool:
    """Whether each element is only repeated `scale` times, however long the axis is."""
    times = int(stretch.scale)
    if not times or times != stretch.scale or stretch.size != stretch.length * times:
        return False
    if times == 1:
        return not mapping.startswith("tf_")
    sample = stretch._replace(length=3, size=3 * times)
    is_periodic = mode == "nearest" and mapping not in ("align_corners", "tf_crop_and_resize")
    places = _rounded(sample.sources(mapping), rounding)
    return is_periodic and np.array_equal(places, np.arange(3).repeat(times))


def _rounded(sources: Array, rounding: _Rounding) -> Any:
    # A source that should be whole or half may miss by the rounding error of the scale.
    sources = (sources + 1).astype(np.float32) - 1
    return {
        "round_prefer_floor": np.ceil(sources - 0.5),
        "round_prefer_ceil": np.floor(sources + 0.5),
        "floor": np.floor(sources),
        "ceil": np.ceil(sources),
    }[rounding]


def _nearest(x: Tensor, stretch: _Stretch, sources: Array, rounding: _Rounding) -> Tensor:
    places = _rounded(sources, rounding).clip(0, stretch.length - 1).astype(np.int64)
    repeats = stretch.size // stretch.length
    if np.array_equal(places, np.arange(stretch.length).repeat(repeats)):
        return x.repeat_interleave(repeats, stretch.axis)  # a view, where indices would be read
    return x.index_select(stretch.axis, places)


def _blended(
    x: Tensor,
    stretch: _Stretch,
    sources: Array,
    cubic_a: float | None,
    narrowing: float,
    skips_outside: bool,
) -> Tensor:
    """Linear or cubic interpolation. The filter is widened by `1 / narrowing`."""
    reach = math.ceil((1 if cubic_a is None else 2) / narrowing)
    places = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(places - sources) * narrowing
    if cubic_a is None:
        weights = (1 - distances).clip(min=0)
    else:
        near, far = cubic_weights(distances, cubic_a)
        weights = np.select([distances <= 1, distances < 2], [near, far])
    inside = places.clip(0, stretch.length - 1)
    if skips_outside:
        weights *= places == inside
    totals = weights.sum(0)
    weights /= np.where(totals, totals, 1)
    terms = (
        x.index_select(stretch.axis, place) * along(like(weight, x), stretch.axis, x.ndim)
        for place, weight in zip(inside, weights, strict=True)
    )
    return functools.reduce(Tensor.add, terms)


def cubic_weights(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' cubic filter at a distance of up to one, and at one between one and two."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a
