"""The speedup that tuning has found for a kernel, computed from its trials."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from zyxc.autotune_db import Trial
from zyxc.tune.records.history import History, Point, point


class TuningSummary(NamedTuple):
    trials: int
    rejected: int
    seconds: float | None  # of the best schedule
    speedup: float  # of that schedule over the first one


def summarize(trials: Iterable[Trial]) -> TuningSummary:
    """Summarize one kernel's trials on one device, which are given oldest first.

    Only a change of schedule counts as a speedup, not a faster retiming of the same one. Times from
    before the kernel's code changed are not comparable with later ones.
    """
    history, speedup, tried = History(), 1.0, set[Point]()
    codes: dict[Point, str] = {}
    for trial in trials:
        tried.add(at := point(trial.schedule))
        if codes.setdefault(at, trial.code) != trial.code:
            history, codes = History(), {at: trial.code}
        before = history.best
        history.note(replace(trial, code=""))
        if before and (after := history.best) and after.schedule != before.schedule:
            speedup *= before.seconds / after.seconds
    seconds = history.best.seconds if history.best else None
    return TuningSummary(len(tried), len(history.reasons), seconds, speedup)
