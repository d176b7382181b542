"""Changing a tensor's dtype or device, and asking about its shape and dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from zyxc.backends.devices import canonical_device, shared_gpu
from zyxc.errors import DTypeError
from zyxc.graph import build
from zyxc.graph.dtypes import AnyDType, DType, as_dtype
from zyxc.graph.node import Node, Shape, TensorType
from zyxc.tensor import dlpack
from zyxc.tensor.axes import axis_of, require_rank
from zyxc.tensor.handle import Handle, from_array, node_of, on_device, wrap
from zyxc.tensor.strides import span_of, strided

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def placed(node: Node, device: str | None) -> Tensor:
    """`wrap(node)`, on `device` if one is named."""
    if device is not None:
        node = on_device(build.alias(node), canonical_device(device))
    return wrap(node)


def to(
    self: Tensor,
    target: AnyDType | Tensor | None = None,
    dtype: AnyDType | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """The value in a dtype, on a device, on a device and in a dtype, or like another tensor."""
    target_dtype: AnyDType | None = None
    target_device = None
    if isinstance(target, Handle):
        target_dtype, target_device = target.dtype, target.device
    elif isinstance(target, str) and not names_dtype(target):
        target_device = target
    else:
        target_dtype = target
    if (target_dtype is not None and dtype is not None) or (target_device and device):
        raise DTypeError(f"to got {target!r} and {dtype or device!r}; give one dtype and device")
    dtype = target_dtype if dtype is None else dtype
    x = build.cast(node_of(self), self.dtype if dtype is None else as_dtype(dtype))
    return placed(x, device or target_device)


def names_dtype(text: str) -> bool:
    """Whether an argument of `to` is a dtype, and so no device."""
    try:
        as_dtype(text)
    except (DTypeError, SyntaxError, ValueError):
        return False
    return True


def cast_to(dtype: DType) -> Callable[[Tensor], Tensor]:
    """The method that casts to `dtype`."""
    return lambda self: wrap(build.cast(node_of(self), dtype))


def cpu(self: Tensor) -> Tensor:
    return to(self, device="c")


def type_as(self: Tensor, other: Tensor) -> Tensor:
    return to(self, other.dtype)


def bitcast(self: Tensor, dtype: AnyDType) -> Tensor:
    """The same bits, read as another dtype of the same size."""
    return wrap(build.bitcast(node_of(self), as_dtype(dtype)))


def detach(self: Tensor) -> Tensor:
    """The same value, through which no gradient flows."""
    return wrap(build.detach(node_of(self)))


def clone(self: Tensor) -> Tensor:
    """Another handle on the same value. The planner chooses layouts, so nothing is copied."""
    return wrap(build.alias(node_of(self)))


@overload
def size(self: Tensor) -> Shape: ...
@overload
def size(self: Tensor, dim: int) -> int: ...
def size(self: Tensor, dim: int | None = None) -> Shape | int:
    if dim is None:
        return self.shape
    require_rank("size", self.shape, 1)
    return self.shape[axis_of("size", dim, self.ndim)]


def dim(self: Tensor) -> int:
    return self.ndim


def element_size(self: Tensor) -> int:
    return self.dtype.itemsize


def is_floating_point(self: Tensor) -> bool:
    return self.dtype.is_float


def _from_gpu(source: Any) -> Tensor:
    gpu = shared_gpu(source.__dlpack_device__()[1])
    view = dlpack.to_array(source, gpu.stream)
    strides = [stride // view.itemsize for stride in view.strides]
    if min(strides, default=0) < 0:
        raise BufferError("it has a negative stride")
    is_dense = view.flags.c_contiguous
    shape = view.shape if is_dense else (span_of(view.shape, strides),)
    copy = gpu.copied(gpu.borrowed(view.ctypes.data, TensorType(shape, as_dtype(view.dtype))))
    gpu.order(None, gpu.stream)  # The owner may free or change it once this returns.
    memory = from_array(copy, gpu.name)
    return memory if is_dense else strided(memory, view.shape, strides)


def from_dlpack(source: Any) -> Tensor:
    """A copy of any array that has `__dlpack__`, in host memory or on a CUDA device."""
    if isinstance(source, Handle):
        return Handle._tensor_class(source)
    if not hasattr(source, "__dlpack__"):
        raise DTypeError(
            f"from_dlpack needs an object with __dlpack__, got {type(source).__name__}; "
            "pass the array itself, or use Tensor(...)"
        )
    try:
        if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] == dlpack.CUDA:
            return _from_gpu(source)
        array = source if isinstance(source, np.ndarray) else dlpack.to_array(source)
    except (BufferError, RuntimeError) as error:
        raise DTypeError(
            f"from_dlpack cannot read this {type(source).__name__}: {error}; "
            "detach it, move it to the CPU, and give it a dtype that zyxc has"
        ) from None
    return Handle._tensor_class(array)
