"""Timing on a machine that is noisy and whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

# Runs something a number of times, and gives the mean seconds.
Clock: TypeAlias = Callable[[int], float]

_SAMPLE_SECONDS = 3e-4
_MOST_REPEATS = 2000
_RESOLUTION = 1e-9
_ROUNDS = 9
_FEWEST_ROUNDS = 3
_KERNEL_SECONDS = 0.02  # for each contender, after which no more than the fewest rounds are run
_FAR_SLOWER = (3.0, 1.5, 1.25)  # after one round, after two, and after more
WINNING_RATIO = 0.98

_RACE_SECONDS = 0.3
_RACE_SAMPLE_SECONDS = 2e-3
_MOST_RACE_REPEATS = 20  # State that a plan updates drifts, and is put back between samples.


class Duel(NamedTuple):
    challenger: list[float]
    incumbent: list[float]

    @property
    def ratio(self) -> float:
        """The challenger's time over the incumbent's, by the less flattering of two measures.

        Neighbouring samples share the machine's speed, and the fastest have the least noise.
        """
        paired = statistics.median(a / b for a, b in zip(*self, strict=True))
        return max(paired, min(self.challenger) / min(self.incumbent))


def _sampler(clock: Clock, seconds: float, most_repeats: int) -> Callable[[], float]:
    """Warms `clock` up, and gives a function that takes one sample of about `seconds`."""
    repeats = 1
    for _ in range(2):  # A first run is cold, and so suggests too few.
        taken = max(clock(repeats), _RESOLUTION)
        repeats = max(1, min(int(seconds / taken), most_repeats))
        if taken > _KERNEL_SECONDS:
            break
    return lambda: max(clock(repeats), _RESOLUTION)


def _is_enough(samples: list[float]) -> bool:
    is_slow = len(samples) >= _FEWEST_ROUNDS and sum(samples) > _KERNEL_SECONDS
    return is_slow or len(samples) >= _ROUNDS


def alone(clock: Clock) -> list[float]:
    sample = _sampler(clock, _SAMPLE_SECONDS, _MOST_REPEATS)
    samples: list[float] = []
    while not _is_enough(samples):
        samples.append(sample())
    return samples


def duel(challenger: Clock, incumbent: Clock) -> Duel:
    """Time both in turn. A win must be repeated, since among many challengers some are lucky."""
    samplers = [_sampler(each, _SAMPLE_SECONDS, _MOST_REPEATS) for each in (challenger, incumbent)]
    first = _bout(samplers)
    return _bout(samplers) if first.ratio < WINNING_RATIO else first


def _bout(samplers: list[Callable[[], float]]) -> Duel:
    bout = Duel([], [])
    while not _is_enough(bout.challenger):
        rounds = len(bout.challenger)
        for side in (1, 0) if rounds % 2 else (0, 1):
            bout[side].append(samplers[side]())
        if min(bout.challenger) > _FAR_SLOWER[min(rounds, 2)] * min(bout.incumbent):
            break
    return bout


def race(clocks: Sequence[Clock]) -> list[float]:
    """The seconds of each, on a scale that they share."""
    samplers = [_sampler(clock, _RACE_SAMPLE_SECONDS, _MOST_RACE_REPEATS) for clock in clocks]
    rounds: list[list[float]] = []
    deadline = time.monotonic() + _RACE_SECONDS
    while len(rounds) < _FEWEST_ROUNDS or time.monotonic() < deadline:
        order = range(len(clocks))[:: -1 if len(rounds) % 2 else 1]
        taken = {at: samplers[at]() for at in order}
        rounds.append([taken[at] for at in range(len(clocks))])
    # Each round is brought to the speed of a quiet one, which takes the drift out.
    paces = list(map(statistics.geometric_mean, rounds))
    quiet = sorted(paces)[len(paces) // 4]
    return [
        quiet * statistics.median(seconds / pace for seconds, pace in zip(own, paces, strict=True))
        for own in zip(*rounds, strict=True)
    ]
