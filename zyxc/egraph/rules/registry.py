"""The active rules: the built-in ones, and those that this process has added."""

import hashlib

from zyxc.egraph.egglog.engine import empty_engine
from zyxc.egraph.match.patterns import Rewrite
from zyxc.egraph.rules.files import NAME, RuleFile, built_in
from zyxc.locks import fork_safe_lock
from zyxc.rewrites.rules.python_rules import PYTHON_RULES

# Replaced whole, so that readers need no lock.
_added: tuple[RuleFile | Rewrite, ...] = ()
_lock = fork_safe_lock()


def add_rules(rules: RuleFile | Rewrite) -> None:
    """Activate rules for every later `explore`, in all threads."""
    global _added
    with _lock:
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
    """Undo `add_rules`. Does nothing if the rules are not active."""
    global _added
    with _lock:
        _added = tuple(other for other in _added if other is not rules)


def verify_rules(rules: RuleFile) -> None:
    """Raise FormatError now, not in `explore`, if egglog refuses a file. This imports egglog."""
    files, _ = active_rules()
    with empty_engine(files if rules in files else (*files, rules), frozenset()):
        pass


def active_rules() -> tuple[tuple[RuleFile, ...], tuple[Rewrite, ...]]:
    added = _added
    files = (*built_in(), *(rules for rules in added if isinstance(rules, RuleFile)))
    return files, tuple(rules for rules in added if isinstance(rules, Rewrite))


def rule_names() -> frozenset[str]:
    """Every name of a rule that `disable=` accepts."""
    files, rewrites = active_rules()
    names = [file.names for file in files] + [rewrite.names for rewrite in rewrites]
    return frozenset(PYTHON_RULES).union(*names)


def fast_rule_names() -> frozenset[str]:
    """The rules that only `math="fast"` applies."""
    files, _ = active_rules()
    in_python = frozenset(name for name, rule in PYTHON_RULES.items() if rule.is_fast)
    return in_python.union(*(file.fast_names for file in files))


def rules_digest() -> str:
    """A digest of the active rules that is the same in every process.

    It leaves out the rules written in Python, since a plan's key covers all of zyxc's source.
    """
    files, rewrites = active_rules()
    parts = [file.digest for file in files]
    for rewrite in rewrites:
        left, right = rewrite.pattern, rewrite.counterpart
        parts += [left.name, repr(left.example), left.program.digest, right.program.digest]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
