"""Convolutions and transposed convolutions."""

import math
from typing import ClassVar

from zyxc.errors import SettingError, ShapeError
from zyxc.graph.dtypes import AnyDType
from zyxc.nn.arguments import Sizes, per_axis, require_choice, require_multiple, require_sizes
from zyxc.nn.module import Module
from zyxc.nn.weights import Maker
from zyxc.tensor.tensor import Tensor


class _Filters(Module):
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
    ) -> None:
        require_sizes(self, in_channels=in_channels, out_channels=out_channels, groups=groups)
        require_multiple(self, in_channels=in_channels, groups=groups)
        require_multiple(self, out_channels=out_channels, groups=groups)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis(self, self._axes, kernel_size=kernel_size)
        self.stride = per_axis(self, self._axes, stride=stride)
        self.dilation = per_axis(self, self._axes, dilation=dilation)
        self.groups = groups

    def _make_weights(self, make: Maker, rows: int, columns: int, bias: bool) -> None:
        row = (columns // self.groups, *self.kernel_size)
        self.weight = make.for_fan_in(math.prod(row), rows, *row)
        self.bias = make.for_fan_in(math.prod(row), self.out_channels) if bias else None


class _Convolution(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        modes = ("zeros", "reflect", "replicate", "circular")
        require_choice(self, modes, padding_mode=padding_mode)
        self.padding: tuple[int, ...] | str
        if isinstance(padding, str):
            require_choice(self, ("same", "valid"), padding=padding)
            if padding == "same" and max(self.stride) > 1:
                raise SettingError(
                    f"{type(self).__name__}: padding='same' needs a stride of 1, got {stride}; "
                    "give the padding as a number"
                )
            self.padding = padding
        else:
            self.padding = per_axis(self, self._axes, 0, padding=padding)
        self.padding_mode = padding_mode
        self._make_weights(Maker.of(self, device, dtype), out_channels, in_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros":
            x, padding = x.pad(self._margins(), self.padding_mode), 0
        convolve = (x.conv1d, x.conv2d, x.conv3d)[self._axes - 1]
        return convolve(self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def _margins(self) -> list[int]:
        """The padding before and after each axis, last axis first."""
        if isinstance(self.padding, tuple):
            totals = [2 * size for size in self.padding]
        else:
            spans = zip(self.kernel_size, self.dilation, strict=True)
            totals = [(size - 1) * apart if self.padding == "same" else 0 for size, apart in spans]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


class _TransposedConvolution(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        require_choice(self, ("zeros",), padding_mode=padding_mode)
        self.padding = per_axis(self, self._axes, 0, padding=padding)
        self.output_padding = per_axis(self, self._axes, 0, output_padding=output_padding)
        self._make_weights(Maker.of(self, device, dtype), in_channels, out_channels, bias)

    def forward(self, x: Tensor, output_size: Sizes | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._extra_for(x, output_size)
        spread = (x.conv_transpose1d, x.conv_transpose2d, x.conv_transpose3d)[self._axes - 1]
        return spread(
            self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )

    def _extra_for(self, x: Tensor, output_size: Sizes) -> tuple[int, ...]:
        axes = self._axes
        given = output_size if isinstance(output_size, int) else output_size[-axes:]
        extras = []
        for axis, wanted in enumerate(per_axis(self, axes, output_size=given)):
            span = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
            least = (x.shape[axis - axes] - 1) * self.stride[axis] - 2 * self.padding[axis] + span
            if not least <= wanted < least + self.stride[axis]:
                raise ShapeError(
                    f"{type(self).__name__}: an input of {x.shape} gives sizes from {least} to "
                    f"{least + self.stride[axis] - 1} on axis {axis - axes}, not {wanted}"
                )
            extras.append(wanted - least)
        return tuple(extras)


class Conv1d(_Convolution):
    _axes = 1


class Conv2d(_Convolution):
    _axes = 2


class Conv3d(_Convolution):
    _axes = 3


class ConvTranspose1d(_TransposedConvolution):
    _axes = 1


class ConvTranspose2d(_TransposedConvolution):
    _axes = 2


class ConvTranspose3d(_TransposedConvolution):
    _axes = 3
