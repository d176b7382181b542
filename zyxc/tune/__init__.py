"""Trying schedules on the device: checking their values, timing them and searching for better."""
