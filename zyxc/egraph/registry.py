"""The rules in force: the built-in ones, and those that this process has added."""

import hashlib

from zyxc.egraph import rulefiles
from zyxc.egraph.engine import empty_engine
from zyxc.egraph.patterns import Rewrite
from zyxc.egraph.proposals import PROPOSALS
from zyxc.egraph.rulefiles import NAME, RuleFile
from zyxc.locks import fork_safe_lock

# Replaced whole, so that readers need no lock.
_added: tuple[RuleFile | Rewrite, ...] = ()
_changing = fork_safe_lock()


def add_rules(rules: RuleFile | Rewrite) -> None:
    """Put rules in force for every later `explore`, in all threads."""
    global _added
    with _changing:
        taken = rule_names()
        for name in sorted(rules.names):
            if name in taken:
                raise ValueError(
                    f"there is already a rule named {name!r}; remove it or choose another name"
                )
            if not NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot name a rule; use letters, digits and hyphens")
        _added = (*_added, rules)


def remove_rules(rules: RuleFile | Rewrite) -> None:
    """Undo `add_rules`. Rules that are not in force are left so."""
    global _added
    with _changing:
        _added = tuple(other for other in _added if other is not rules)


def verify_rules(rules: RuleFile) -> None:
    """Raise FormatError now, not in `explore`, if egglog refuses a file. This imports egglog."""
    files, _ = in_force()
    with empty_engine(files if rules in files else (*files, rules), frozenset()):
        pass


def in_force() -> tuple[tuple[RuleFile, ...], tuple[Rewrite, ...]]:
    added = _added
    files = (*rulefiles.built_in(), *(rules for rules in added if isinstance(rules, RuleFile)))
    return files, tuple(rules for rules in added if isinstance(rules, Rewrite))


def rule_names() -> frozenset[str]:
    """Every name of a rule that `disable=` accepts."""
    files, rewrites = in_force()
    names = [file.names for file in files] + [rewrite.names for rewrite in rewrites]
    return frozenset(PROPOSALS).union(*names)


def rules_digest() -> str:
    """A name for the rules in force that is the same in every process.

    It leaves out the rules written in Python, since a plan's key covers all of zyxc's source.
    """
    files, rewrites = in_force()
    parts = [file.digest for file in files]
    for rewrite in rewrites:
        left, right = rewrite.pattern, rewrite.counterpart
        parts += [left.name, repr(left.example), left.program.digest, right.program.digest]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
