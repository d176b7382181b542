"""The interface of a pattern's `kernel` callback: the `Match` it gets, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from zyxc.backends.executable import Routine
from zyxc.backends.protocol import Backend
from zyxc.graph.node import TensorType
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.template import Schedule

_GPU_VECTOR_BYTES = 16


@dataclass(frozen=True)
class Match:
    """One place where a pattern's reference was found, and the machine that it will run on."""

    inputs: tuple[TensorType, ...]  # each has a shape and a dtype
    outputs: tuple[TensorType, ...]
    scalars: tuple[float, ...]
    threads: int  # in the CPU's pool, or the maximum per work group on a GPU
    vector_bytes: int
    backend: str = "c"
    units: int = 1  # a GPU's compute units
    local_bytes: int = 0  # shared memory per work group on a GPU
    # With `live_sizes`: for each (argument, axis) that varies, the input that holds its size.
    live: Mapping[tuple[int, int], int] = field(default_factory=dict, hash=False)


def match_on(
    backend: Backend,
    inputs: Sequence[TensorType],
    outputs: Sequence[TensorType],
    scalars: Sequence[float],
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
    def default_schedules(self) -> list[Schedule]:
        """Legal schedules, the most promising first. There is at least one."""

    def canonicalize(self, schedule: Mapping[str, object]) -> Schedule | None:
        """The canonical schedule, without keys outside `space`, or None if it is illegal."""

    def routine(self, schedule: Schedule) -> Routine: ...


@runtime_checkable
class Implementable(Protocol):
    """What a `kernel` callback returns."""

    def _implement(self, match: Match, backend: Backend) -> Implementation:
        """Raises if this kernel cannot serve the match or the backend."""
