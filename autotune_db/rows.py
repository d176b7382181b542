"""Records as rows of the tables, and the queries that give those rows."""

from __future__ import annotations

import json
from typing import Any, cast

from zyxc.autotune_db.encoding import VERSION, decoded
from zyxc.autotune_db.records import Device, Kernel, Record, Search, Trial
from zyxc.errors import FormatError
from zyxc.fields import Field

_SENSELESS = (FormatError, TypeError, ValueError, RecursionError)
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
        own = {
            "kernel": Kernel(key, family, json.loads(sizes), description)._asdict(),
            "schedule": json.loads(schedule),
            "origin": origin,
            "verdict": verdict,
            "detail": detail,
            "seconds": seconds,
            "samples": json.loads(samples),
        }
        return cast(Trial, _checked("trial", row[4:7], finished, identity, own))
    except _SENSELESS:
        return None


def search_in(row: tuple[Any, ...]) -> Search | None:
    """None if the row makes no sense."""
    effort, outcome, finished, identity = row[4:]
    try:
        own = {"program": row[0], "effort": effort, "outcome": json.loads(outcome)}
        return cast(Search, _checked("search", row[1:4], finished, identity, own))
    except _SENSELESS:
        return None


def _checked(
    kind: str, device: tuple[Any, ...], finished: object, identity: object, own: dict[str, object]
) -> Record:
    """By the rules for a file of records, since a column of SQLite may hold anything."""
    shared = {"format": VERSION, "kind": kind, "finished": finished, "identity": identity}
    return decoded(Field({**shared, "device": Device(*device)._asdict(), **own}))
