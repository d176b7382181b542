"""Weights and tapes on disk."""

from zyxc.io.tapes import load
from zyxc.io.weights import load_weights, save_weights

__all__ = ["load", "load_weights", "save_weights"]
