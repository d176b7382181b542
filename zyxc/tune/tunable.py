"""What the tuner needs of a kernel, and the generated kernels as such."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Protocol

from zyxc.backends.executable import Routine
from zyxc.backends.protocol import Backend
from zyxc.kernel import GENERATOR_VERSION
from zyxc.kernel.generator import Generator
from zyxc.kernel.lowering import Piece
from zyxc.kernel.template import Schedule


class Tunable(Protocol):
    """A way to compute a piece of the graph, with parameters."""

    @property
    def piece(self) -> Piece:
        """What it must compute, and how its arguments lie in memory."""

    @property
    def key(self) -> str:
        """Names its content: kernels with one key share their records."""

    @property
    def family(self) -> str:
        """Kernels of a family have the same parameters, so their records can seed each other."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """What tells near from far within the family."""

    @property
    def space(self) -> Mapping[str, tuple[int, ...]]: ...

    @property
    def guesses(self) -> list[Schedule]:
        """Legal schedules, the most promising first. There is at least one."""

    @property
    def is_strict(self) -> bool:
        """Whether to check it on normal, large and special values too, as for a user's code."""

    def settled(self, schedule: Mapping[str, object]) -> Schedule | None:
        """The one spelling of a schedule from anywhere, or None if it is not legal here."""

    def estimate(self, schedule: Schedule) -> float | None:
        """Modelled seconds, if there is a model."""

    def routine(self, schedule: Schedule) -> Routine: ...


class Generated:
    """The kernel that zyxc writes for a piece."""

    is_strict = False

    def __init__(self, piece: Piece, backend: Backend) -> None:
        self.piece = piece
        self.key = f"{GENERATOR_VERSION}-{piece.digest[:32]}"
        self._backend = backend
        self._routines: dict[tuple[tuple[str, int], ...], Routine] = {}

    @functools.cached_property
    def generator(self) -> Generator:
        return Generator(self.piece, self._backend.target)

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
    def guesses(self) -> list[Schedule]:
        return self.generator.template.guesses

    def settled(self, schedule: Mapping[str, object]) -> Schedule | None:
        return self.generator.template.settled(schedule)

    def estimate(self, schedule: Schedule) -> float:
        return self.generator.seconds(schedule)

    def routine(self, schedule: Schedule) -> Routine:
        key = tuple(sorted(schedule.items()))
        if key not in self._routines:
            self._routines[key] = self._backend.render(self.generator.kernel(schedule))
        return self._routines[key]
