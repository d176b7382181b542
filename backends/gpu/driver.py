"""The interface that a GPU backend implements: `Driver` and its types."""

import collections
import functools
import linecache
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeAlias

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code
from zyxc.backends.gpu.printer import GpuPrinter
from zyxc.backends.protocol import DeviceLost
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array
from zyxc.kernel.generator import Allowed, Generator
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.lower.fused_op import FusedOp

# The driver's own object for an allocation, which frees it when it is dropped.
Handle: TypeAlias = Any
SPIRV_MAGIC = b"\x03\x02\x23\x07"
# The runs that may wait in a queue, so that a loop which reads no result uses bounded memory.
MAX_PENDING = 64


class OutOfMemory(BackendError, MemoryError):
    """When `Driver.allocate` raises it, the pool frees what it can and asks again."""


def device_lost(kind: str, reason: object) -> DeviceLost:
    return DeviceLost(
        f"the {kind} device failed or was lost: {reason}; start the program again, or set "
        "ZYXC_BACKEND=c"
    )


def adopted_binary(code: Code, cache: Cache) -> bytes:
    """The prebuilt binary that `code.library` names."""
    assert code.library
    if (binary := cache.read(code.library)) is None:
        raise BackendError(f"the binary of {code.symbol} has left the cache; freeze again")
    return binary


@contextmanager
def default_variable(name: str, value: str | None) -> Iterator[None]:
    """Set an environment variable for a driver's loader to read, unless the user has."""
    if value is None or name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


def executed(code: Code, **names: object) -> dict[str, Any]:
    """The definitions of generated Python. Its compiler finds their source through `linecache`."""
    file = f"<zyxc {code.digest}>"
    linecache.cache[file] = len(code.source), None, code.source.splitlines(keepends=True), file
    names["__name__"] = "zyxc_generated"
    exec(compile(code.source, file, "exec"), names)
    return names


def in_three_dimensions(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes, 1, 1, 1)[:3]


class _Releasing(Protocol):
    dropped: collections.deque[Callable[[], object]]


class Owned:
    """A driver resource. Once this is dropped, the context's next user releases it.

    That cannot be done at once: it may be dropped in any thread, and during a stream capture.
    """

    def __init__(self, context: _Releasing, value: Any, release: Callable[[Any], object]) -> None:
        self.value, self._dropped = value, context.dropped
        self._release = functools.partial(release, value)

    def __del__(self) -> None:
        self._dropped.append(self._release)


class Adapter(NamedTuple):
    """A device that a backend has found."""

    description: str
    is_real: bool  # False for a GPU that the CPU emulates
    is_discrete: bool = False  # It has memory of its own.


class Addition(NamedTuple):
    """A generator that a backend has, other than the one for the loop IR."""

    name: str
    version: str
    make: Callable[[FusedOp, Allowed], Generator]


class Region(NamedTuple):
    handle: Handle
    offset: int  # in bytes, a multiple of the target's `offset_bytes`
    nbytes: int


class Launch(NamedTuple):
    """`code` on its grid. Two arguments may alias, and then only the later one is written."""

    code: Code
    arguments: tuple[Region, ...]
    after: tuple[int, ...] = ()  # the earlier launches of its batch that it must wait for


class Batch(Protocol):
    """Launches that are prepared once and run many times, in any order that `after` allows."""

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
    additions: Sequence[Addition]

    def printer(self) -> GpuPrinter | None:
        """None if it cannot run the loop IR. The host then runs what its `additions` cannot."""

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
