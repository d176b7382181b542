"""Convolution and transposed convolution over one to three spatial axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.tensor.axes import Ints
from zyxc.tensor.functional.common import laid_along, rounded
from zyxc.tensor.functional.correlation import Correlation
from zyxc.tensor.functional.operands import (
    per_axis,
    require_choice,
    require_one_dtype,
    require_spatial,
    wide,
)
from zyxc.tensor.functional.sliding import Slide, fitted
from zyxc.tensor.promotion import array_node
from zyxc.tensor.tracing.subroutine import composite

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


@composite
def conv(
    count: int,
    self: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate with a weight of shape (outputs, inputs / groups, {axes})."""
    name = f"conv{count}d"
    x, kernel = _operands(name, count, self, weight, groups, is_transposed=False)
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
def conv_transpose(
    count: int,
    self: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv{count}d`, for a weight (inputs, outputs / groups, {axes})."""
    name = f"conv_transpose{count}d"
    x, kernel = _operands(name, count, self, weight, groups, is_transposed=True)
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
    name: str, count: int, source: Tensor, weight: Tensor, groups: int, *, is_transposed: bool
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
    wanted = kernel.shape[0] if is_transposed else kernel.shape[1] * groups
    found = x.shape[1 - len(kernel.shape)]
    if found != wanted:
        raise ShapeError(
            f"{name}: a weight of shape {kernel.shape} with groups={groups} needs {wanted} input "
            f"channels, but the input of shape {x.shape} has {found}; channels come before the "
            "spatial axes"
        )
    return x, build.with_fixed_sizes(kernel, range(2, count + 2))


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
        Correlation(slides, "g" if split else ""),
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
