"""The CPU backend: generated C, built by the machine's compiler and called through cffi."""
