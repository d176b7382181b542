"""Convolution and its transpose."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zyxc.onnx.ops.axes import along, padded
from zyxc.onnx.ops.windows import AutoPad, Windows
from zyxc.onnx.reading.refusals import UnsupportedError
from zyxc.onnx.table import Foreseen, op
from zyxc.tensor.functional.convolution import conv, conv_transpose
from zyxc.tensor.tensor import Tensor


def _spatial_rank(x: Tensor) -> int:
    if not 1 <= x.ndim - 2 <= 3:
        raise UnsupportedError(f"zyxc supports 1 to 3 spatial axes, but the input is {x.shape}")
    return x.ndim - 2


def too_many_axes(attributes: Mapping[str, Any], inputs: Sequence[Foreseen]) -> str | None:
    ranks = [len(attributes.get(name) or ()) for name in ("kernel_shape", "strides", "dilations")]
    rank = max(ranks + [len(each.shape or ()) - 2 for each in inputs if each is not None])
    return f"{rank} spatial axes" if rank > 3 else None


@op("Conv", objection=too_many_axes, passes_to=Windows)
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **attributes: Any
) -> Tensor:
    rank, windows = _spatial_rank(x), Windows(**attributes)
    axes = windows.axes(x.shape[2:], weight.shape[2:])
    margins = [axis.before for axis in axes]
    if margins != [axis.after for axis in axes]:
        x, margins = padded(x, [(axis.before, axis.after) for axis in axes]), [0] * len(axes)
    return conv(rank, x, weight, bias, windows.strides or 1, margins, windows.dilations or 1, group)


@op("ConvTranspose", since=11, objection=too_many_axes, passes_to=Windows)
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",  # It pads the output, so the windows do not get it.
    group: int = 1,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **attributes: Any,
) -> Tensor:
    rank, windows = _spatial_rank(x), Windows(**attributes)
    axes = windows.axes(x.shape[2:], weight.shape[2:])
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [axis.length * axis.stride for axis in axes]
    shared, rest = [], []
    for at, axis in enumerate(axes):
        extra = output_padding[at] if output_padding else 0
        if output_shape:
            whole = (axis.length - 1) * axis.stride + axis.span + extra
            excess = whole - output_shape[at - len(axes)]
            # An output larger than the windows reach grows at its end.
            axis = axis.with_padding(max(0, excess), odd_one_last=auto_pad == "SAME_UPPER")
            extra -= min(0, excess)
        # The op crops both ends alike, and what remains is cropped or padded afterwards.
        shared.append(max(0, min(axis.before, axis.after - extra)))
        rest.append((shared[-1] - axis.before, shared[-1] - axis.after + extra))
    strides, dilations = windows.strides or 1, windows.dilations or 1
    result = padded(
        conv_transpose(rank, x, weight, None, strides, shared, 0, group, dilations), rest
    )
    return result if bias is None else result + along(bias, 1, x.ndim)


@op("Col2Im", passes_to=Windows)
def columns_to_image(
    columns: Tensor, image_shape: list[int], block_shape: list[int], **attributes: Any
) -> Tensor:
    """Add each element to its place in the padded image, and crop that."""
    axes = Windows(**attributes).axes(image_shape, block_shape)
    canvas = [axis.before + axis.length + axis.after for axis in axes]
    places = np.zeros((1, 1), np.int64)  # by tap and by window
    for axis, size in zip(axes, canvas, strict=True):
        starts = np.arange(axis.slide().windows) * axis.stride
        own = np.arange(axis.taps)[:, None] * axis.dilation + starts
        places = places[:, None, :, None] * size + own[:, None]
        places = places.reshape(places.shape[0] * axis.taps, -1)
    planes = columns.reshape(columns.shape[0], -1, places.size)
    empty = planes.new_zeros(*planes.shape[:2], math.prod(canvas))
    image = empty.index_add(2, places.reshape(-1), planes).unflatten(2, canvas)
    return padded(image, [(-axis.before, -axis.after) for axis in axes])
