"""Kernels written in Python: the public builder for the loop IR, and their way onto a CPU."""
