"""Pooling and resizing as modules."""

from collections.abc import Sequence
from typing import Any

from zyxc.nn.arguments import Sizes
from zyxc.nn.module import Module
from zyxc.tensor.tensor import Tensor


class _MaxPool(Module):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def _settings(self) -> tuple[Any, ...]:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return *window, self.ceil_mode, self.return_indices


class MaxPool1d(_MaxPool):
    def forward(self, x: Tensor) -> Any:
        return x.max_pool1d(*self._settings())


class MaxPool2d(_MaxPool):
    def forward(self, x: Tensor) -> Any:
        return x.max_pool2d(*self._settings())


class MaxPool3d(_MaxPool):
    def forward(self, x: Tensor) -> Any:
        return x.max_pool3d(*self._settings())


class AvgPool1d(Module):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode, self.count_include_pad = padding, ceil_mode, count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        return x.avg_pool1d(
            self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


class _AvgPool(Module):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def _settings(self) -> tuple[Any, ...]:
        window = self.kernel_size, self.stride, self.padding
        return *window, self.ceil_mode, self.count_include_pad, self.divisor_override


class AvgPool2d(_AvgPool):
    def forward(self, x: Tensor) -> Tensor:
        return x.avg_pool2d(*self._settings())


class AvgPool3d(_AvgPool):
    def forward(self, x: Tensor) -> Tensor:
        return x.avg_pool3d(*self._settings())


class _AdaptiveAvgPool(Module):
    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    def forward(self, x: Tensor) -> Tensor:
        return x.adaptive_avg_pool1d(self.output_size)


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    def forward(self, x: Tensor) -> Tensor:
        return x.adaptive_avg_pool2d(self.output_size)


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    def forward(self, x: Tensor) -> Tensor:
        return x.adaptive_avg_pool3d(self.output_size)


class _AdaptiveMaxPool(Module):
    def __init__(
        self, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> None:
        self.output_size, self.return_indices = output_size, return_indices


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    def forward(self, x: Tensor) -> Any:
        return x.adaptive_max_pool1d(self.output_size, self.return_indices)


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    def forward(self, x: Tensor) -> Any:
        return x.adaptive_max_pool2d(self.output_size, self.return_indices)


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    def forward(self, x: Tensor) -> Any:
        return x.adaptive_max_pool3d(self.output_size, self.return_indices)


class Upsample(Module):
    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Tensor) -> Tensor:
        return x.interpolate(
            self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )
