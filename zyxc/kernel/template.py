"""Schedule templates. One turns a computation into loop IR; a schedule is its parameters."""

import abc
import functools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from zyxc.kernel.cpu.target import Target, traffic
from zyxc.kernel.ir.computation import Computation
from zyxc.kernel.ir.loops import Buffer, Function

Schedule: TypeAlias = dict[str, int]

_OWN_CACHE, MAIN_MEMORY = 0.25, 2.0  # the time for a byte, against one in the shared cache
SHARED_CACHE_BYTES = 1 << 22  # the most that one tensor can expect to keep there


@dataclass
class LoopModule:
    """The functions and workspaces of a kernel that is being built."""

    functions: list[Function] = field(default_factory=list)
    workspaces: list[Buffer] = field(default_factory=list)


class Template(abc.ABC):
    """Every schedule that `canonicalize` returns gives the same values, rounding aside."""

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
        """Positive features. Computations whose features are close favour the same schedules."""

    @abc.abstractmethod
    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        """`schedule` with each parameter that has no effect fixed, or None if it is not legal."""

    @abc.abstractmethod
    def _heuristic_schedules(self) -> Iterable[Schedule]:
        """Schedules derived from the target, of which at least one is legal."""

    @abc.abstractmethod
    def seconds(self, schedule: Schedule) -> float:
        """An estimate, for when there is no measurement."""

    @abc.abstractmethod
    def build(self, schedule: Schedule, module: LoopModule) -> None:
        """Add the functions, and the workspaces that they need, to `module`."""

    def canonicalize(self, schedule: Mapping[str, object]) -> Schedule | None:
        """The canonical form of an untrusted schedule, or None if it is not legal here."""
        checked = restrict_to_space(self.space, schedule)
        return None if checked is None else self._canonicalize(checked)

    @functools.cached_property
    def default_schedules(self) -> list[Schedule]:
        """Legal schedules worth trying, the best by estimate first."""
        distinct = {tuple(each.items()): each for each in self._heuristic_schedules()}
        canonical = filter(None, map(self.canonicalize, distinct.values()))
        legal = {tuple(schedule.items()): schedule for schedule in canonical}
        return sorted(legal.values(), key=self.seconds)

    @property
    def default(self) -> Schedule:
        return self.default_schedules[0]

    def build_default(self, module: LoopModule) -> None:
        self.build(self.default, module)

    @functools.cached_property
    def _traffic(self) -> int:
        return traffic(self.computation)


class CpuTemplate(Template):
    def __init__(self, computation: Computation, target: Target) -> None:
        super().__init__(computation)
        self.target = target
        self.lanes = target.lanes(computation)
        self.cached: Container[Buffer] = ()  # what the cost model takes to be in the core's cache

    @functools.cached_property
    def _traffic(self) -> int:
        def weight(buffer: Buffer) -> float:
            is_large = buffer.nbytes > SHARED_CACHE_BYTES and not buffer.is_invariant
            return _OWN_CACHE if buffer in self.cached else MAIN_MEMORY if is_large else 1

        return traffic(self.computation, weight)

    @property
    def _thread_counts(self) -> tuple[int, ...]:
        return thread_counts(self.target.threads)


def restrict_to_space(
    space: Mapping[str, tuple[int, ...]], schedule: Mapping[str, object]
) -> Schedule | None:
    """`schedule` restricted to the keys of `space`, or None if a value is not in it."""
    checked = {}
    for name, choices in space.items():
        value = schedule.get(name)
        if type(value) is not int or value not in choices:
            return None
        checked[name] = value
    return checked


def thread_counts(most: int) -> tuple[int, ...]:
    return tuple(sorted({most, *(4**power for power in range(4) if 4**power < most)}))
