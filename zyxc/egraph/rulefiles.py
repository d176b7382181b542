"""Rule files, read into the commands that egglog is given."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from zyxc.egraph.syntax import Group, located, read

_BUILT_IN = Path(__file__).parent.parent / "rewrites"
_FILES = (
    "language",
    "constants",
    "algebra",
    "views",
    "contractions",
    "weights",
    "matching",
    "fusion",
)

_OPTIONS = {
    "rule": (":name", ":ruleset"),
    "rewrite": (":name", ":ruleset", ":when"),
    "birewrite": (":name", ":ruleset", ":when"),
}
NAME = re.compile(r"\w[\w.:/+-]*")


class Declaration(NamedTuple):
    """A command that is run once, such as a relation or one of its rows."""

    line: int
    command: Group


class Rule(NamedTuple):
    """Actions to take wherever a query holds. A rule without a name only derives facts."""

    line: int
    name: str | None
    ruleset: str
    query: Group
    actions: Group


@dataclass(frozen=True, eq=False)
class RuleFile:
    """The commands of one file. Messages call it `origin`."""

    origin: str
    entries: tuple[Declaration | Rule, ...]

    @functools.cached_property
    def digest(self) -> str:
        """The same wherever the file lies and however it is laid out."""
        return hashlib.sha256(repr([entry[1:] for entry in self.entries]).encode()).hexdigest()

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(rule.name for rule in self.entries if isinstance(rule, Rule) and rule.name)


@functools.cache
def built_in() -> tuple[RuleFile, ...]:
    paths = (_BUILT_IN / f"{name}.egg" for name in _FILES)
    return tuple(parse(path.read_text(encoding="utf-8"), path.name) for path in paths)


def parse(text: str, origin: str) -> RuleFile:
    entries: list[Declaration | Rule] = []
    for line, command in read(text, origin):
        if command and command[0] in _OPTIONS:
            entries += _rules(command, origin, line)
        else:
            entries.append(Declaration(line, command))
    return RuleFile(origin, tuple(entries))


def _rules(command: Group, origin: str, line: int) -> Iterator[Rule]:
    head, *parts = command
    assert isinstance(head, str)
    if len(parts) < 2 or any(str(part).startswith(":") for part in parts[:2]):
        sides = "a query and actions" if head == "rule" else "a left and a right side"
        raise located(origin, line, f"{head} needs {sides}")
    first, second, *rest = parts
    for option in rest[::2]:
        if option not in _OPTIONS[head] or len(rest) % 2:
            allowed = ", ".join(_OPTIONS[head])
            raise located(origin, line, f"{head} takes only {allowed}, each with a value")
    options = dict(zip(rest[::2], rest[1::2], strict=True))
    name = str(options[":name"]).strip('"') if ":name" in options else None
    if name is not None and not NAME.fullmatch(name):
        raise located(origin, line, f"{name!r} is no name; use letters, digits and hyphens")
    ruleset = str(options.get(":ruleset", "simplify"))
    guard = options.get(":when", ())
    query, actions = (first, second) if head == "rule" else (guard, ())
    if isinstance(query, str) or isinstance(actions, str):
        raise located(origin, line, "facts and actions each go in a list; add parentheses")
    if head == "rule":
        yield Rule(line, name, ruleset, query, actions)
        return
    for left, right in [(first, second), (second, first)][: 1 + (head == "birewrite")]:
        yield Rule(
            line, name, ruleset, (("=", "matched!", left), *query), (("union", "matched!", right),)
        )
