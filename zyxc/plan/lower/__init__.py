"""Lowering the chosen kernels to an executable: ordering, liveness and arena allocation."""
