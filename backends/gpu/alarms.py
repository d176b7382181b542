"""Checks on a device. One that fails stops the kernels after it, with no trip to the host."""

from __future__ import annotations

import functools

import numpy as np

from zyxc.backends.executable import Code
from zyxc.backends.gpu.memory import Block, Device
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.builder import Builder
from zyxc.kernel.index import ZERO
from zyxc.kernel.loops import Access, Buffer, Space


@functools.cache
def checking_code(device: Device) -> Code:
    """Takes a check's Bool, the word that remembers it, and the word that halts later kernels."""
    failed = Buffer("failed", DType.Bool, 1, Space.INPUT)
    own, shared = (Buffer(name, DType.I32, 1, Space.OUTPUT) for name in ("own", "shared"))
    builder = Builder()
    verdict = builder.cast(builder.load(Access(failed, ZERO)), DType.I32)
    earlier = builder.load(Access(shared, ZERO))
    builder.store(Access(own, ZERO), verdict)
    builder.store(Access(shared, ZERO), builder.apply(Op.OR, earlier, verdict))
    return device.printer().code(builder.function, (failed, own, shared))


class Word:
    """One I32 in a device's memory, at first zero."""

    nbytes = DType.I32.itemsize

    def __init__(self, device: Device) -> None:
        self._device = device
        self.block: Block = device.block(self.nbytes)
        self.clear()

    def clear(self) -> None:
        self._device.upload(self.block, np.zeros(1, np.int32))

    def is_set(self) -> bool:
        return bool(self._device.download(self.block, np.empty(1, np.int32)))
