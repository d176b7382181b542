"""Fusion: from the e-graph's values to candidate kernels, with their layouts."""
