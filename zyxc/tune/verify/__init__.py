"""Checking a trial's values against the interpreter before it is timed."""
