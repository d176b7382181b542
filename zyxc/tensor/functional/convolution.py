"""Convolution and transposed convolution over one to three spatial axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.tensor.axes import Ints
from zyxc.tensor.functional.correlation import Correlation
from zyxc.tensor.functional.operands import (
    per_axis,
    require_choice,
    require_one_dtype,
    require_spatial,
    wide,
)
from zyxc.tensor.functional.pieces import laid_along, rounded
from zyxc.tensor.functional.sliding import Slide, fitted
from zyxc.tensor.promotion import array_node
from zyxc.tensor.subroutine import composite

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def conv1d(
    self: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate with a weight of shape (outputs, inputs / groups, length)."""
    return _convolve(1, self, weight, bias, stride, padding, dilation, groups)


def conv2d(
    self: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate with a weight of shape (outputs, inputs / groups, height, width)."""
    return _convolve(2, self, weight, bias, stride, padding, dilation, groups)


def conv3d(
    self: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate with a weight of shape (outputs, inputs / groups, depth, height, width)."""
    return _convolve(3, self, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    self: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv1d`, for a weight (inputs, outputs / groups, length)."""
    return _transpose(1, self, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    self: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv2d`, for a weight (inputs, outputs / groups, height, width)."""
    return _transpose(2, self, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    self: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv3d`, for a weight (inputs, outputs / groups, depth, height, width)."""
    return _transpose(3, self, weight, bias, stride, padding, output_padding, groups, dilation)


@composite
def _convolve(
    count: int,
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Tensor:
    name = f"conv{count}d"
    x, kernel = _operands(name, count, source, weight, groups)
    _require_channels(name, x, kernel, kernel.shape[1] * groups, groups)
    strides = per_axis(name, "stride", stride, count, 1)
    dilations = per_axis(name, "dilation", dilation, count, 1)
    axes = list(zip(x.shape[-count:], kernel.shape[2:], strides, dilations, strict=True))
    if isinstance(padding, str):
        require_choice(name, "padding", padding, ("same", "valid"))
    if padding != "same":
        margins = per_axis(name, "padding", 0 if isinstance(padding, str) else padding, count, 0)
        slides = [fitted(name, *axis, margin) for axis, margin in zip(axes, margins, strict=True)]
    elif max(strides) == 1:
        slides = [
            Slide(length, length, taps, 1, apart, (taps - 1) * apart // 2)
            for length, taps, _, apart in axes
        ]
    else:
        raise ShapeError(
            f"{name}: padding='same' needs a stride of 1, got {stride}; give the padding as numbers"
        )
    return _applied(name, Correlation.output, x, kernel, bias, slides, groups)


@composite
def _transpose(
    count: int,
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Tensor:
    name = f"conv_transpose{count}d"
    x, kernel = _operands(name, count, source, weight, groups)
    _require_channels(name, x, kernel, kernel.shape[0], groups)
    slides = []
    for windows, taps, step, apart, margin, extra in zip(
        x.shape[-count:],
        kernel.shape[2:],
        per_axis(name, "stride", stride, count, 1),
        per_axis(name, "dilation", dilation, count, 1),
        per_axis(name, "padding", padding, count, 0),
        per_axis(name, "output_padding", output_padding, count, 0),
        strict=True,
    ):
        if extra >= max(step, apart):
            raise ShapeError(
                f"{name}: output_padding must be less than the stride or the dilation, "
                f"got {output_padding} with stride {stride} and dilation {dilation}"
            )
        length = (windows - 1) * step + (taps - 1) * apart + 1 - 2 * margin + extra
        if length < 1:
            raise ShapeError(
                f"{name}: padding {padding} leaves no output for an input of shape {x.shape} "
                f"and a weight of shape {kernel.shape}; use less padding"
            )
        slides.append(Slide(length, windows, taps, step, apart, margin))
    return _applied(name, Correlation.input, x, kernel, bias, slides, groups)


def _operands(
    name: str, count: int, source: Tensor, weight: Tensor, groups: int
) -> tuple[Node, Node]:
    x, kernel = array_node(name, source), array_node(name, weight)
    require_one_dtype(name, x, kernel)
    require_spatial(name, x, count)
    if len(kernel.shape) != count + 2 or not all(kernel.shape[2:]):
        raise ShapeError(
            f"{name} needs a weight with two axes of channels and {count} of taps, "
            f"none of those empty, got {kernel.shape}"
        )
    if groups < 1 or kernel.shape[0] % groups:
        raise ShapeError(
            f"{name}: groups must be positive and divide the first axis of the weight, "
            f"got {groups} and {kernel.shape}"
        )
    return x, kernel


def _require_channels(name: str, x: Node, kernel: Node, wanted: int, groups: int) -> None:
    found = x.shape[1 - len(kernel.shape)]
    if found != wanted:
        raise ShapeError(
            f"{name}: a weight of shape {kernel.shape} with groups={groups} needs {wanted} input "
            f"channels, but the input of shape {x.shape} has {found}; channels come before the "
            "spatial axes"
        )


def _applied(
    name: str,
    contraction: Callable[[Correlation, Node, Node], Node],
    x: Node,
    kernel: Node,
    bias: Tensor | None,
    slides: list[Slide],
    groups: int,
) -> Tensor:
    """Split the channels into groups, contract, join them again and add the bias."""
    count, dtype = len(slides), x.dtype
    if bias is not None:
        offset = array_node(name, bias)
        require_one_dtype(name, x, offset)
        x, kernel = wide(x), wide(kernel)
    batch, channels = x.shape[: -count - 1], x.shape[-count - 1]
    split = (groups,) if groups > 1 else ()
    result = contraction(
        Correlation(slides, "g" * len(split)),
        build.reshape(x, (*(batch or [1]), *split, channels // groups, *x.shape[-count:])),
        build.reshape(kernel, (*split, kernel.shape[0] // groups, *kernel.shape[1:])),
    )
    outputs = result.shape[-count - 1] * groups
    result = build.reshape(result, (*batch, outputs, *result.shape[-count:]))
    if bias is not None:
        if offset.shape != (outputs,):
            raise ShapeError(
                f"{name} needs a bias of shape ({outputs},), one for each output channel, "
                f"got {offset.shape}"
            )
        result += laid_along(wide(offset), len(batch), result.shape)
    return rounded(result, dtype)
