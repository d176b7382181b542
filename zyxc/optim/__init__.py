"""Optimizers, gradient clipping and learning-rate schedules."""

from zyxc.optim import lr_scheduler
from zyxc.optim.clipping import clip_grad_norm, clip_grad_value, grad_norm
from zyxc.optim.optimizer import Optimizer
from zyxc.optim.rules import SGD, Adam, AdamW, RMSprop

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm",
    "clip_grad_value",
    "grad_norm",
    "lr_scheduler",
]
