"""Distributed tuning: many machines share one Optuna study on a PostgreSQL server."""
