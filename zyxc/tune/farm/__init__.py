"""Tuning on many machines, which meet in one Optuna study on a PostgreSQL server."""
