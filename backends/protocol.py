"""What the planner and the tuner ask of a backend."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from zyxc.backends.executable import Code, Executable, Routine
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array
from zyxc.kernel.loops import LoopKernel
from zyxc.kernel.target import Target


class CompileError(BackendError):
    """The code is at fault, and not the machine: it would fail again."""


class Runner(Protocol):
    """A loaded program with memory of its own, for one thread at a time."""

    def bind(self, slot: int, array: Array) -> None:
        """Read input `slot` from the contiguous `array`, and write it there if it is state."""

    def run(self) -> list[Array]:
        """New arrays that hold the outputs. A failed check raises, with no state changed."""


class DeviceRunner(Runner, Protocol):
    def time(self, outputs: Sequence[Array], repeats: int) -> float:
        """Run into the given arrays, past any failed check. The seconds a run took, setup aside."""


class Backend(Protocol):
    name: str
    description: str  # the chip, for people
    fingerprint: str  # differs wherever timings or binaries could: chip, threads and compiler
    target: Target

    def render(self, kernel: LoopKernel) -> Routine:
        """The source code of a kernel."""

    def adopt(self, binary: bytes) -> str:
        """Keep a prebuilt binary, and return the name that `Code.library` knows it by."""

    def compile(self, codes: Iterable[Code]) -> None:
        """Put binaries in the cache for those of `codes` that have none, or raise BackendError."""

    def load(self, executable: Executable) -> DeviceRunner:
        """Compiles whatever is missing."""
