"""Which schedules of one kernel to try next."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from zyxc.backends.executable import Routine
from zyxc.kernel.template import Schedule
from zyxc.tune.ledger import History, Point, point
from zyxc.tune.tunable import Tunable

if TYPE_CHECKING:
    from zyxc.tune.sampler import Sampler

_GUESSES = 5
_SEEDS = 3
_NEAREST = 12  # relatives, among which the seeds are sought
_HOPELESS = 2.0  # times the estimate of the incumbent
_LISTABLE = 512  # points of a space, for its legal schedules to be listed
_FEW = 32  # legal schedules, for all of them to be tried in turn
_ASKS = 12
_DRAWS = 400


class Proposal(NamedTuple):
    kernel: Tunable
    schedule: Schedule
    origin: str


class Study:
    """Seeds and guesses first. Then neighbours of the incumbent and Optuna's points take turns."""

    def __init__(
        self,
        kernel: Tunable,
        history: History,
        seeds: Iterable[Mapping[str, object]],
        worker: str = "",
    ) -> None:
        self._name = kernel.key + worker  # so that the workers of a farm draw different points
        self._kernel = kernel
        self._history = history
        self._random = random.Random(self._name)
        self._told: set[Point] = set()
        self._estimates: dict[Point, float | None] = {}
        self._varied: collections.Counter[str] = collections.Counter()
        self._origins: dict[Point, str] = {}
        self._spellings: dict[Routine, Point] = {}  # the first schedule that gave each code
        self._opening = self._openings(seeds)
        for at in history.seconds if len(history.seconds) <= _FEW else ():
            self._code_of(dict(sorted(at)))

    def propose(self) -> Proposal | None:
        """A legal schedule that has not been tried, or None if there is none worth trying."""
        for origin, schedules in self._sources():
            for schedule in schedules:
                if self._is_new(schedule) and self._has_hope(schedule) and self._claim(schedule):
                    self._origins[point(schedule)] = origin
                    return Proposal(self._kernel, schedule, origin)
        return None

    def _sources(self) -> Iterator[tuple[str, Iterable[Schedule]]]:
        for origin, schedule in self._opening:
            yield origin, [schedule]
        if self._all is not None and len(self._all) <= _FEW:
            yield "sweep", sorted(self._all, key=self._promise)
            return
        turns = {"neighbour": self._neighbours(), "optuna": self._suggestions()}
        yield from sorted(turns.items(), key=lambda turn: self._trials_per_win(turn[0]))
        yield "random", self._draws() if self._all is None else self._all

    def _trials_per_win(self, origin: str) -> float:
        """By turns to begin with, and then in favour of the source that finds improvements."""
        fastest, wins = math.inf, 0
        for at, seconds in self._history.seconds.items():
            wins += seconds < fastest and self._origins.get(at) == origin
            fastest = min(fastest, seconds)
        return list(self._origins.values()).count(origin) / (2 + wins)

    def _is_new(self, schedule: Schedule) -> bool:
        return point(schedule) not in self._history.seconds and point(schedule) not in self._origins

    def _claim(self, schedule: Schedule) -> bool:
        """False if its code is that of another schedule, since a parameter may have no effect."""
        self._code_of(self._incumbent)
        code = self._code_of(schedule)
        return code is None or self._spellings[code] == point(schedule)

    def _code_of(self, schedule: Schedule) -> Routine | None:
        try:
            routine = self._kernel.routine(schedule)
        except Exception:  # Its trial will say what is wrong.
            return None
        self._spellings.setdefault(routine, point(schedule))
        return routine

    def _estimate(self, schedule: Schedule) -> float:
        at = point(schedule)
        if at not in self._estimates:
            self._estimates[at] = self._kernel.estimate(schedule)
        return self._estimates[at] or 0.0

    @property
    def _incumbent(self) -> Schedule:
        return self._history.best.schedule if self._history.best else self._kernel.guesses[0]

    def _has_hope(self, schedule: Schedule) -> bool:
        return self._estimate(schedule) <= _HOPELESS * self._estimate(self._incumbent)

    def _promise(self, schedule: Schedule) -> tuple[int, float]:
        return len(schedule.items() - self._incumbent.items()), self._estimate(schedule)

    def _legal(self, schedules: Iterable[Mapping[str, object]]) -> Iterator[Schedule]:
        return (settled for s in schedules if (settled := self._kernel.settled(s)) is not None)

    def _openings(self, seeds: Iterable[Mapping[str, object]]) -> Iterator[tuple[str, Schedule]]:
        fitted = self._legal(map(self._fitted, itertools.islice(seeds, _NEAREST)))
        borrowed = list({point(seed): seed for seed in fitted}.values())[:_SEEDS]
        pairs = itertools.zip_longest(
            [("seed", seed) for seed in borrowed],
            [("guess", guess) for guess in self._kernel.guesses[:_GUESSES]],
        )
        return filter(None, itertools.chain.from_iterable(pairs))

    def _fitted(self, seed: Mapping[str, object]) -> Schedule:
        """Another kernel's schedule, with the nearest value that each parameter can take here."""
        fitted = dict(self._incumbent)
        for name, values in self._kernel.space.items():
            if type(wanted := seed.get(name)) is int:
                fitted[name] = min((abs(value - wanted), value) for value in values)[1]
        return fitted

    @functools.cached_property
    def _all(self) -> list[Schedule] | None:
        space = self._kernel.space
        if math.prod(map(len, space.values())) > _LISTABLE:
            return None
        every = (dict(zip(space, v, strict=True)) for v in itertools.product(*space.values()))
        return list({point(schedule): schedule for schedule in self._legal(every)}.values())

    def _neighbours(self) -> Iterator[Schedule]:
        """The incumbent with one parameter moved a step or two, the least varied one first."""
        incumbent, space = self._incumbent, self._kernel.space
        for name in sorted(space, key=lambda name: (self._varied[name], self._random.random())):
            self._varied[name] += 1
            values = space[name]
            at = values.index(incumbent[name]) if incumbent[name] in values else 0
            near = [value for to, value in enumerate(values) if 0 < abs(to - at) <= 2]
            self._random.shuffle(near)
            yield from sorted(self._legal(incumbent | {name: v} for v in near), key=self._estimate)

    @functools.cached_property
    def _sampler(self) -> Sampler:
        from zyxc.tune.sampler import Sampler

        return Sampler(self._kernel.space, f"{self._name} {len(self._history.seconds)}")

    def _suggestions(self) -> Iterator[Schedule]:
        for at, seconds in self._history.seconds.items():
            if at not in self._told:
                self._told.add(at)
                self._sampler.tell(dict(at), seconds)
        for _ in range(_ASKS):
            asked = self._sampler.ask()
            schedule = self._kernel.settled(asked)
            if schedule is None or not self._has_hope(schedule):
                self._sampler.tell(asked, math.inf)
            else:
                yield schedule

    def _draws(self) -> Iterator[Schedule]:
        space = self._kernel.space
        return self._legal(
            {name: self._random.choice(values) for name, values in space.items()}
            for _ in range(_DRAWS)
        )
