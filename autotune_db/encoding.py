"""Records as self-contained JSON objects, which are fully validated when they are read."""

from dataclasses import fields
from typing import Any, Literal, TypeVar

from msgspec import Struct

from zyxc.autotune_db.records import Record, Search, Trial, Verdict
from zyxc.errors import FormatError
from zyxc.serialization import Versioned, convert, to_builtins

R = TypeVar("R", bound=Record)

VERSION = 3


class _Tagged(Struct):
    kind: Literal["trial", "search"]


def encoded(record: Record) -> dict[str, Any]:
    kind = "search" if isinstance(record, Search) else "trial"
    return {"format": VERSION, "kind": kind, **to_builtins(record)}


def decoded(data: Any) -> Record:
    """Raises FormatError, naming the field, for anything that `encoded` could not have given."""
    if (version := convert(data, Versioned).format) > VERSION:
        raise FormatError(
            f"it is a record of format {version}, but this zyxc reads formats up to {VERSION}; "
            "upgrade zyxc"
        )
    if version == 1:
        data = data | {"code": ""}
    if version <= 2:
        data = data | {"estimate": None}
    kind: type[Record] = Trial if convert(data, _Tagged).kind == "trial" else Search
    for field in fields(kind):  # The defaults are for new records, not for stored ones.
        if field.name not in data:
            raise FormatError(f"Object missing required field `{field.name}`")
    return validated(data, kind)


def validated(data: dict[str, Any], kind: type[R]) -> R:
    record = convert(data, kind)
    if isinstance(record, Trial) and (record.verdict is Verdict.OK) == (record.seconds is None):
        raise FormatError('`seconds` must be a number if the verdict is "ok", and null otherwise')
    return record
