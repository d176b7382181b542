"""The protocol for a kernel that can be tuned, and its implementation for generated kernels."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Protocol

from zyxc.backends.executable import Routine
from zyxc.backends.protocol import Backend
from zyxc.kernel.generator import Allowed, Generator
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.kernel.template import Schedule


class Tunable(Protocol):
    """A way to compute a fused op, with parameters."""

    @property
    def fused_op(self) -> FusedOp:
        """What it must compute, and the memory layouts of its arguments."""

    @property
    def key(self) -> str:
        """Identifies the computation: kernels with the same key share their records."""

    @property
    def family(self) -> str:
        """Kernels of a family have the same parameters, so their records can seed each other."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The problem sizes, which give the distance between kernels of a family."""

    @property
    def space(self) -> Mapping[str, tuple[int, ...]]: ...

    @property
    def default_schedules(self) -> Sequence[Schedule]:
        """Legal schedules, the most promising first. There is at least one."""

    @property
    def is_strict(self) -> bool:
        """Whether to check it on normal, large and special values too, as for a user's code."""

    def canonicalize(self, schedule: Mapping[str, object]) -> Schedule | None:
        """The canonical form of an untrusted schedule, or None if it is not legal here."""

    def estimate(self, schedule: Schedule) -> float | None:
        """Modelled seconds, if there is a model."""

    def routine(self, schedule: Schedule) -> Routine: ...


def code_digest(kernel: Tunable, schedule: Schedule, backend: Backend) -> str:
    """A digest of the schedule's current code. A trial is valid only for the code that it ran."""
    try:
        code = kernel.routine(schedule).identity
    except Exception as error:  # The failure stays on record until the generator is fixed.
        code = type(error).__name__
    return hashlib.sha256(f"{backend.prelude_digest}{code}".encode()).hexdigest()[:32]


class Generated:
    """The kernel that one generator writes for a fused op."""

    is_strict = False

    def __init__(self, generator: Generator, backend: Backend) -> None:
        self.generator, self.fused_op = generator, generator.fused_op
        self.key = f"{generator.name or 1}-{self.fused_op.digest[:32]}"  # as records spell it
        self._backend = backend
        self._routines: dict[tuple[tuple[str, int], ...], Routine] = {}

    @classmethod
    def of(cls, fused_op: FusedOp, backend: Backend) -> Generated:
        """By the backend's own generator."""
        return cls(next(backend.generators(fused_op, Allowed())), backend)

    @property
    def family(self) -> str:
        return self.generator.template.name

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.generator.template.sizes

    @property
    def space(self) -> Mapping[str, tuple[int, ...]]:
        return self.generator.template.space

    @property
    def default_schedules(self) -> list[Schedule]:
        return self.generator.template.default_schedules

    def canonicalize(self, schedule: Mapping[str, object]) -> Schedule | None:
        return self.generator.template.canonicalize(schedule)

    def estimate(self, schedule: Schedule) -> float | None:
        return None if self.generator.is_library else self.generator.seconds(schedule)

    def routine(self, schedule: Schedule) -> Routine:
        key = tuple(sorted(schedule.items()))
        if key not in self._routines:
            self._routines[key] = self._backend.render(self.generator.kernel(schedule))
        return self._routines[key]
