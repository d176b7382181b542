"""What the planner and the tuner ask of a backend."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from zyxc.backends.executable import Code, Executable, Routine
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array
from zyxc.graph.memory import Contents
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.loops import LoopKernel
from zyxc.kernel.target import Target


class CompileError(BackendError):
    """The code is at fault, and not the machine: it would fail again."""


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


class Fenced(NamedTuple):
    """An argument with bytes on either side, which a kernel must leave alone."""

    whole: Array  # of bytes
    inner: Array
    start: int  # of `inner` in `whole`


class DeviceRunner(Runner, Protocol):
    def probe(self, arguments: Sequence[Fenced]) -> None:
        """Run once on these inputs and outputs, which then show whatever the code did to them."""

    def time(self, outputs: Sequence[Array], repeats: int) -> float:
        """The seconds a run takes, setup aside and past any failed check. It may fill `outputs`."""


class Backend(Protocol):
    name: str
    device: str  # the name, with an index unless that is 0
    description: str  # the chip, for people
    fingerprint: str  # differs wherever timings or binaries could: chip, threads and compiler

    @property
    def target(self) -> Target | GpuTarget: ...

    def render(self, kernel: LoopKernel) -> Routine:
        """The source code of a kernel."""

    def adopt(self, binary: bytes) -> str:
        """Keep a prebuilt binary, and return the name that `Code.library` knows it by."""

    def compile(self, codes: Iterable[Code]) -> None:
        """Put binaries in the cache for those of `codes` that have none, or raise BackendError."""

    def load(self, executable: Executable) -> DeviceRunner:
        """Compiles whatever is missing."""
