"""Parsing .egg rule files into declarations and rules."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from zyxc.egraph.egglog.syntax import Group, located, read
from zyxc.settings import MATH_MODES

_BUILT_IN = Path(__file__).parents[2] / "rewrites" / "rules"
_FILES = ("language", "constants", "algebra", "views", "contractions", "weights")

_OPTIONS = {
    "rule": (":name", ":ruleset", ":math"),
    "rewrite": (":name", ":ruleset", ":math", ":when"),
    "birewrite": (":name", ":ruleset", ":math", ":when"),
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
    is_fast: bool  # holds for reals but not floats, so it needs math="fast"


@dataclass(frozen=True, eq=False)
class RuleFile:
    """The commands of one file. Messages call it `origin`."""

    origin: str
    entries: tuple[Declaration | Rule, ...]

    @functools.cached_property
    def digest(self) -> str:
        """Independent of the file's path, comments and whitespace."""
        return hashlib.sha256(repr([entry[1:] for entry in self.entries]).encode()).hexdigest()

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(rule.name for rule in self.entries if isinstance(rule, Rule) and rule.name)

    @functools.cached_property
    def fast_names(self) -> frozenset[str]:
        rules = (rule for rule in self.entries if isinstance(rule, Rule))
        return frozenset(rule.name for rule in rules if rule.is_fast and rule.name)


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
    if (math := options.get(":math", "strict")) not in MATH_MODES:
        raise located(origin, line, ":math takes strict or fast, without quotes")
    guard = options.get(":when", ())
    query, actions = (first, second) if head == "rule" else (guard, ())
    if isinstance(query, str) or isinstance(actions, str):
        raise located(origin, line, "facts and actions each go in a list; add parentheses")
    if head == "rule":
        yield Rule(line, name, ruleset, query, actions, math == "fast")
        return
    directions = [(first, second), (second, first)] if head == "birewrite" else [(first, second)]
    for left, right in directions:
        facts, union = (("=", "matched!", left), *query), ("union", "matched!", right)
        yield Rule(line, name, ruleset, facts, (union,), math == "fast")
