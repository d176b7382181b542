"""Equality saturation: equivalent ways to compute a graph.

egglog is imported by the first call that needs it, never by importing this package.
"""

from zyxc.egraph.alternatives import Alternatives, explore
from zyxc.egraph.match.patterns import Argument, Match, Operand, Pattern, Rewrite, Tracer
from zyxc.egraph.rules.files import RuleFile
from zyxc.egraph.rules.registry import (
    add_rules,
    fast_rule_names,
    remove_rules,
    rule_names,
    rules_digest,
    verify_rules,
)
from zyxc.egraph.rules.user_files import read_rules
from zyxc.egraph.saturation import SaturationReport

__all__ = [
    "Alternatives",
    "Argument",
    "Match",
    "Operand",
    "Pattern",
    "Rewrite",
    "RuleFile",
    "SaturationReport",
    "Tracer",
    "add_rules",
    "explore",
    "fast_rule_names",
    "read_rules",
    "remove_rules",
    "rule_names",
    "rules_digest",
    "verify_rules",
]
