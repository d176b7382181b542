"""A snapshot of the user's rules and patterns, to plan with them after they are removed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from zyxc.egraph import Rewrite, RuleFile
from zyxc.egraph.rules import registry as rules
from zyxc.egraph.rules.files import built_in
from zyxc.plan.patterns import registry as patterns
from zyxc.plan.patterns.registry import RegisteredPattern


class RegistrySnapshot(NamedTuple):
    rules: tuple[RuleFile | Rewrite, ...]
    patterns: tuple[RegisteredPattern, ...]

    @classmethod
    def current(cls) -> RegistrySnapshot:
        files, rewrites = rules.active_rules()
        added = (file for file in files if file not in built_in())
        own = tuple(entry for entry in patterns.active_patterns() if not entry.plugin)
        return cls((*added, *rewrites), own)

    @contextmanager
    def restored(self) -> Iterator[None]:
        present = self.current()
        _swap(present, self)
        try:
            yield
        finally:
            _swap(self, present)


def _swap(old: RegistrySnapshot, new: RegistrySnapshot) -> None:
    for rule in old.rules:
        rules.remove_rules(rule)
    for entry in old.patterns:
        patterns.remove(entry)
    for rule in new.rules:
        rules.add_rules(rule)
    for entry in new.patterns:
        patterns.add(entry)
