"""The emulated GPU's memory, and the work that waits in its streams and graphs."""

import ctypes
import mmap
import re
import struct
from typing import NamedTuple

from tests.cuda.emulator import kernels

MEMORY_BYTES = 4 << 30
SOURCE_MARK = b"source:"


class Memory:
    """Each allocation starts as NaN, and ends at a page that may not be touched."""

    def __init__(self):
        self.sizes, self._mappings = {}, {}

    def allocate(self, nbytes):
        padded = -(-nbytes // 256) * 256
        fence = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE
        mapping = mmap.mmap(-1, fence + mmap.PAGESIZE, mmap.MAP_PRIVATE)
        end = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + fence
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0)
        ctypes.memset(address := end - padded, 0xFF, padded)
        self.sizes[address], self._mappings[address] = nbytes, mapping
        return address

    def free(self, address):
        del self.sizes[address]
        self._mappings.pop(address).close()

    def holds(self, address, nbytes):
        sizes = self.sizes.items()
        return any(0 <= address - start <= size - nbytes for start, size in sizes)


def with_source(image, code):
    """Machine code cannot be run here, so its source goes after its end."""
    source = "\n".join([*(code.support or ()), code.source])
    source += f"# shared: {image.shared_bytes}" if code.language else ""
    return image._replace(contents=image.contents + SOURCE_MARK + source.encode() + b"\0")


def kernel_of(source, warp=32):
    if not source.startswith("# Triton"):
        return kernels.Kernel(source, warp)
    from tests.cuda.emulator import interpreted

    source, _, needed = source.rpartition("# shared: ")
    kernel = interpreted.Kernel(source, warp)
    kernel.shared_bytes = int(needed)
    return kernel


class Module(NamedTuple):
    image: bytes
    kernel: kernels.Kernel

    @classmethod
    def at(cls, address):
        """None unless there is a cubin or PTX, with its source."""
        size = len(ctypes.string_at(address)) + 1
        if ctypes.string_at(address).startswith(b"\x7fELF"):
            header = struct.unpack("<32xQQ6xHHHH2x", ctypes.string_at(address, 64))
            size = max(header[0] + header[2] * header[3], header[1] + header[4] * header[5])
        elif b".entry" not in ctypes.string_at(address):
            return None
        _, mark, source = ctypes.string_at(address + size).partition(SOURCE_MARK)
        return cls(ctypes.string_at(address, size), kernel_of(source.decode())) if mark else None

    def defines(self, symbol):
        return bool(re.search(rb"(\.text\.|\.entry )%s[\0(]" % re.escape(symbol), self.image))


class Launch(NamedTuple):
    function: int  # its handle
    kernel: kernels.Kernel
    groups: tuple
    threads: tuple
    addresses: tuple
    shared_bytes: int

    def __call__(self):
        if self.shared_bytes < getattr(self.kernel, "shared_bytes", 0):
            return False
        return self.kernel.run(self.groups, self.threads, self.addresses)


class Graph:
    """A node's work is a launch, another graph, or a function that gives False after a fault."""

    def __init__(self, work=(), after=()):
        self.work, self.after = dict(work), dict(after)  # by the handles of the nodes

    def clone(self):
        return Graph(self.work, self.after)

    def in_order(self):
        """The latest node that can run goes first, so that a missing edge shows."""
        done = {}
        while waiting := [node for node in self.work if node not in done]:
            node = next(x for x in reversed(waiting) if all(y in done for y in self.after[x]))
            work = self.work[node]
            done[node] = work.in_order() if isinstance(work, Graph) else [work]
        return [each for steps in done.values() for each in steps]


class Stream:
    """Nothing runs until the host waits for it, so that a missing wait shows."""

    def __init__(self):
        self.queue, self.capture = [], None

    def drain(self, until=lambda: False):
        """Whether all ended without a fault."""
        launched = (each.kernel for each in self.queue if isinstance(each, Launch))
        kernels.build(each for each in launched if isinstance(each, kernels.Kernel))
        while self.queue and not until():
            if self.queue.pop(0)() is False:
                self.queue.clear()
                return False
        return True
