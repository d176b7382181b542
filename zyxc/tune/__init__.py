"""Autotuning: checking schedules on the device, timing them, and searching for faster ones."""
