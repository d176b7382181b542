"""Equality saturation: the other ways to compute a graph, and what may fuse with what.

egglog is imported by the first call that needs it, never by importing this package.
"""

from zyxc.egraph.alternatives import Alternatives, explore
from zyxc.egraph.patterns import Argument, Match, Operand, Pattern, Rewrite, Tracer
from zyxc.egraph.registry import add_rules, remove_rules, rule_names, rules_digest, verify_rules
from zyxc.egraph.rulefiles import RuleFile
from zyxc.egraph.saturation import Report
from zyxc.egraph.userfiles import read_rules

__all__ = [
    "Alternatives",
    "Argument",
    "Match",
    "Operand",
    "Pattern",
    "Report",
    "Rewrite",
    "RuleFile",
    "Tracer",
    "add_rules",
    "explore",
    "read_rules",
    "remove_rules",
    "rule_names",
    "rules_digest",
    "verify_rules",
]
