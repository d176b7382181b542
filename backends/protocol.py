"""The `Backend` and `Runner` interfaces that the planner and the tuner use."""

import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from zyxc.backends.executable import Code, Executable, Routine, Step
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array
from zyxc.graph.host.memory import Contents
from zyxc.kernel.cpu.target import Target
from zyxc.kernel.generator import Allowed, Generator
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.ir.loops import LoopKernel
from zyxc.kernel.lower.fused_op import FusedOp


class CompileError(BackendError):
    """The code is at fault, and not the machine: it would fail again."""


class GeneratorFailed(CompileError):
    """Code of a generator that plans can do without cannot be used here."""

    def __init__(self, names: Sequence[str], reason: str) -> None:
        super().__init__(names, reason)
        self.names, self.reason = names, reason  # The names are for `disable`.

    def __str__(self) -> str:
        return self.reason


class DeviceLost(BackendError):
    """A GPU has failed, perhaps by a kernel's fault, and this process cannot use it again."""


class Runner(Protocol):
    """A loaded program with memory of its own, for one thread at a time."""

    def owned(self, contents: Contents) -> Contents:
        """A copy in the memory that this runner computes in."""

    def bind(self, slot: int, contents: Contents) -> None:
        """Read input `slot` from contiguous `contents`. State is `owned`, and written there."""

    def run(self) -> Sequence[Contents]:
        """New arrays that hold the outputs. A failed check raises, with no state changed."""

    def release(self, count: int) -> None:
        """Keep no host array alive for the outputs, or for the first `count` inputs."""


class GuardedArray(NamedTuple):
    """An argument with guard bytes on either side, to detect out-of-bounds writes."""

    whole: Array  # of bytes
    inner: Array
    start: int  # of `inner` in `whole`


class DeviceRunner(Runner, Protocol):
    def probe(self, arguments: Sequence[GuardedArray]) -> None:
        """Run once, and leave all that the kernel wrote, guard bytes included, in `arguments`."""

    def time(self, outputs: Sequence[Array], repeats: int) -> float:
        """Seconds per run, without prepacks and ignoring failed checks. It may fill `outputs`."""


@runtime_checkable
class Profiler(DeviceRunner, Protocol):
    """A runner that can read a clock between the steps of a run."""

    def profile(self, outputs: Sequence[Array], repeats: int) -> Array:
        """As `time`, for each of the executable's steps. Only those that run code take any."""


class Traits(NamedTuple):
    """What the planner needs to know of a device's memory."""

    has_views: bool  # Otherwise a kernel binds whole allocations.
    lanes: int  # how long an innermost axis should be
    offset_bytes: int = 1  # An argument starts a multiple of this into its buffer.
    max_arguments: int = sys.maxsize


class Backend(Protocol):
    name: str
    device: str  # the name, with an index unless that is 0
    description: str  # the chip, for people
    fingerprint: str  # differs wherever timings or binaries could: chip, threads and compiler
    prelude_digest: str  # of what is compiled with every `Code`, if that is not in the `Code`
    traits: Traits
    is_partial: bool  # Its generators take only some fused ops, so its plans span the host too.
    additions: dict[str, str]  # the version of each generator but the first, by name

    @property
    def target(self) -> Target | GpuTarget:
        """For users' kernels, which are laid over a CPU's threads or a GPU's groups."""

    def generators(self, fused_op: FusedOp, allowed: Allowed) -> Iterator[Generator]:
        """The backend's own, and then any others that can write the kernel. They compete."""

    def plain(self, fused_op: FusedOp) -> Generator | None:
        """The simplest generator, if it should stand in for the interpreter at large sizes."""

    def merged(self, steps: Sequence[Step], inputs: Container[int], allowed: Allowed) -> list[Step]:
        """Steps with the same effect, and perhaps fewer. There are no jumps among them."""

    def render(self, kernel: LoopKernel) -> Routine:
        """The source code of a kernel."""

    def adopt(self, binary: bytes) -> str:
        """Keep a prebuilt binary, and return the name that `Code.library` knows it by."""

    def compile(self, codes: Iterable[Code]) -> None:
        """Put binaries in the cache for those of `codes` that have none, or raise BackendError."""

    def load(self, executable: Executable) -> DeviceRunner:
        """Compiles whatever is missing."""
