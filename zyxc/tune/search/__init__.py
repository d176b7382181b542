"""Proposing the schedules to try for one kernel."""
