"""Patterns (hand-written kernels) as candidates: their registry, matches and selection."""
