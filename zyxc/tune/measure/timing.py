"""Timing by interleaved comparison, which tolerates noise and drifting clock speed."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from zyxc.graph.dtypes import Array

# Runs something a number of times, and gives the mean seconds.
Clock: TypeAlias = Callable[[int], float]
StepClock: TypeAlias = Callable[[int], Array]  # the same, for each step of a plan

_SAMPLE_SECONDS = 3e-4
_MAX_REPEATS = 2000
_RESOLUTION = 1e-9
_ROUNDS = 9
_MIN_ROUNDS = 3
_KERNEL_SECONDS = 0.02  # for each kernel; beyond this, only `_MIN_ROUNDS` are run
_FAR_SLOWER = (3.0, 1.5, 1.25)  # ratios that end a comparison after 1, 2 and more rounds
WINNING_RATIO = 0.98

_PLAN_SAMPLE_SECONDS = 2e-3
_MAX_PLAN_REPEATS = 20  # State that a plan updates drifts, so it is reset between samples.
_PLAN_ROUNDS, _MAX_PLAN_ROUNDS = 12, 200
_OUTLIER = 0.3  # the most that one round adds to the spread of a ratio's logarithm
_LEAST_GAIN = 0.01


class Comparison(NamedTuple):
    challenger: list[float]
    incumbent: list[float]

    @property
    def ratio(self) -> float:
        """The challenger's time over the incumbent's: the worse of two estimates.

        Adjacent samples share the machine's speed, and the fastest samples have the least noise.
        """
        paired = statistics.median(a / b for a, b in zip(*self, strict=True))
        return max(paired, min(self.challenger) / min(self.incumbent))


def _sampler(clock: Clock, seconds: float, max_repeats: int) -> Callable[[], float]:
    """Warms `clock` up, and gives a function that takes one sample of about `seconds`."""
    repeats = 1
    for _ in range(2):  # A first run is cold, and so suggests too few.
        taken = max(clock(repeats), _RESOLUTION)
        repeats = max(1, min(int(seconds / taken), max_repeats))
        if taken > _KERNEL_SECONDS:
            break
    return lambda: max(clock(repeats), _RESOLUTION)


def _is_enough(samples: list[float]) -> bool:
    is_slow = len(samples) >= _MIN_ROUNDS and sum(samples) > _KERNEL_SECONDS
    return is_slow or len(samples) >= _ROUNDS


def time_alone(clock: Clock) -> list[float]:
    sample = _sampler(clock, _SAMPLE_SECONDS, _MAX_REPEATS)
    samples: list[float] = []
    while not _is_enough(samples):
        samples.append(sample())
    return samples


def compare(challenger: Clock, incumbent: Clock) -> Comparison:
    """Time both alternately. A win must repeat, since among many challengers some are lucky."""
    samplers = [_sampler(each, _SAMPLE_SECONDS, _MAX_REPEATS) for each in (challenger, incumbent)]
    first = _compare_once(samplers)
    return _compare_once(samplers) if first.ratio < WINNING_RATIO else first


def _compare_once(samplers: list[Callable[[], float]]) -> Comparison:
    comparison = Comparison([], [])
    while not _is_enough(comparison.challenger):
        rounds = len(comparison.challenger)
        for side in (1, 0) if rounds % 2 else (0, 1):
            comparison[side].append(samplers[side]())
        if min(comparison.challenger) > _FAR_SLOWER[min(rounds, 2)] * min(comparison.incumbent):
            break
    return comparison


class Duration(NamedTuple):
    """Of a race, in seconds."""

    usual: float
    longest: float  # if the usual time gives few rounds


def interleaved(clocks: Sequence[StepClock], duration: Duration) -> list[Array]:
    """Read all of `clocks` in rounds. Each gets a row for each round."""
    began, rounds = time.perf_counter(), list[list[Array]]()
    repeats = 1
    while len(rounds) < _MAX_PLAN_ROUNDS:
        allowed = duration.longest if len(rounds) < _PLAN_ROUNDS else duration.usual
        if len(rounds) >= _MIN_ROUNDS and time.perf_counter() - began > allowed:
            break
        order = range(len(clocks))[:: -1 if len(rounds) % 2 else 1]
        taken = {at: clocks[at](repeats) for at in order}
        once = max(float(taken[0].sum()), _RESOLUTION)
        wanted = min(int(_PLAN_SAMPLE_SECONDS / once), _MAX_PLAN_REPEATS)
        if not rounds and wanted > repeats:
            repeats = wanted
        else:
            rounds.append([taken[at] for at in range(len(clocks))])
    return [np.array(own) for own in zip(*rounds, strict=True)]


class Ratio(NamedTuple):
    """One time over another, from samples that were taken in pairs."""

    median: float
    error: float  # the standard error of its logarithm

    @classmethod
    def of(cls, samples: Array, baseline: Array) -> "Ratio":
        logs = np.log(np.maximum(samples, _RESOLUTION) / np.maximum(baseline, _RESOLUTION))
        middle = float(np.median(logs))
        spread = float(np.minimum(abs(logs - middle), _OUTLIER).sum()) / max(1, len(logs) - 1)
        return cls(math.exp(middle), math.pi / 2 * spread / math.sqrt(len(logs)))

    @property
    def cautious(self) -> float:
        """Below 1 only for a likely gain, and then understated: among many, some are lucky."""
        upper = self.median * math.exp(self.error)
        return upper if upper < 1 - _LEAST_GAIN else max(self.median, 1.001)

    @property
    def is_clear_win(self) -> bool:
        return self.median * math.exp(2 * self.error) < 1
