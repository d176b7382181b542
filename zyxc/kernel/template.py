"""A template turns one computation into loops. A schedule is its parameters, as plain data."""

import abc
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from zyxc.kernel.computation import Computation
from zyxc.kernel.loops import Buffer, Function
from zyxc.kernel.target import Target

Schedule: TypeAlias = dict[str, int]


@dataclass
class Built:
    functions: list[Function] = field(default_factory=list)
    workspaces: list[Buffer] = field(default_factory=list)


class Template(abc.ABC):
    """Every schedule that `settled` returns gives the same values, rounding aside."""

    name: ClassVar[str]

    def __init__(self, computation: Computation) -> None:
        self.computation = computation

    @property
    @abc.abstractmethod
    def space(self) -> dict[str, tuple[int, ...]]:
        """The values that each parameter may take, in ascending order."""

    @property
    @abc.abstractmethod
    def sizes(self) -> tuple[int, ...]:
        """Positive numbers that are close for computations which like the same schedules."""

    @abc.abstractmethod
    def _settle(self, schedule: Schedule) -> Schedule | None:
        """`schedule` with each parameter that has no effect fixed, or None if it is not legal."""

    @abc.abstractmethod
    def _guesses(self) -> Iterable[Schedule]:
        """Schedules derived from the target, of which at least one is legal."""

    @abc.abstractmethod
    def seconds(self, schedule: Schedule) -> float:
        """An estimate, for when there is no measurement."""

    @abc.abstractmethod
    def build(self, schedule: Schedule, built: Built) -> None:
        """Add the functions, and the workspaces that they need, to `built`."""

    def settled(self, schedule: Mapping[str, object]) -> Schedule | None:
        """The one spelling of a schedule from anywhere, or None if it is not legal here."""
        checked = chosen_from(self.space, schedule)
        return None if checked is None else self._settle(checked)

    @functools.cached_property
    def guesses(self) -> list[Schedule]:
        """Legal schedules worth trying, the best by estimate first."""
        legal = {tuple(s.items()): s for guess in self._guesses() if (s := self.settled(guess))}
        return sorted(legal.values(), key=self.seconds)

    @property
    def default(self) -> Schedule:
        return self.guesses[0]


class CpuTemplate(Template):
    def __init__(self, computation: Computation, target: Target) -> None:
        super().__init__(computation)
        self.target = target
        self.lanes = target.lanes(computation)

    @property
    def _thread_counts(self) -> tuple[int, ...]:
        return thread_counts(self.target.threads)


def chosen_from(
    space: Mapping[str, tuple[int, ...]], schedule: Mapping[str, object]
) -> Schedule | None:
    """What `schedule` has for the parameters of `space`, if each is among its choices."""
    checked = {}
    for name, choices in space.items():
        value = schedule.get(name)
        if type(value) is not int or value not in choices:
            return None
        checked[name] = value
    return checked


def thread_counts(most: int) -> tuple[int, ...]:
    return tuple(sorted({most, *(4**power for power in range(4) if 4**power < most)}))
