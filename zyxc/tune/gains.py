"""What tuning has done for a kernel, read from its trials."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from zyxc.autotune_db import Trial
from zyxc.tune.ledger import History


class Tally(NamedTuple):
    trials: int
    rejected: int
    seconds: float | None  # of the best schedule
    speedup: float  # of that schedule over the first one


def tally(trials: Iterable[Trial]) -> Tally:
    """Of one kernel's trials on one device, oldest first.

    Only a change of schedule counts as a gain, and not the same one seen at a quieter moment.
    """
    history, speedup = History(), 1.0
    for trial in trials:
        before = history.best
        history.note({n: v for n, v in trial.schedule.items() if isinstance(v, int)}, trial)
        if before and (after := history.best) and after.schedule != before.schedule:
            speedup *= before.seconds / after.seconds
    seconds = history.best.seconds if history.best else None
    return Tally(len(history.seconds), len(history.reasons), seconds, speedup)
