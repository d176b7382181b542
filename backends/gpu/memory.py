"""A device's memory: pooled blocks, and the arrays that live in them."""

from __future__ import annotations

import collections
import gc
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from zyxc.backends.executable import Form
from zyxc.backends.gpu.driver import Driver, Handle, OutOfMemory
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.memory import Contents, Resident, allocate

_SMALLEST_BLOCK = 256
_SIZES_PER_DOUBLING = 8
_MOST_IDLE_BYTES = 1 << 30


class Block:
    """An allocation that goes back to its pool when it is dropped.

    Work on it may still be queued then, but whatever its next user queues comes later.
    """

    def __init__(self, handle: Handle, size: int, returned: collections.deque[_Spare]) -> None:
        self.handle = handle
        # Held only by this, a handle in a garbage cycle would free its memory on the way back.
        weakref.finalize(self, returned.append, (size, handle)).atexit = False


_Spare = tuple[int, Handle]


class Device:
    """A driver with its pool. A process has one for each GPU, which all of its plans share."""

    def __init__(self, name: str, driver: Driver) -> None:
        self.name, self.description, self.target = name, driver.description, driver.target
        self.printer = driver.printer
        self._driver = driver
        self._process = os.getpid()
        self._lock = threading.RLock()
        # A block may be dropped at any moment, so it only joins a queue that needs no lock.
        self._returned = collections.deque[_Spare]()
        self._idle: dict[int, list[Handle]] = {}
        self._idle_bytes = 0

    @contextmanager
    def driver(self) -> Iterator[Driver]:
        require_unforked(self.name, self._process)
        with self._lock:
            yield self._driver

    def block(self, nbytes: int) -> Block:
        step = max(_SMALLEST_BLOCK, (1 << nbytes.bit_length()) // (2 * _SIZES_PER_DOUBLING))
        size = max(1, -(-nbytes // step)) * step
        with self.driver() as driver:
            self._take_back()
            if spare := self._idle.get(size):
                self._idle_bytes -= size
                return Block(spare.pop(), size, self._returned)
            if self._idle_bytes > _MOST_IDLE_BYTES:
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

    def _take_back(self) -> None:
        while self._returned:
            size, handle = self._returned.popleft()
            self._idle.setdefault(size, []).append(handle)
            self._idle_bytes += size

    def _free_idle(self) -> None:
        self._take_back()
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

    def empty(self, form: Form) -> DeviceArray:
        return DeviceArray(self, self.block(form.nbytes), form)

    def copied(self, contents: Contents) -> DeviceArray:
        """A copy in this device's memory, of an array that is anywhere."""
        copy = self.empty(Form(contents.shape, as_dtype(contents.dtype)))
        if not (isinstance(contents, DeviceArray) and contents.device is self):
            self.upload(copy.block, np.asarray(contents))
        elif copy.nbytes:
            with self.driver() as driver:
                driver.copy(contents.block.handle, copy.block.handle, copy.nbytes)
        return copy


class DeviceArray(Resident):
    def __init__(self, device: Device, block: Block, form: Form) -> None:
        super().__init__(form.shape, form.dtype)
        self.device, self.block, self._form = device, block, form

    def read(self) -> Array:
        return self.device.download(self.block, allocate(*self._form))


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
