"""Backends: for each kind of device, a code printer and a thin runtime."""
