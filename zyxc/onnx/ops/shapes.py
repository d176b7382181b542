"""Ops that ask for a shape, or move elements without looking at them."""

import math
from typing import Any, Literal

import numpy as np

from zyxc.errors import ShapeError
from zyxc.graph.dtypes import DType
from zyxc.graph.sizes.symbols import Size, is_zero, maximum
from zyxc.onnx.ops.axes import along, normalized, padded
from zyxc.onnx.table import op
from zyxc.onnx.values import Known, Value, as_tensor, known
from zyxc.tensor.promotion import broadcast_shapes
from zyxc.tensor.tensor import Tensor


@op("Identity")
def identity(value: Any) -> Any:
    return value


@op("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Known | None:
    sizes = x.shape[start:end]
    return known(sizes, (len(sizes),), DType.I64)


@op("Size")
def size_of(x: Value) -> Known | None:
    return known([math.prod(x.shape)], (), DType.I64)


@op("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [x.shape[at] if not allowzero and is_zero(n) else n for at, n in enumerate(shape)]
    )


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    dropped = [axis for axis in normalized(axes or None, x.ndim) if is_zero(x.shape[axis] - 1)]
    if axes and len(dropped) < len(axes):
        raise ShapeError(f"the axes {axes} of {x.shape} must have size 1")
    return x[tuple(0 if axis in dropped else slice(None) for axis in range(x.ndim))]


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(normalized(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@op("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(range(x.ndim))[::-1])


@op("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(broadcast_shapes("expand", [x.shape, tuple(shape)]))


@op("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return Tensor.cat(parts, axis)


@op("Split")
def split_evenly_or_by_sizes(
    x: Tensor,
    split: list[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Tensor, ...]:
    if not split:
        length, count = x.shape[axis], num_outputs or output_count
        each = -(-length // count)
        split = [max(0, min(each, length - at * each)) for at in range(count)]
    return tuple(x.split(split, axis))


@op("Slice")
def slice_of(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    key = [slice(None)] * x.ndim
    axes = normalized(axes or range(len(starts)), x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        # Going backwards from before the first element, Python gives nothing and ONNX gives that.
        length = x.shape[axis]
        start = max(start, -length) if step < 0 else start
        # A guard that the end is inside keeps the result's size as simple as the end.
        key[axis] = slice(start, min(end, length) if isinstance(end, Size) else end, step)
    return x[tuple(key)]


@op("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: Value | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    axes, margins = normalized(axes, x.ndim), [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        margins[axis] = before, after
    if mode != "constant":
        for axis, (before, after) in enumerate(margins):
            x = _extended(x, axis, before, after, mode)
        return x
    if isinstance(value, Tensor) and value.numel():
        is_inside = padded(Tensor.ones(x.shape, dtype=DType.Bool), margins)
        return Tensor.where(is_inside, padded(x, margins), value.reshape(()))
    fill = np.ravel(0 if value is None else value)
    return padded(x, margins, fill.item() if fill.size else 0)


def _extended(x: Tensor, axis: int, before: int, after: int, mode: Any) -> Tensor:
    """`x` with margins of its own elements. These may be wider than the axis."""
    if is_zero(before) and is_zero(after):
        return x
    x = x.narrow(axis, max(0, -before), x.shape[axis] - max(0, -before) - max(0, -after))
    length, before, after = x.shape[axis], max(0, before), max(0, after)
    if not isinstance(before + length + after, Size):
        return x.index_select(axis, np.pad(np.arange(length), (before, after), mode))
    places = Tensor.arange(before + length + after) - before
    if mode == "reflect":
        period = maximum(1, 2 * length - 2)
        places = Tensor.minimum(places % period, -places % period)
    return x.index_select(axis, places % length if mode == "wrap" else places.clamp(0, length - 1))


@op("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    offsets = Tensor.arange(x.shape[-1]) - Tensor.arange(x.shape[-2]).unsqueeze(1)
    diagonal = 0 if k is None else k.reshape(())
    return Tensor.where(offsets >= diagonal if upper else offsets <= diagonal, x, x.zeros_like())


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return x.pixel_shuffle(blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    x = x.pixel_unshuffle(blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


@op("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    times = along(Tensor.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = along(as_tensor(lengths), batch_axis, x.ndim)
    return x.gather(time_axis, Tensor.where(times < ends, ends - 1 - times, times).expand(x.shape))
