"""DLPack. NumPy does the work, with BF16 relabelled as U16, and CUDA's memory as the host's."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc.graph.dtypes import Array, DType

if TYPE_CHECKING:
    from zyxc.backends.cuda.interop import SharedGpu
    from zyxc.backends.gpu.memory import DeviceArray

# DLPack's type codes.
_UINT, _BFLOAT = 1, 4
CPU, CUDA = 1, 2  # its device types
_LEGACY_STREAM, _NO_STREAM = 1, -1


class _Tensor(ctypes.Structure):
    """`DLTensor`, as far as its dtype. `DLManagedTensor` begins with one."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> Any:
    name = _name_of(capsule)
    address = _address_of(capsule, name)
    if name == b"dltensor_versioned":
        return _Versioned.from_address(address).tensor
    return _Tensor.from_address(address)


def to_capsule(array: Array, ordinal: int | None = None, **options: Any) -> Any:
    """`array.__dlpack__(**options)`. With an `ordinal`, the array's address is on that GPU."""
    is_bfloat = array.dtype == DType.BF16.numpy
    capsule = (array.view(np.uint16) if is_bfloat else array).__dlpack__(**options)
    if is_bfloat:
        _tensor_in(capsule).code = _BFLOAT
    if ordinal is not None:
        _tensor_in(capsule).device[:] = CUDA, ordinal
    return capsule


def to_device_capsule(gpu: SharedGpu, copy: DeviceArray, options: Mapping[str, Any]) -> Any:
    """The consumer's stream waits for `copy`, which is then its own."""
    if (stream := options.get("stream") or _LEGACY_STREAM) != _NO_STREAM:
        gpu.order(gpu.stream, stream)
    return to_capsule(gpu.lent(copy, None), gpu.ordinal, max_version=options.get("max_version"))


class _Relabelled:
    """Forwards the export of `source`."""

    def __init__(self, source: Any, stream: int | None) -> None:
        self._source, self._stream = source, stream
        self.is_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        own = options if self._stream is None else {"stream": self._stream}
        tensor = _tensor_in(capsule := self._source.__dlpack__(**own))
        if (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.is_bfloat = _UINT, True
        if self._stream is not None:
            tensor.device[:] = CPU, 0
        return capsule


def to_array(source: Any, stream: int | None = None) -> Array:
    """`np.from_dlpack(source)`. With a `stream`, its address is on a GPU and must not be read."""
    relabelled = _Relabelled(source, stream)
    array = np.from_dlpack(relabelled)
    return array.view(DType.BF16.numpy) if relabelled.is_bfloat else array
