"""Normalization layers."""

from collections.abc import Sequence
from typing import ClassVar

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import AnyDType, DType
from zyxc.nn.arguments import Sizes, per_axis, require_between, require_multiple, require_sizes
from zyxc.nn.module import Module
from zyxc.nn.state import filled_state
from zyxc.nn.weights import Maker
from zyxc.tensor.tensor import Tensor


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        require_between(self, 0, eps=eps)
        make, shape = Maker.of(self, device, dtype), _trailing_shape(self, normalized_shape)
        self.normalized_shape, self.eps = shape, eps
        self.weight = make.filled(1, *shape) if elementwise_affine else None
        self.bias = make.filled(0, *shape) if elementwise_affine and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return x.layer_norm(self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`dim` is another name for `normalized_shape`: a size, and not the number of an axis."""

    def __init__(
        self,
        normalized_shape: Sizes | None = None,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
        *,
        dim: Sizes | None = None,
    ) -> None:
        given = [sizes for sizes in (normalized_shape, dim) if sizes is not None]
        if len(given) != 1:
            raise DTypeError("RMSNorm needs its size once; give either normalized_shape or dim")
        require_between(self, 0, eps=eps or 0)
        make, shape = Maker.of(self, device, dtype), _trailing_shape(self, *given)
        self.normalized_shape, self.eps = shape, eps
        self.weight = make.filled(1, *shape) if elementwise_affine else None

    def forward(self, x: Tensor) -> Tensor:
        return x.rms_norm(self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        require_sizes(self, num_groups=num_groups, num_channels=num_channels)
        require_multiple(self, num_channels=num_channels, num_groups=num_groups)
        require_between(self, 0, eps=eps)
        make = Maker.of(self, device, dtype)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = make.filled(1, num_channels) if affine else None
        self.bias = make.filled(0, num_channels) if affine and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return x.group_norm(self.num_groups, self.weight, self.bias, self.eps)


class BatchNorm(Module):
    """Normalizes each channel of `(batch, channels, ...)`, whatever the number of axes.

    With `momentum=None` the running statistics are the plain average over all batches.
    """

    _ranks: ClassVar[tuple[int, ...]] = ()
    _optional_keys = ("num_batches_tracked",)  # Older published weights have no count.
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        require_sizes(self, num_features=num_features)
        require_between(self, 0, eps=eps)
        require_between(self, 0, 1, momentum=momentum or 0)
        make = Maker.of(self, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = make.filled(1, num_features) if affine else None
        self.bias = make.filled(0, num_features) if affine and bias else None
        if track_running_stats:
            self.register_buffer("running_mean", make.filled(0, num_features))
            self.register_buffer("running_var", make.filled(1, num_features))
            self.register_buffer("num_batches_tracked", filled_state(0, (), DType.I64, make.device))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:2] != (self.num_features,) or x.ndim not in (self._ranks or (x.ndim,)):
            axes = f" with {' or '.join(map(str, self._ranks))} axes" if self._ranks else ""
            raise ShapeError(
                f"{type(self).__name__} needs (batch, {self.num_features}, ...){axes}, "
                f"got {x.shape}; put the channels on axis 1"
            )
        count = self.num_batches_tracked
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        if count is None or not self.training:
            return x.batch_norm(*tensors, training=count is None, eps=self.eps)
        seen = count + 1
        share = 1 / seen.to(x.dtype.accumulator) if self.momentum is None else self.momentum
        result = x.batch_norm(*tensors, training=True, momentum=share, eps=self.eps)
        count.assign(seen)
        return result


class BatchNorm1d(BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(BatchNorm):
    _ranks = (4,)


class BatchNorm3d(BatchNorm):
    _ranks = (5,)


def _trailing_shape(layer: Module, shape: Sizes) -> tuple[int, ...]:
    return per_axis(layer, len(shape) if isinstance(shape, Sequence) else 1, normalized_shape=shape)
