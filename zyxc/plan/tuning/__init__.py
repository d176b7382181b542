"""Tuning a whole plan: its kernels where they run, and the choices that span them."""
