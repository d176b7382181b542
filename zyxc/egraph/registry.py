"""The rules in force. Nothing here imports egglog."""

import hashlib

from zyxc.egraph import rulefiles


def rule_names() -> frozenset[str]:
    """Every name of a rule that `disable=` accepts."""
    return frozenset().union(*(file.names for file in rulefiles.built_in()))


def rules_digest() -> str:
    """A name for the rules in force that is the same in every process."""
    entries = [file.entries for file in rulefiles.built_in()]
    return hashlib.sha256(repr(entries).encode()).hexdigest()
