"""Files of records, one JSON object on each line."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable
from pathlib import Path

from zyxc.autotune_db.encoding import decoded, encoded
from zyxc.autotune_db.records import Record
from zyxc.errors import FormatError
from zyxc.fields import Field
from zyxc.files import saving

# The marks of UTF-32 begin like those of UTF-16, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"SQLite format 3": "a database; with ZYXC_CACHE set to its folder, run `zyxc db export FILE`",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
}
_LINE_END = re.compile(r"\r*\n|\r")
# Files that were joined carry byte order marks in the middle, and DOS tools end a file with ^Z.
_BLANK = " \t\f\xa0\ufeff\x1a"


def write(path: Path, records: Iterable[Record]) -> None:
    with saving(path) as temporary, temporary.open("w", encoding="ascii") as file:
        file.writelines(json.dumps(encoded(record)) + "\n" for record in records)


def read(path: Path) -> list[Record]:
    """All of the file's records, or FormatError with the number of the first bad line."""
    records = []
    for number, line in enumerate(_LINE_END.split(_text_of(path)), 1):
        if text := line.strip(_BLANK):
            try:
                records.append(decoded(Field.parse(text)))
            except FormatError as error:
                raise FormatError(f"{path}, line {number}: {error}") from None
    return records


def _text_of(path: Path) -> str:
    contents = path.read_bytes()
    for start, what in _OTHER_FORMATS.items():
        if contents.startswith(start):
            raise FormatError(f"{path} is {what}")
    encoding = next((name for mark, name in _MARKS.items() if contents.startswith(mark)), None)
    encoding = encoding or json.detect_encoding(contents).removesuffix("-sig")
    try:
        return contents.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(contents[: error.start].decode(encoding, "replace")))
        raise FormatError(f"{path}, line {number}: it is not {encoding.upper()} text") from None
