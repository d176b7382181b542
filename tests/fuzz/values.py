"""What a random program is given to compute on."""

import math

import numpy as np

from zyxc import DType
from zyxc.graph.host.memory import copied
from zyxc.tune.verify.error_bounds import Limits

# One for each replay. Sums of the first are exact in any order, so that every term counts.
KINDS = ("dyadic", "special", "normal")
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, -0.0, 1.0, -1.0)


def array(random, kind, shape, dtype):
    if dtype is DType.Bool:
        return np.asarray(random.random(shape) < random.choice([0.5, 0.5, 0.02, 0.98]))
    if dtype.is_integer:
        return _integers(random, kind, shape, dtype)
    if kind == "normal":
        return copied(np.asarray(random.standard_normal(shape)), dtype)
    plain = random.choice([-4, -3, -2, -1, 1, 2, 3, 4], shape) / 2
    if kind == "special":
        _, smallest, largest = Limits.of(dtype)
        extremes = (largest, -largest, smallest, -smallest / 4, 1e4, -90.0, 2.0**31, 1e-12)
        edges = random.choice([0.0, -0.0] if random.random() < 0.2 else _SPECIAL + extremes, shape)
        plain = _sprinkled(random, plain, edges)
    return copied(np.asarray(plain), dtype)


def _integers(random, kind, shape, dtype):
    lowest, highest = dtype.bounds
    if kind == "normal":
        return np.asarray(random.integers(lowest, highest, shape, dtype.numpy, endpoint=True))
    plain = np.asarray(random.integers(-4 * dtype.is_signed, 10, shape, dtype.numpy))
    if kind == "special":
        edges = [lowest, highest, 0, lowest + highest, 8 * dtype.itemsize]
        return _sprinkled(random, plain, random.choice(np.array(edges, dtype.numpy), shape))
    return plain


def indices(random, kind, shape, dtype, limit):
    """Among special ones there may be some out of range, to be clamped or to fail a check."""
    most = min(limit - 1, dtype.bounds[1])
    plain = np.asarray(random.integers(0, most, shape, dtype.numpy, endpoint=True))
    if kind == "special" and random.random() < 0.5:
        return _sprinkled(random, plain, _integers(random, kind, shape, dtype))
    return plain


def _sprinkled(random, plain, edges):
    """At times so few that most rows of a reduction have none."""
    share = random.choice([2 / max(np.size(plain), 4), 0.2, 0.9], p=[0.6, 0.25, 0.15])
    return np.where(random.random(np.shape(plain)) < share, edges, plain)
