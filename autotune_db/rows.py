"""Conversion between records and SQL rows, and the queries that select those rows."""

import json
from dataclasses import astuple, fields
from typing import Any

from zyxc.autotune_db.encoding import validated
from zyxc.autotune_db.records import Device, Kernel, Record, Residual, Search, Trial
from zyxc.errors import FormatError
from zyxc.serialization import convert, dumps

_INVALID_ROW = (FormatError, TypeError, ValueError, RecursionError)
_JSON_COLUMNS = ("sizes", "schedule", "samples", "outcome")
# The queries give their columns in the order of the records' fields.
_TRIALS = """
SELECT key, family, sizes, kernels.description, fingerprint, backend, devices.description,
       schedule, origin, verdict, detail, {seconds}, samples, finished, identity, code, estimate
FROM trials JOIN kernels ON kernel = key JOIN devices ON device = fingerprint
"""
TRIALS = _TRIALS.format(seconds="seconds")
# Beside min(), SQLite takes the other columns from the row that holds the minimum.
FASTEST_TRIALS = _TRIALS.format(seconds="min(seconds)")
RESIDUALS = """
SELECT key, family, schedule, seconds, estimate FROM trials JOIN kernels ON kernel = key
WHERE device = ? AND seconds IS NOT NULL AND estimate IS NOT NULL ORDER BY finished DESC LIMIT ?
"""
SEARCHES = """
SELECT program, fingerprint, backend, description, effort, outcome, finished, identity
FROM searches JOIN devices ON device = fingerprint
"""


def rows_of(record: Record) -> dict[str, tuple[object, ...]]:
    """By table, with the record's own row last."""
    device, fingerprint = astuple(record.device), record.device.fingerprint
    if isinstance(record, Search):
        own = (record.program, fingerprint, record.effort, dumps(record.outcome))
        return {"devices": device, "searches": (record.identity, *own, record.finished)}
    key, family, sizes, description = astuple(record.kernel)
    return {
        "devices": device,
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
            record.code,
            record.estimate,
        ),
    }


def parse_trial(row: tuple[Any, ...]) -> Trial | None:
    """None if the row is invalid. A SQLite column may hold a value of any type."""
    try:
        kernel, device = _object(Kernel, *row[:4]), _object(Device, *row[4:7])
        return validated(_object(Trial, kernel, device, *row[7:]), Trial)
    except _INVALID_ROW:
        return None


def parse_residual(row: tuple[Any, ...]) -> Residual | None:
    """None if the row is invalid."""
    try:
        return convert((*row[:2], json.loads(row[2]), *row[3:]), Residual)
    except _INVALID_ROW:
        return None


def parse_search(row: tuple[Any, ...]) -> Search | None:
    """None if the row is invalid."""
    try:
        return validated(_object(Search, row[0], _object(Device, *row[1:4]), *row[4:]), Search)
    except _INVALID_ROW:
        return None


def _object(kind: type, *cells: Any) -> dict[str, Any]:
    return {
        field.name: json.loads(cell) if field.name in _JSON_COLUMNS else cell
        for field, cell in zip(fields(kind), cells, strict=True)
    }
