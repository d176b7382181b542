"""What a pattern's `kernel` callback is told, and what each kind of kernel must offer in return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from zyxc.backends.executable import Form, Routine
from zyxc.backends.protocol import Backend
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.template import Schedule

_GPU_VECTOR_BYTES = 16


@dataclass(frozen=True)
class Match:
    """One place where a pattern's reference was found, and the machine that it will run on."""

    inputs: tuple[Form, ...]  # each has a shape and a dtype
    outputs: tuple[Form, ...]
    scalars: tuple[float, ...]
    threads: int  # of the CPU's pool, or the most in one of a GPU's groups
    vector_bytes: int
    backend: str = "c"
    units: int = 1  # a GPU's, each of which runs whole groups
    local_bytes: int = 0  # that the threads of a GPU's group can share


def match_on(
    backend: Backend, inputs: Sequence[Form], outputs: Sequence[Form], scalars: Sequence[float]
) -> Match:
    place = tuple(inputs), tuple(outputs), tuple(scalars)
    if isinstance(target := backend.target, GpuTarget):
        gpu = backend.name, target.units, target.group_bytes
        return Match(*place, target.group_threads, _GPU_VECTOR_BYTES, *gpu)
    return Match(*place, target.threads, target.vector_bytes)


class Implementation(Protocol):
    """A kernel made for one match and one backend, with any parameters of its own."""

    @property
    def digest(self) -> str:
        """Differs whenever the code does, and is the same in every process."""

    @property
    def space(self) -> Mapping[str, tuple[int, ...]]: ...

    @property
    def guesses(self) -> list[Schedule]:
        """Legal schedules, the most promising first. There is at least one."""

    def settled(self, schedule: Mapping[str, object]) -> Schedule | None:
        """The one spelling of a schedule, less keys not in `space`, or None if it is not legal."""

    def routine(self, schedule: Schedule) -> Routine: ...


@runtime_checkable
class Implementable(Protocol):
    """What a `kernel` callback returns."""

    def _implement(self, match: Match, backend: Backend) -> Implementation:
        """Raises if this kernel cannot serve the match or the backend."""
