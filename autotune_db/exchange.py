"""Export and import of records as JSON Lines."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from zyxc.autotune_db.encoding import decoded, encoded
from zyxc.autotune_db.records import Record
from zyxc.errors import FormatError
from zyxc.files import decode_text, saving
from zyxc.serialization import loads

_OTHER_FORMATS = {
    b"SQLite format 3": "a database; with ZYXC_CACHE set to its folder, run `zyxc db export FILE`",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
}


def write(path: Path, records: Iterable[Record]) -> None:
    with saving(path) as temporary, temporary.open("w", encoding="ascii") as file:
        file.writelines(json.dumps(encoded(record)) + "\n" for record in records)


def read(path: Path) -> list[Record]:
    """All of the file's records, or FormatError with the number of the first bad line."""
    contents, records = path.read_bytes(), []
    for start, what in _OTHER_FORMATS.items():
        if contents.startswith(start):
            raise FormatError(f"{path} is {what}")
    for number, line in enumerate(decode_text(contents, path).split("\n"), 1):
        # Files may be concatenated, so any line may start with a byte order mark.
        if text := line.lstrip("\ufeff").strip():
            try:
                records.append(decoded(loads(text, dict[str, Any])))
            except FormatError as error:
                raise FormatError(f"{path}, line {number}: {error}") from None
    return records
