"""Rewrite rules for the e-graph: egglog files, and the rules written in Python."""
