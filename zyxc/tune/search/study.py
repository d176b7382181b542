"""The schedule search for one kernel: seeds, default schedules, local search and Optuna."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from zyxc.backends.executable import Routine
from zyxc.kernel.template import Schedule
from zyxc.tune.records.history import History, Point, point
from zyxc.tune.tunable import Tunable

if TYPE_CHECKING:
    from zyxc.tune.search.optuna_sampler import Sampler

_DEFAULT_SCHEDULES = 3
_SEEDS = 3
_NEAREST = 12  # similar kernels that seeds are taken from
# A schedule that is modelled this many times slower than the incumbent is tried late, or never.
_UNLIKELY_RATIO, _PRUNE_RATIO = 1.15, 2.0
_TRUSTING_TRIALS = 100  # after which the model rules out only the latter
_MAX_ENUMERATED = 512  # enumerate the legal schedules of a space of up to this size
_MAX_SWEEP = 32  # try every legal schedule if there are no more than this
_STEPS, _DOUBT = (-2, -1, 1, 2), 0.03
_ASKS = 12
_DRAWS = 400


class Proposal(NamedTuple):
    kernel: Tunable
    schedule: Schedule
    origin: str


class Study:
    """Seeds and default schedules first, then the incumbent's neighbours and Optuna in turn."""

    def __init__(
        self,
        kernel: Tunable,
        history: History,
        seeds: Iterable[Mapping[str, object]],
        worker: str = "",
        correction: Callable[[Schedule], float] = lambda schedule: 1.0,
    ) -> None:
        """`correction` gives a factor on the cost model's time, and may learn meanwhile."""
        self._correction = correction
        self._name = kernel.key + worker  # so that the workers of a farm draw different points
        self._kernel = kernel
        self._history = history
        self._random = random.Random(self._name)
        self._told: set[Point] = set()
        self._estimates: dict[Point, float | None] = {}
        self._varied: collections.Counter[str] = collections.Counter()
        self._origins: dict[Point, str] = {}
        self._first_with_code: dict[Routine, Point] = {}  # the first schedule that gave each code
        self._ratio = _PRUNE_RATIO
        self._initial = self._starts(seeds)
        for at in history.seconds if len(history.seconds) <= _MAX_SWEEP else ():
            self._code_of(dict(sorted(at)))

    def propose(self) -> Proposal | None:
        """A legal schedule that has not been tried, or None if there is none worth trying."""
        doubt = min(1.0, len(self._history.seconds) / _TRUSTING_TRIALS)
        for ratio in (_UNLIKELY_RATIO + doubt * (_PRUNE_RATIO - _UNLIKELY_RATIO), _PRUNE_RATIO):
            self._ratio = ratio
            for origin, schedules in self._sources():
                for schedule in schedules:
                    if self._is_new(schedule) and self._may_win(schedule) and self._claim(schedule):
                        self._origins[point(schedule)] = origin
                        return Proposal(self._kernel, schedule, origin)
        return None

    def _sources(self) -> Iterator[tuple[str, Iterable[Schedule]]]:
        for origin, schedule in self._initial:
            yield origin, [schedule]
        if self._all_legal is not None and len(self._all_legal) <= _MAX_SWEEP:
            yield "sweep", sorted(self._all_legal, key=self._sweep_order)
            return
        sources = {"neighbour": self._neighbours(), "optuna": self._suggestions()}
        yield from sorted(sources.items(), key=lambda source: self._trials_per_win(source[0]))
        yield "random", self._random_schedules() if self._all_legal is None else self._all_legal

    def _trials_per_win(self, origin: str) -> float:
        """Sources alternate at first; later, the one that finds improvements is favoured."""
        fastest, wins = math.inf, 0
        for at, seconds in self._history.seconds.items():
            wins += seconds < fastest and self._origins.get(at) == origin
            fastest = min(fastest, seconds)
        return list(self._origins.values()).count(origin) / (2 + wins)

    def _is_new(self, schedule: Schedule) -> bool:
        return point(schedule) not in self._origins and not self._history.has(schedule)

    def _claim(self, schedule: Schedule) -> bool:
        """False if its code is that of another schedule, since a parameter may have no effect."""
        self._code_of(self._incumbent)
        code = self._code_of(schedule)
        return code is None or self._first_with_code[code] == point(schedule)

    def _code_of(self, schedule: Schedule) -> Routine | None:
        try:
            routine = self._kernel.routine(schedule)
        except Exception:  # Its trial will say what is wrong.
            return None
        self._first_with_code.setdefault(routine, point(schedule))
        return routine

    def _estimate(self, schedule: Schedule) -> float:
        at = point(schedule)
        if at not in self._estimates:
            self._estimates[at] = self._kernel.estimate(schedule)
        return (self._estimates[at] or 0.0) * self._correction(schedule)

    @property
    def _incumbent(self) -> Schedule:
        best = self._history.best
        return best.schedule if best else self._kernel.default_schedules[0]

    def _may_win(self, schedule: Schedule) -> bool:
        return self._estimate(schedule) <= self._ratio * self._estimate(self._incumbent)

    def _sweep_order(self, schedule: Schedule) -> tuple[int, float]:
        return len(schedule.items() - self._incumbent.items()), self._estimate(schedule)

    def _legal(self, schedules: Iterable[Mapping[str, object]]) -> Iterator[Schedule]:
        return (each for each in map(self._kernel.canonicalize, schedules) if each is not None)

    def _starts(self, seeds: Iterable[Mapping[str, object]]) -> Iterator[tuple[str, Schedule]]:
        fitted = self._legal(map(self._fitted, itertools.islice(seeds, _NEAREST)))
        borrowed = list({point(seed): seed for seed in fitted}.values())[:_SEEDS]
        pairs = itertools.zip_longest(
            [("seed", seed) for seed in borrowed],
            [("guess", default) for default in self._kernel.default_schedules[:_DEFAULT_SCHEDULES]],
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
    def _all_legal(self) -> list[Schedule] | None:
        space = self._kernel.space
        if math.prod(map(len, space.values())) > _MAX_ENUMERATED:
            return None
        every = (dict(zip(space, v, strict=True)) for v in itertools.product(*space.values()))
        return list({point(schedule): schedule for schedule in self._legal(every)}.values())

    def _neighbours(self) -> Iterator[Schedule]:
        """The incumbent with one parameter moved a step or two, the least varied one first.

        The next parameter may move the other way, as when a block grows wider and less deep.
        """
        incumbent, space = self._incumbent, self._kernel.space
        following = dict(itertools.pairwise(space))

        def moved(name: str, steps: int) -> Schedule:
            values = space[name]
            at = values.index(incumbent[name]) if incumbent[name] in values else 0
            return {name: values[min(max(at + steps, 0), len(values) - 1)]}

        for name in sorted(space, key=lambda name: (self._varied[name], self._random.random())):
            self._varied[name] += 1
            moves = [moved(name, steps) for steps in _STEPS]
            if name in following and min(len(space[x]) for x in (name, following[name])) > 3:
                moves += (moved(name, steps) | moved(following[name], -steps) for steps in _STEPS)
            # The model cannot tell close schedules apart, so chance has a say.
            legal = list(self._legal(incumbent | move for move in moves))
            yield from sorted(
                legal, key=lambda x: self._estimate(x) * self._random.gauss(1, _DOUBT)
            )

    @functools.cached_property
    def _sampler(self) -> Sampler:
        from zyxc.tune.search.optuna_sampler import Sampler

        return Sampler(self._kernel.space, f"{self._name} {len(self._history.seconds)}")

    def _suggestions(self) -> Iterator[Schedule]:
        for at, seconds in self._history.seconds.items():
            if at not in self._told:
                self._told.add(at)
                self._sampler.tell(dict(at), seconds)
        for _ in range(_ASKS):
            asked = self._sampler.ask()
            schedule = self._kernel.canonicalize(asked)
            if schedule is None or not self._may_win(schedule):
                self._sampler.tell(asked, math.inf)
            else:
                yield schedule

    def _random_schedules(self) -> Iterator[Schedule]:
        space = self._kernel.space
        return self._legal(
            {name: self._random.choice(values) for name, values in space.items()}
            for _ in range(_DRAWS)
        )
