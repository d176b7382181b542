"""What the scenarios share. All ranks call each of these together."""

import numpy as np
import pytest

import zyxc
from zyxc import Tape, Tensor, nn, optim
from zyxc.distributed import all_reduce, rank, size

SHARE = 4  # rows of a batch for each rank


def total():
    """Of `rank() + 1` over the ranks."""
    return size() * (size() + 1) // 2


def own(*shape):
    return Tensor(np.full(shape, rank() + 1, np.float32))


def assert_same_on_all(tensors):
    for low, high in zip(all_reduce(tensors, "min"), all_reduce(tensors, "max"), strict=True):
        assert low.numpy().tobytes() == high.numpy().tobytes()


def assert_in_step():
    assert all_reduce([own(5)], "sum")[0].tolist() == [total()] * 5


class Training:
    """A model wide enough for two buckets, on this rank's share of each batch or on all of it."""

    def __init__(self, is_shared):
        zyxc.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 520))
        self.optimizer = optim.SGD(learning_rate=0.1, momentum=0.9)
        self.combine = all_reduce if is_shared else list
        self.rows = slice(rank(), None, size()) if is_shared else slice(None)

    def batch(self, step):
        random, count = np.random.default_rng(step % 5), SHARE * size()
        features, labels = random.standard_normal((count, 8), "f"), random.integers(520, size=count)
        return [Tensor(features[self.rows]), Tensor(labels[self.rows])]

    def record(self, tape, x, y):
        loss = self.model(x).cross_entropy(y)
        mean, *gradients = self.combine([loss, *tape.gradient(loss, self.model)])
        self.optimizer.update(self.model, gradients)
        return mean

    def plain(self, batch):
        with Tape(self.model) as tape:
            return self.record(tape, *batch)

    def realized(self, batch):
        with Tape(self.model) as tape:
            return tape.realize([self.record(tape, *batch)])[0]

    def frozen(self, **options):
        batch = self.batch(0)
        with Tape(self.model) as tape:
            return tape.freeze([self.record(tape, *batch)], inputs=batch, **options)

    def state(self):
        return [each.numpy() for each in self.model.parameters()]


def assert_follows_one_process(make_step, steps):
    alone, shared = Training(is_shared=False), Training(is_shared=True)
    step = make_step(shared)
    for at in range(steps):
        expected, loss = alone.plain(alone.batch(at)).item(), step(shared.batch(at))
        if rank() == 0:  # The others never read it.
            assert loss.item() == pytest.approx(expected, rel=1e-3, abs=1e-5)
    for got, wanted in zip(shared.state(), alone.state(), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
    assert_same_on_all(shared.model)


def replaying(training):
    frozen = training.frozen()
    return lambda batch: frozen.replay(batch)[0]
