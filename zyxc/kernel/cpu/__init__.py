"""The schedule templates for CPUs, and their cost model."""
