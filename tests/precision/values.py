"""Inputs, and how far a result is from the exact one."""

import numpy as np

from zyxc import Tensor


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(got, expected):
    got, expected = (np.asarray(x).astype(np.float64) for x in (got, expected))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def first(result):
    return result if isinstance(result, Tensor) else result[0]
