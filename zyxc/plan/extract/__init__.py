"""Extraction: choosing the cheapest set of candidate kernels that computes a program."""
