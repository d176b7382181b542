"""Tiled kernels: several dependent matmuls and reductions, run on a block of rows at a time."""
