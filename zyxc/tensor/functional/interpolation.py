"""Resizing the spatial axes, one axis at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import exact_quotient, is_zero, maximum, same, symbols_in, value_of
from zyxc.tensor.axes import Ints
from zyxc.tensor.functional.common import laid_along, rounded
from zyxc.tensor.functional.operands import per_axis, real, require_choice
from zyxc.tensor.functional.pooling import adaptive_mean
from zyxc.tensor.ops.indexing import taken
from zyxc.tensor.promotion import array_node

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_NEAREST = ("nearest", "nearest-exact")
# The modes that blend neighbours, and the number of spatial axes that each is for.
_BLENDED = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_CUBIC_SLOPE = -0.75


def interpolate(
    self: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the axes after (batch, channels) to `size`, or by `scale_factor`."""
    x = (array_node if mode in _NEAREST else real)("interpolate", self)
    _require_mode(x, mode, align_corners, antialias)
    sizes, factors = _sizes(x.shape[2:], size, scale_factor)
    if mode == "area":
        return rounded(adaptive_mean(x, sizes), self.dtype)
    # The last axis goes first, while there are fewest rows to gather within.
    for axis in reversed(range(2, len(x.shape))):
        wanted = sizes[axis - 2]
        spacing = x.shape[axis] / wanted
        if factors and not recompute_scale_factor:
            spacing = 1 / factors[axis - 2]
        # As in PyTorch, a factor counts as whole if it leaves the size, or doubles an image's.
        whole_factors = (1, 2) if len(sizes) == 2 else (1,)
        if mode == "nearest" and factors:
            for whole in (each for each in whole_factors if is_zero(wanted - x.shape[axis] * each)):
                spacing = 1 / whole
        if mode in _NEAREST:
            x = _nearest(x, axis, wanted, spacing, mode == "nearest-exact")
        else:
            x = _blended(x, axis, wanted, spacing, bool(align_corners), mode == "bicubic")
    return rounded(x, self.dtype)


def _require_mode(x: Node, mode: str, align_corners: bool | None, antialias: bool) -> None:
    require_choice("interpolate", "mode", mode, (*_NEAREST, *_BLENDED, "area"))
    count = len(x.shape) - 2
    if not 1 <= count <= 3 or count != _BLENDED.get(mode, count) or any(map(is_zero, x.shape[2:])):
        raise ShapeError(
            f"interpolate: mode {mode!r} needs a batch axis, a channel axis and "
            f"{_BLENDED.get(mode, '1 to 3')} spatial axes that are not empty, got {x.shape}"
        )
    if align_corners is not None and mode not in _BLENDED:
        raise ValueError(f"interpolate: mode {mode!r} has no align_corners; leave it None")
    if antialias:
        raise ValueError("interpolate does not support antialias; shrink with mode='area'")


def _sizes(
    lengths: Shape, size: Ints | None, scale_factor: float | Sequence[float] | None
) -> tuple[Shape, Sequence[float]]:
    """The new size of each axis, and its factor if factors were given."""
    count = len(lengths)
    if size is not None and scale_factor is None:
        return per_axis("interpolate", "size", size, count, 1), ()
    if size is not None or scale_factor is None:
        raise ValueError(
            f"interpolate needs exactly one of size and scale_factor, got {size} and {scale_factor}"
        )
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * count
    pairs = zip(lengths, factors, strict=False)
    sizes = [math.floor(length * factor) for length, factor in pairs if 0 < factor < math.inf]
    if len(factors) != count or len(sizes) != count or any(size < 1 for size in sizes):
        raise ShapeError(
            f"interpolate: scale_factor must be a number, or {count} of them, that leaves at "
            f"least one element on each of the axes {lengths}, got {scale_factor}"
        )
    return tuple(sizes), factors


def _nearest(x: Node, axis: int, size: int, spacing: float, centred: bool) -> Node:
    length = x.shape[axis]
    times = exact_quotient(size, length)
    if type(times) is int and math.isclose(value_of(spacing) * times, 1):
        copies = (*x.shape[: axis + 1], times, *x.shape[axis + 1 :])
        repeated = build.spread(x, [axis + 1], copies)
        return build.reshape(repeated, build.resized(x.shape, axis, size))
    place = build.iota((size,), 0, DType.F64 if x.dtype is DType.F64 else DType.F32)
    return taken(x, axis, build.cast((place + 0.5 if centred else place) * spacing, DType.I32))


def _blended(
    x: Node, axis: int, size: int, spacing: float, align_corners: bool, cubic: bool
) -> Node:
    """Gathers clamp their indices, which repeats the edges. A dense matrix would spread a NaN."""
    length = x.shape[axis]
    if same(size, length) and (value_of(spacing) == 1 or not cubic):
        return x
    if align_corners:
        place = build.iota((size,), 0, x.dtype) * ((length - 1) / maximum(1, size - 1))
    else:
        place = (build.iota((size,), 0, x.dtype) + 0.5) * spacing - 0.5
    if not cubic:
        place = place.apply(Op.MAX, 0)
        if symbols_in(size - length):  # As above, where they happen to be equal.
            is_kept = place.like(size - length).equals(0)
            place = build.where(is_kept, build.iota((size,), 0, x.dtype), place)
    floor = place.apply(Op.FLOOR)
    past, index = place - floor, build.cast(floor, DType.I32)
    weights = {0: 1 - past, 1: past}
    if cubic:
        weights = {-1: _far(past + 1), 0: _near(past), 1: _near(1 - past), 2: _far(2 - past)}
    shape = build.resized(x.shape, axis, size)
    terms = (
        taken(x, axis, index + offset) * laid_along(weight, axis, shape)
        for offset, weight in weights.items()
    )
    return functools.reduce(operator.add, terms)


def _near(distance: Node) -> Node:
    """Keys's cubic kernel, up to a distance of one."""
    return (distance * (_CUBIC_SLOPE + 2) - (_CUBIC_SLOPE + 3)) * distance * distance + 1


def _far(distance: Node) -> Node:
    """Keys's cubic kernel, at distances from one to two."""
    return (distance - 1) * (distance - 2) * (distance - 2) * _CUBIC_SLOPE
