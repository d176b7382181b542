"""Equality saturation: the other ways to compute a graph, and what may fuse with what.

egglog is imported by the first call that needs it, never by importing this package.
"""

from zyxc.egraph.alternatives import Alternatives, explore
from zyxc.egraph.registry import rule_names, rules_digest
from zyxc.egraph.saturation import Report

__all__ = ["Alternatives", "Report", "explore", "rule_names", "rules_digest"]
