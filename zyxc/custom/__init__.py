"""Kernels and rules of the user's own."""
