"""Optimizers, gradient clipping and learning-rate schedules."""

from zyxc.optim.optimizer import Optimizer
from zyxc.optim.rules import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop"]
