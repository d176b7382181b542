"""The user's rules and patterns at one moment, to plan under them again after they are removed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from zyxc.egraph import Rewrite, RuleFile, rulefiles
from zyxc.egraph import registry as rules
from zyxc.plan import registry as patterns
from zyxc.plan.registry import Registered


class Rulebook(NamedTuple):
    rules: tuple[RuleFile | Rewrite, ...]
    patterns: tuple[Registered, ...]

    @classmethod
    def in_force(cls) -> Rulebook:
        files, rewrites = rules.in_force()
        added = (file for file in files if file not in rulefiles.built_in())
        return cls((*added, *rewrites), tuple(e for e in patterns.in_force() if not e.plugin))

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        present = self.in_force()
        _exchange(present, self)
        try:
            yield
        finally:
            _exchange(self, present)


def _exchange(old: Rulebook, new: Rulebook) -> None:
    for rule in old.rules:
        rules.remove_rules(rule)
    for entry in old.patterns:
        patterns.remove(entry)
    for rule in new.rules:
        rules.add_rules(rule)
    for entry in new.patterns:
        patterns.add(entry)
