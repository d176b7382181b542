"""Devices: what each can do, the code it runs, and a thin runtime."""
