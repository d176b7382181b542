"""Sharing device memory with another framework, whose work is on streams of its own."""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from zyxc.backends.cuda.context import call
from zyxc.backends.cuda.driver import CudaDriver, ordinals
from zyxc.backends.gpu import platforms
from zyxc.backends.gpu.memory import Block, DeviceArray
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array
from zyxc.graph.node import TensorType


class _Borrowed(NamedTuple):
    """Equal for one address, so a graph needs no update while a tensor stays where it is."""

    value: int


class _Lent:
    """Gives NumPy an address on the device, which it must only pass on."""

    def __init__(self, array: DeviceArray) -> None:
        self._array = array
        self.__array_interface__ = {
            "version": 3,
            "shape": (array.nbytes,),
            "typestr": "|u1",
            "data": (int(array.block.handle.value), False),
        }


class SharedGpu:
    def __init__(self, name: str) -> None:
        self.name, self._device = name, platforms.open_device(name)
        with self._device.driver() as driver:
            assert isinstance(driver, CudaDriver)
            self._context, self.ordinal = driver.context, driver.ordinal
        self.stream: int = self._context.stream.handle
        with self._device.driver(), self._context.current():
            self._event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def holds(self, contents: object) -> bool:
        return isinstance(contents, DeviceArray) and contents.device is self._device

    def borrowed(self, address: int, tensor_type: TensorType) -> DeviceArray:
        """Its owner must keep it as it is until the work that reads it has run."""
        block = Block(_Borrowed(address), tensor_type.nbytes, collections.deque(maxlen=0))
        return DeviceArray(self._device, block, tensor_type)

    def copied(self, contents: Any) -> DeviceArray:
        return self._device.copied(contents)

    def lent(self, array: DeviceArray, stream: int | None) -> Array:
        """A stand-in for DLPack. The memory is reused after `stream`'s work, or else after all."""
        lent = _Lent(array)
        wait = functools.partial(self._order, stream, self.stream)
        weakref.finalize(lent, self._context.dropped.append, wait).atexit = False
        return np.asarray(lent).view(array.dtype).reshape(array.shape)

    def order(self, first: int | None, then: int) -> None:
        """Make later work on one stream wait for what is on another, or on any."""
        with self._device.driver(), self._context.current():
            self._order(first, then)

    def _order(self, first: int | None, then: int) -> None:
        if first is None:
            call(cu.cuCtxSynchronize)
        else:
            call(cu.cuEventRecord, self._event, cu.CUstream(first))
            call(cu.cuStreamWaitEvent, cu.CUstream(then), self._event, 0)


@functools.cache
def named(device: str) -> SharedGpu:
    return SharedGpu(device)


@functools.cache
def numbered(ordinal: int) -> SharedGpu:
    """By CUDA's own number for it."""
    if ordinal not in ordinals():
        raise BackendError(f"CUDA's device {ordinal} is too old; move the tensor to another")
    return named(platforms.device_name("cuda", ordinals().index(ordinal)))
