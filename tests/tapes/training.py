"""A small network with every kind of state: parameters, moments, statistics and random draws."""

from unittest import mock

import numpy as np

import zyxc
from zyxc import Tape, nn, optim
from zyxc.tensor.jit import decorator
from zyxc.tensor.jit.entries import traced


def network():
    zyxc.manual_seed(0)
    layers = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Linear(8, 3)
    return nn.Sequential(*layers), optim.Adam(learning_rate=0.01)


def batches():
    random = np.random.default_rng(0)
    return [
        [random.standard_normal((6, 4), np.float32), random.integers(3, size=6)] for _ in range(4)
    ]


def train_step(model, optimizer, x, y):
    with Tape(model) as tape:
        loss = model(x).cross_entropy(y)
        optimizer.update(model, tape.gradient(loss, model))
    return loss


def values(tensors):
    return [tensor.tolist() for tensor in tensors]


def assert_same_state(owners, twins):
    for owner, twin in zip(owners, twins, strict=True):
        expected, found = owner.state_dict(), twin.state_dict()
        assert expected.keys() == found.keys()
        for name, tensor in expected.items():
            np.testing.assert_allclose(found[name], tensor, rtol=1e-3, atol=1e-5, err_msg=name)


class counted:
    """`function` under jit, with the number of times that Python ran it in `traces`."""

    def __init__(self, function, **options):
        self._jitted, self.traces = zyxc.jit(function, **options), 0

    def __call__(self, *args, **kwargs):
        with mock.patch.object(decorator, "traced", wraps=traced) as noted:
            try:
                return self._jitted(*args, **kwargs)
            finally:
                self.traces += noted.call_count
