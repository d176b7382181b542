"""Typed values to and from JSON. msgspec checks what is read against the type's annotations.

The text itself goes through `json`, which keeps infinities and writes only ASCII.
"""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from zyxc.errors import FormatError

T = TypeVar("T")

# Half of a surrogate pair is legal in JSON, but cannot be stored or printed.
Text = Annotated[str, Meta(pattern=r"^[^\ud800-\udfff]*$")]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]

_MESSAGE_END = 100  # A message quotes the bad value, so only its two ends are shown.


class Versioned(msgspec.Struct):
    """Read first, since the rest of a newer format may look like damage."""

    format: Annotated[int, Meta(ge=1, le=2**63 - 1)]


def to_builtins(value: object) -> Any:
    """`value` as the dicts, lists and scalars of JSON."""
    # msgspec refuses subclasses of float, int and str, such as NumPy's float64.
    return msgspec.to_builtins(value, enc_hook=lambda scalar: json.loads(json.dumps(scalar)))


def dumps(value: object) -> str:
    return json.dumps(to_builtins(value), separators=(",", ":"))


def convert(data: object, kind: type[T]) -> T:
    """Parsed JSON as a `kind`, or a FormatError that says where it differs."""
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        message = str(error)
    if len(message) > 2 * _MESSAGE_END:
        message = f"{message[:_MESSAGE_END]}...{message[-_MESSAGE_END:]}"
    raise FormatError(message)


def loads(text: str, kind: type[T]) -> T:
    """JSON text as a `kind`.

    >>> loads('[4, "eight"]', list[Count])
    Traceback (most recent call last):
    zyxc.errors.FormatError: Expected `int`, got `str` - at `$[1]`
    """
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not JSON ({error})") from None
    return convert(data, kind)
