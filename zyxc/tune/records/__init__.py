"""The tuner's view of the tuning database."""
