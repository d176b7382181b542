"""Compiling, running and timing trials in a worker process."""
