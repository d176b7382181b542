"""Fitting the cost model to a device's records, so that it errs less on kernels it never timed."""

import collections
import math
import statistics
from collections.abc import Iterable, Mapping

import numpy as np

from zyxc.autotune_db.records import Residual

_MIN_TRIALS = 40
# As if every parameter's value, and every family, had this many more trials that showed no error.
_PRIOR_TRIALS = 6
_OUTLIER = 0.4  # the most that one trial's log error counts for, beside its kernel's others


class Calibration:
    """A ridge regression of log(measured / modelled), by family and by each value of a parameter.

    Parameters are fitted to differences among the trials of one kernel, which drift does not touch.
    """

    def __init__(self, residuals: Iterable[Residual] = ()) -> None:
        self._effects: dict[tuple[str, str, int], float] = {}
        self._offsets: dict[str, float] = {}
        by_kernel: dict[str, list[Residual]] = collections.defaultdict(list)
        for each in residuals:
            by_kernel[each.kernel].append(each)
        self.is_fitted = sum(map(len, by_kernel.values())) >= _MIN_TRIALS
        if self.is_fitted:
            self._fit_effects([own for own in by_kernel.values() if len(own) > 1])
            self._fit_offsets(by_kernel.values())

    def factor(self, family: str, schedule: Mapping[str, int]) -> float:
        """On the modelled time. It is 1 for a typical kernel, however fast the machine is."""
        return math.exp(self._offsets.get(family, 0.0) + self._effect(family, schedule))

    def _effect(self, family: str, schedule: Mapping[str, int]) -> float:
        return sum(self._effects.get((family, *each), 0.0) for each in schedule.items())

    def _fit_effects(self, groups: list[list[Residual]]) -> None:
        names = ((x.family, *pair) for own in groups for x in own for pair in x.schedule.items())
        columns = {name: at for at, name in enumerate(dict.fromkeys(names))}
        gram, moments = _PRIOR_TRIALS * np.eye(len(columns)), np.zeros(len(columns))
        for own in groups:
            features = np.zeros((len(own), len(columns)))
            for row, each in zip(features, own, strict=True):
                row[[columns[each.family, *pair] for pair in each.schedule.items()]] = 1
            features -= features.mean(0)
            errors = np.array([each.error for each in own])
            gram += features.T @ features
            moments += features.T @ np.clip(errors - np.median(errors), -_OUTLIER, _OUTLIER)
        self._effects = dict(zip(columns, np.linalg.solve(gram, moments).tolist(), strict=True))

    def _fit_offsets(self, groups: Iterable[list[Residual]]) -> None:
        left: dict[str, list[float]] = collections.defaultdict(list)
        for first, *_ in groups:
            left[first.family].append(first.error - self._effect(first.family, first.schedule))
        typical = statistics.median(error for own in left.values() for error in own)
        for family, own in left.items():
            trust = len(own) / (len(own) + _PRIOR_TRIALS)
            self._offsets[family] = trust * (statistics.median(own) - typical)
