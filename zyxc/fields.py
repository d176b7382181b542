"""Reading JSON that may come from anywhere."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from zyxc.errors import FormatError

T = TypeVar("T")

_CONTAINERS: dict[type, str] = {dict: "an object", list: "a list"}
_SHOWN_LENGTH = 60
_LARGEST_NUMBER = 1e15


class Field:
    """A JSON value and the way to it. Each accessor raises FormatError if it is something else.

    >>> Field.parse('{"sizes": [4, "eight"]}')["sizes"].integers()
    Traceback (most recent call last):
    zyxc.errors.FormatError: sizes[1] is "eight", but must be a whole number, 0 or more
    """

    def __init__(self, value: Any, path: str = "") -> None:
        self._value = value
        self._path = path

    @classmethod
    def parse(cls, text: str) -> Field:
        try:
            return cls(json.loads(text))
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at').lower()} at column {error.colno}"
        except (ValueError, RecursionError):
            cause = "too large a number or too deep a nesting"
        raise FormatError(f"it is not JSON ({cause})")

    def require(self, holds: bool, rule: str) -> Any:
        if not holds:
            shown = _CONTAINERS.get(type(self._value)) or json.dumps(self._value)
            shown = shown if len(shown) <= _SHOWN_LENGTH else shown[:_SHOWN_LENGTH] + "..."
            raise FormatError(f"{self._path or 'it'} is {shown}, but must be {rule}")
        return self._value

    def __getitem__(self, name: str) -> Field:
        members = self.require(isinstance(self._value, dict), "an object")
        shown = name if name.isidentifier() else json.dumps(name[:_SHOWN_LENGTH])
        path = f"{self._path}.{shown}" if self._path else shown
        if name not in members:
            raise FormatError(f"{path} is missing")
        return Field(members[name], path)

    def __iter__(self) -> Iterator[Field]:
        values = self.require(isinstance(self._value, list | tuple), "a list")
        return (Field(value, f"{self._path}[{at}]") for at, value in enumerate(values))

    def items(self) -> list[tuple[str, Field]]:
        members = self.require(isinstance(self._value, dict), "an object")
        return [(Field(name, f"a name in {self._path}").text(), self[name]) for name in members]

    @property
    def is_null(self) -> bool:
        return self._value is None

    def null(self) -> Any:
        return self.require(self.is_null, "null")

    def boolean(self) -> bool:
        return bool(self.require(type(self._value) is bool, "true or false"))

    def text(self) -> str:
        value = self._value
        # Half of a surrogate pair is legal in JSON, but cannot be stored or printed.
        is_text = isinstance(value, str) and value == value.encode(errors="replace").decode()
        return str(self.require(is_text, "text"))

    def one_of(self, choices: Mapping[str, T]) -> T:
        is_known = isinstance(self._value, str) and self._value in choices
        rule = "" if is_known else f"one of {', '.join(map(json.dumps, choices))}"
        return choices[self.require(is_known, rule)]

    def integer(self, least: int = 0, most: int = 2**63 - 1) -> int:
        value = self._value
        if type(value) is int and least <= value <= most:
            return value
        bounds = f" from {least} to {most}" if type(value) is int else f", {least} or more"
        is_worth_telling = type(value) is int or least >= 0
        return int(self.require(False, f"a whole number{bounds * is_worth_telling}"))

    def integers(self, least: int = 0, most: int = 2**63 - 1) -> tuple[int, ...]:
        return tuple(field.integer(least, most) for field in self)

    def number(self) -> float:
        is_fit = type(self._value) in (int, float) and 0 <= self._value <= _LARGEST_NUMBER
        return float(self.require(is_fit, f"a number from 0 to {_LARGEST_NUMBER:g}"))

    def positive(self) -> float:
        return float(self.require(self.number() > 0, "more than 0"))
