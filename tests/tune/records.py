"""The records of the sample databases, and a way into a database's tables."""

import contextlib
import sqlite3
from dataclasses import replace

from zyxc.autotune_db import Device, Kernel, Outcome, Search, Trial, Verdict

KERNEL = Kernel("1-abc", "rows", (64, 10), "add: F32[64, 10] -> F32[64]")
DEVICE = Device("f00d", "c", "Some CPU'); DROP TABLE trials; --")
# What version_2.sqlite and version_1.jsonl hold. Every release must read them.
SAMPLE = [
    Trial(KERNEL, DEVICE, {"unroll": 4}, "guess", Verdict.OK, "", 2e-6, (2e-6, 3e-6), 1.0, "a"),
    Trial(KERNEL, DEVICE, {"unroll": 8}, "optuna", Verdict.CRASHED, "Aborted", None, (), 2.0, "b"),
    Trial(KERNEL, DEVICE, {"unroll": 2}, "seed", Verdict.OK, "", 1e-6, (1.5e-6,), 3.0, "c"),
]
OUTCOME = Outcome(("0f", "a1"), {"1-abc": 1e-6}, {"pattern-1": False}, 3e-6, None)
SEARCH = Search("1-def", DEVICE, 60.0, OUTCOME, 4.0, "d")
# What version_3.sqlite and version_2.jsonl hold besides.
WITH_CODE = Trial(KERNEL, DEVICE, {"unroll": 2}, "seed", Verdict.OK, "", 3e-6, (), 5.0, "e", "c0de")
# What version_4.sqlite and version_3.jsonl hold besides all of those.
WITH_ESTIMATE = replace(WITH_CODE, finished=6.0, identity="f", estimate=2e-6)
PINNING = replace(OUTCOME, schedules={"1-abc": {"unroll": 4}})
WITH_SCHEDULES = replace(SEARCH, outcome=PINNING, finished=7.0, identity="g")


def new_trial(detail=""):
    return Trial(KERNEL, DEVICE, {"unroll": 1}, "guess", Verdict.WRONG, detail)


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()
