"""The thin runtime that a GPU backend supplies."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code
from zyxc.backends.gpu.printer import GpuPrinter
from zyxc.backends.protocol import DeviceLost
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array
from zyxc.kernel.gpu.target import GpuTarget

# The driver's own object for an allocation, which frees it when it is dropped.
Handle: TypeAlias = Any
SPIRV_MAGIC = b"\x03\x02\x23\x07"
# The runs that may wait in a queue, so that a loop which reads nothing stays in flat memory.
MOST_PENDING = 64


class OutOfMemory(BackendError, MemoryError):
    """When `Driver.allocate` raises it, the pool frees what it can and asks again."""


def lost(kind: str, reason: object) -> DeviceLost:
    return DeviceLost(
        f"the {kind} device failed or was lost: {reason}; start the program again, or set "
        "ZYXC_BACKEND=c"
    )


def adopted_binary(code: Code, cache: Cache) -> bytes:
    """The one that `code.library` names."""
    assert code.library
    if (binary := cache.read(code.library)) is None:
        raise BackendError(f"the binary of {code.symbol} has left the cache; freeze again")
    return binary


def in_three_dimensions(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes, 1, 1, 1)[:3]


class Adapter(NamedTuple):
    """A device that a backend has found."""

    description: str
    is_real: bool  # False for a GPU that the CPU emulates
    is_discrete: bool = False  # It has memory of its own.


class Region(NamedTuple):
    handle: Handle
    offset: int  # in bytes, a multiple of the target's `offset_bytes`
    nbytes: int


class Launch(NamedTuple):
    """`code` on its grid. Two arguments may be one region, of which only the later is written."""

    code: Code
    arguments: tuple[Region, ...]


class Batch(Protocol):
    """Launches that are prepared once, and run in order many times."""

    def replace(self, at: int, launch: Launch) -> None:
        """Give a launch other arguments, from the next run on."""

    def submit(self) -> None:
        """Start a run, and return without waiting."""

    def seconds(self, repeats: int) -> float:
        """The mean time of that many runs, by the device's own clock."""


class Driver(Protocol):
    """One device with one queue, so work happens in the order it was asked for.

    One thread calls it at a time, though not always the same one. Failures are BackendErrors.
    Arrays are contiguous bytes, and stand for the start of an allocation, whose size is a multiple
    of 256.
    """

    description: str  # for people, with the driver's version
    target: GpuTarget

    def printer(self) -> GpuPrinter: ...

    def allocate(self, nbytes: int) -> Handle: ...

    def upload(self, handle: Handle, array: Array) -> None:
        """Once this returns, the caller may change `array`."""

    def download(self, handle: Handle, array: Array) -> None:
        """Waits for all earlier work."""

    def copy(self, source: Handle, target: Handle, nbytes: int) -> None: ...

    def finish(self) -> None:
        """Wait for all earlier work, after which the memory of dropped handles is free."""

    def compile(self, codes: Sequence[Code], cache: Cache) -> None:
        """Make `codes` ready to launch, or raise CompileError. `cache` has `Code.library`."""

    def batch(self, launches: Sequence[Launch]) -> Batch:
        """For at least one launch, of compiled code."""


class Platform(Protocol):
    """The module `zyxc.backends.<name>.driver`."""

    def adapters(self) -> list[Adapter]:
        """The best first. With none, it raises BackendError to say why and what would help."""

    def open_driver(self, index: int) -> Driver: ...
