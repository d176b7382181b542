"""GPU memory: a caching allocator, and device arrays."""

from __future__ import annotations

import collections
import gc
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from zyxc.backends.gpu.driver import Driver, Handle, OutOfMemory
from zyxc.backends.gpu.printer import GpuPrinter
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.host.memory import Contents, Resident, allocate
from zyxc.graph.node import TensorType

_MIN_BLOCK_BYTES = 256
_SIZES_PER_DOUBLING = 8
_MAX_IDLE_BYTES = 1 << 30


class Block:
    """An allocation that goes back to its pool when it is dropped.

    Work on it may still be queued then, but whatever its next user queues comes later.
    """

    def __init__(self, handle: Handle, size: int, returned: collections.deque[_FreeBlock]) -> None:
        self.handle = handle
        # If only this object held the handle, collecting a cycle would free its memory too.
        weakref.finalize(self, returned.append, (size, handle)).atexit = False


_FreeBlock = tuple[int, Handle]


class Device:
    """A driver with its pool. A process has one for each GPU, which all of its plans share."""

    def __init__(self, name: str, driver: Driver) -> None:
        self.name, self.description, self.target = name, driver.description, driver.target
        self.additions, self.is_partial = driver.additions, driver.printer() is None
        self._driver = driver
        self._process = os.getpid()
        self._lock = threading.RLock()
        # A block may be dropped at any moment, so it only joins a queue that needs no lock.
        self._returned = collections.deque[_FreeBlock]()
        self._idle: dict[int, list[Handle]] = {}
        self._idle_bytes = 0

    def printer(self) -> GpuPrinter:
        printer = self._driver.printer()
        assert printer
        return printer

    @contextmanager
    def driver(self) -> Iterator[Driver]:
        require_unforked(self.name, self._process)
        with self._lock:
            yield self._driver

    def block(self, nbytes: int) -> Block:
        step = max(_MIN_BLOCK_BYTES, (1 << nbytes.bit_length()) // (2 * _SIZES_PER_DOUBLING))
        size = max(1, -(-nbytes // step)) * step
        with self.driver() as driver:
            self._reclaim()
            if spare := self._idle.get(size):
                self._idle_bytes -= size
                return Block(spare.pop(), size, self._returned)
            if self._idle_bytes > _MAX_IDLE_BYTES:
                self._free_idle()
            try:
                handle = driver.allocate(size)
            except OutOfMemory:
                self.shrink()
                handle = self._last_try(driver, size)
            return Block(handle, size, self._returned)

    def shrink(self) -> None:
        """Give all the memory that nothing uses back to the driver."""
        with self.driver() as driver:
            gc.collect()
            self._free_idle()
            driver.finish()

    def _last_try(self, driver: Driver, size: int) -> Handle:
        try:
            return driver.allocate(size)
        except OutOfMemory as error:
            raise OutOfMemory(
                f"{self.name} is out of memory for {size / 2**20:,.1f} MiB more ({error}); use a "
                "smaller batch or model, drop tensors that are no longer needed, or use device='c'"
            ) from None

    def _reclaim(self) -> None:
        while self._returned:
            size, handle = self._returned.popleft()
            self._idle.setdefault(size, []).append(handle)
            self._idle_bytes += size

    def _free_idle(self) -> None:
        self._reclaim()
        self._idle, self._idle_bytes = {}, 0

    def upload(self, block: Block, array: Array) -> None:
        if array.size:
            with self.driver() as driver:
                driver.upload(block.handle, _bytes_of(array))

    def download(self, block: Block, array: Array) -> Array:
        """Into `array`, which is returned."""
        if array.size:
            with self.driver() as driver:
                driver.download(block.handle, _bytes_of(array))
        return array

    def empty(self, tensor_type: TensorType) -> DeviceArray:
        return DeviceArray(self, self.block(tensor_type.nbytes), tensor_type)

    def copied(self, contents: Contents) -> DeviceArray:
        """A copy in this device's memory, of an array that is anywhere."""
        copy = self.empty(TensorType(contents.shape, as_dtype(contents.dtype)))
        if not (isinstance(contents, DeviceArray) and contents.device is self):
            self.upload(copy.block, np.asarray(contents))
        elif copy.nbytes:
            with self.driver() as driver:
                driver.copy(contents.block.handle, copy.block.handle, copy.nbytes)
        return copy


class DeviceArray(Resident):
    def __init__(self, device: Device, block: Block, tensor_type: TensorType) -> None:
        super().__init__(tensor_type.shape, tensor_type.dtype)
        self.device, self.block, self._type = device, block, tensor_type

    def read(self) -> Array:
        return self.device.download(self.block, allocate(*self._type))


def require_unforked(device: str, process: int) -> None:
    """A driver's threads do not survive a fork, and a call would wait for them for ever."""
    if os.getpid() != process:
        raise BackendError(
            f"{device} was opened before this process was forked, and cannot be used in it; start "
            "workers with multiprocessing's 'spawn' method, or fork before the first use"
        )


def _bytes_of(array: Array) -> Array:
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)
