"""Records as JSON objects. Each stands on its own, and is checked in full when it is read."""

from __future__ import annotations

from typing import Any

from zyxc.autotune_db.records import Device, Kernel, Outcome, Record, Search, Trial, Verdict
from zyxc.errors import FormatError
from zyxc.fields import Field

VERSION = 1


def encoded(record: Record) -> dict[str, Any]:
    own: dict[str, Any]
    if isinstance(record, Search):
        own = {"program": record.program, "effort": record.effort}
        own["outcome"] = record.outcome._asdict()
    else:
        own = {
            "kernel": record.kernel._asdict(),
            "schedule": dict(record.schedule),
            "origin": record.origin,
            "verdict": record.verdict.value,
            "detail": record.detail,
            "seconds": record.seconds,
            "samples": record.samples,
        }
    return {
        "format": VERSION,
        "kind": "search" if isinstance(record, Search) else "trial",
        "identity": record.identity,
        "finished": record.finished,
        "device": record.device._asdict(),
        **own,
    }


def decoded(data: Field) -> Record:
    """Raises FormatError, naming the field, for anything that `encoded` could not have given."""
    if (version := data["format"].integer(1)) > VERSION:
        raise FormatError(
            f"it is a record of format {version}, but this zyxc reads formats up to {VERSION}; "
            "upgrade zyxc"
        )
    is_trial = data["kind"].one_of({"trial": True, "search": False})
    device = Device(*(data["device"][name].text() for name in Device._fields))
    stamp = data["finished"].number(), data["identity"].text()
    if not is_trial:
        outcome = _decoded_outcome(data["outcome"])
        return Search(data["program"].text(), device, data["effort"].number(), outcome, *stamp)
    kernel = data["kernel"]
    verdict = data["verdict"].one_of({each.value: each for each in Verdict})
    return Trial(
        Kernel(
            kernel["key"].text(),
            kernel["family"].text(),
            tuple(size.integer() for size in kernel["sizes"]),
            kernel["description"].text(),
        ),
        device,
        {name: value.integer(-(2**63)) for name, value in data["schedule"].items()},
        data["origin"].text(),
        verdict,
        data["detail"].text(),
        data["seconds"].positive() if verdict is Verdict.OK else data["seconds"].null(),
        tuple(sample.number() for sample in data["samples"]),
        *stamp,
    )


def _decoded_outcome(data: Field) -> Outcome:
    seconds, greedy = data["seconds"], data["greedy_seconds"]
    return Outcome(
        choices=tuple(name.text() for name in data["choices"]),
        times={key: time.positive() for key, time in data["times"].items()},
        offers={key: was_in.boolean() for key, was_in in data["offers"].items()},
        seconds=None if seconds.is_null else seconds.number(),
        greedy_seconds=None if greedy.is_null else greedy.number(),
    )
