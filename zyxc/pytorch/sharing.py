"""Passing tensors between PyTorch and zyxc through DLPack, with no copy."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from zyxc.graph.dtypes import Array, DType

DTYPES: dict[Any, DType] = {getattr(torch, dtype.value): dtype for dtype in DType}


class _Capsule:
    """PyTorch's own `__dlpack__` refuses parameters, and its checks outlast a small kernel."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return to_dlpack(self._tensor)


def to_array(tensor: torch.Tensor) -> Array:
    # These two are flags on a tensor, and its memory does not show them.
    if tensor.is_neg() or tensor._is_zerotensor():
        tensor = tensor.clone()
    if tensor.dtype is torch.bfloat16:  # NumPy's DLPack has no name for it.
        return to_array(tensor.view(torch.uint16)).view(DType.BF16.numpy)
    return np.from_dlpack(_Capsule(tensor))


def unowned(array: Array) -> Array:
    """A view of a contiguous array that does not keep its memory alive."""
    memory = (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)
    return np.ndarray(array.shape, array.dtype, memoryview(memory))


def to_torch(array: Array, dtype: DType) -> torch.Tensor:
    """The tensor holds on to `array`, which keeps a later replay from using its memory."""
    if dtype is DType.BF16:
        return to_torch(array.view(np.uint16), DType.U16).view(torch.bfloat16)
    return torch.from_dlpack(array.__dlpack__())
