"""Runtime checks on a GPU. A failure sets a flag that halts later kernels, with no host sync."""

import functools

import numpy as np

from zyxc.backends.executable import Code
from zyxc.backends.gpu.memory import Block, Device
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.index import ZERO
from zyxc.kernel.ir.loops import Access, Buffer, Space


@functools.cache
def check_kernel(device: Device) -> Code:
    """A kernel that takes a check's Bool, that check's own flag, and the halt flag."""
    failed = Buffer("failed", DType.Bool, 1, Space.INPUT)
    own, shared = (Buffer(name, DType.I32, 1, Space.OUTPUT) for name in ("own", "shared"))
    builder = Builder()
    has_failed = builder.cast(builder.load(Access(failed, ZERO)), DType.I32)
    earlier = builder.load(Access(shared, ZERO))
    builder.store(Access(own, ZERO), has_failed)
    builder.store(Access(shared, ZERO), builder.apply(Op.OR, earlier, has_failed))
    return device.printer().code(builder.function, (failed, own, shared))


class Flag:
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
