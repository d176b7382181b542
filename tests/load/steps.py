"""Steps whose state shows how many of them have run, and whether each ran whole."""

import numpy as np

from zyxc import Tape, Tensor

WIDTH = 96


def counting():
    """A step that is worth sharing among threads, and the matrix whose elements count its runs."""
    count, identity = Tensor.zeros(WIDTH, WIDTH), Tensor(np.eye(WIDTH, dtype=np.float32))
    with Tape() as tape:
        count.assign(count @ identity + 1)
        return tape.freeze([count.max()]), count


def squaring():
    """A step with no state, which gives `x @ x`."""
    x = Tensor.zeros(WIDTH, WIDTH)
    with Tape(x) as tape:
        return tape.freeze([x @ x])


def filled(value):
    return np.full((WIDTH, WIDTH), value, np.float32)


def distinct(*tensors):
    return {value for tensor in tensors for value in np.unique(tensor.numpy()).tolist()}


def counted(times):
    step, count = counting()
    for _ in range(times):
        step.replay([])
    return distinct(count)
