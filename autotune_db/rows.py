"""Records as rows of the tables, and the queries that give those rows."""

from __future__ import annotations

import json
import math
from typing import Any

from zyxc.autotune_db.encoding import decoded_outcome
from zyxc.autotune_db.records import Device, Kernel, Record, Search, Trial, Verdict
from zyxc.errors import FormatError
from zyxc.fields import Field

_TRIALS = """
SELECT key, family, sizes, kernels.description, fingerprint, backend, devices.description,
       schedule, origin, verdict, detail, {seconds}, samples, finished, identity
FROM trials JOIN kernels ON kernel = key JOIN devices ON device = fingerprint
"""
TRIALS = _TRIALS.format(seconds="seconds")
# Beside min(), SQLite takes the other columns from the row that holds the minimum.
FASTEST_TRIALS = _TRIALS.format(seconds="min(seconds)")
SEARCHES = """
SELECT program, fingerprint, backend, description, effort, outcome, finished, identity
FROM searches JOIN devices ON device = fingerprint
"""


def rows_of(record: Record) -> dict[str, tuple[object, ...]]:
    """By table, with the record's own row last."""
    fingerprint = record.device.fingerprint
    if isinstance(record, Search):
        outcome = json.dumps(record.outcome._asdict())
        own = (record.program, fingerprint, record.effort, outcome)
        return {"devices": record.device, "searches": (record.identity, *own, record.finished)}
    key, family, sizes, description = record.kernel
    return {
        "devices": record.device,
        "kernels": (key, family, json.dumps(sizes), description),
        "trials": (
            record.identity,
            key,
            fingerprint,
            json.dumps(dict(record.schedule), sort_keys=True),
            record.origin,
            record.verdict.value,
            record.detail,
            record.seconds,
            json.dumps(record.samples),
            record.finished,
        ),
    }


def trial_in(row: tuple[Any, ...]) -> Trial | None:
    """None if the row makes no sense."""
    key, family, sizes, description = row[:4]
    schedule, origin, verdict, detail, seconds, samples, finished, identity = row[7:]
    try:
        if seconds is not None and not 0 < seconds < math.inf:
            return None
        return Trial(
            Kernel(key, family, tuple(map(int, json.loads(sizes))), description),
            Device(*row[4:7]),
            {**json.loads(schedule)},
            origin,
            Verdict(verdict),
            detail,
            seconds,
            tuple(map(float, json.loads(samples))),
            float(finished),
            identity,
        )
    except (TypeError, ValueError, OverflowError):
        return None


def search_in(row: tuple[Any, ...]) -> Search | None:
    """None if the row makes no sense."""
    effort, text, finished, identity = row[4:]
    try:
        outcome = decoded_outcome(Field.parse(text))
        return Search(row[0], Device(*row[1:4]), float(effort), outcome, float(finished), identity)
    except (TypeError, ValueError, FormatError):
        return None
