"""What a pattern's `kernel` callback is told, and what each kind of kernel must offer in return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from zyxc.backends.executable import Form, Routine
from zyxc.backends.protocol import Backend
from zyxc.kernel.template import Schedule


@dataclass(frozen=True)
class Match:
    """One place where a pattern's reference was found, and the machine that it will run on."""

    inputs: tuple[Form, ...]  # each has a shape and a dtype
    outputs: tuple[Form, ...]
    scalars: tuple[float, ...]
    threads: int
    vector_bytes: int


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
