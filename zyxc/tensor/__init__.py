"""Tensors and their ops, lazy evaluation, and tapes."""
