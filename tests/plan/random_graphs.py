"""Random steps, written with the public ops: views, reductions, products, gradients, assigns."""

import math
import random

import numpy as np

from zyxc import Tape, Tensor

_SIZES = [1, 2, 3, 4, 5, 8, 17, 33]
_LARGEST = 20_000


class Step:
    """F64 keeps rounding far below the tolerance, but F32 is what has vector functions."""

    def __init__(self, seed, dtype):
        self._chance, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._dtype = dtype
        self.inputs, self.state, self.held = [], [], []

    def array(self, shape):
        return self._numbers.uniform(-1, 1, shape).astype(self._dtype)

    def freeze(self, length, **options):
        chance = self._chance
        with Tape() as tape:
            self._values = [self._leaf(chance.choices(_SIZES, k=chance.randint(2, 3)))]
            while len(self._values) < length:
                x = chance.choice(self._values[-chance.choice([1, 1, 3, length]) :])
                op = chance.choice([getattr(self, name) for name in dir(self) if "_op_" in name])
                y = op(x if x.ndim else x[None], chance.randrange(max(x.ndim, 1)))
                self._values += [y] * (y.numel() <= _LARGEST)
            outputs = [self._values[-1], *chance.sample(self._values, 2)]
            loss = sum((y * y).mean() for y in outputs[:2])
            sources = [*self.state, *self.inputs[:1]] if chance.random() < 0.7 else []
            slopes = tape.gradient(loss, sources)
            old = [w.detach() for w in self.state]
            for at, w in enumerate(self.state):
                other = self._like(w, [*self._values, *old])
                w.assign(w - slopes[at].tanh() / 4 if slopes and chance.random() < 0.7 else other)
            outputs += [*slopes[-1:], *old[:1], *self.state[-1:]]
            tape.extend(self.state)
            return tape.freeze(outputs, inputs=self.inputs, **options)

    def _leaf(self, shape):
        tensor = Tensor(self.array(shape))
        self._chance.choice([self.inputs, self.state, self.held]).append(tensor)
        return tensor

    def _like(self, x, values):
        """A known value of the size of `x` if there is one, in the shape of `x`."""
        fitting = [y for y in values if y.numel() == x.numel() and y is not x]
        y = self._chance.choice(fitting or [x])
        return (
            y.permute(*reversed(range(y.ndim))).reshape(x.shape) if y.ndim else y.reshape(x.shape)
        )

    def _op_function(self, x, _):
        functions = [Tensor.tanh, Tensor.sin, Tensor.sigmoid, Tensor.neg, Tensor.gelu, Tensor.relu]
        return self._chance.choice(functions)(x)

    def _op_combine(self, x, _):
        y = self._like(x, self._values)
        return self._chance.choice([lambda: x * y, lambda: x + y, lambda: x / (y * y + 1)])()

    def _op_broadcast(self, x, _):
        y = self._leaf([self._chance.choice([1, size]) for size in x.shape])
        return x * y if self._chance.random() < 0.5 else y - x

    def _op_reduce(self, x, axis):
        axes = sorted({axis, self._chance.randrange(x.ndim)})
        reduce = self._chance.choice([Tensor.mean, Tensor.mean, Tensor.logsumexp])
        reduced = reduce(x, axes, keepdim=self._chance.random() < 0.5)
        return x - reduced if reduced.ndim == x.ndim and self._chance.random() < 0.7 else reduced

    def _op_normalize(self, x, axis):
        return (
            x.softmax(axis)
            if self._chance.random() < 0.6
            else x.layer_norm(x.shape[axis:], eps=0.1)
        )

    def _op_linear(self, x, _):
        shape = [x.shape[-1], self._chance.choice(_SIZES)]
        weight = self._leaf(shape) if self._chance.random() < 0.5 else self._leaf(shape[::-1]).T
        return x @ weight / math.sqrt(x.shape[-1])

    def _op_gram(self, x, _):
        y = self._like(x, self._values)
        return (x @ y.transpose(-1, -2) if x.ndim > 1 else x[:, None] * y) / x.shape[-1]

    def _op_convolve(self, x, _):
        x = x.reshape(-1, *(1, *x.shape)[-2:])
        weight = self._leaf([self._chance.choice(_SIZES), x.shape[1], 3])
        return x.conv1d(weight, padding=1, stride=self._chance.randint(1, 2)) / x.shape[1]

    def _op_permute(self, x, _):
        return x.permute(self._chance.sample(range(x.ndim), x.ndim))

    def _op_reshape(self, x, _):
        factor = self._chance.choice([n for n in range(1, 35) if x.numel() % n == 0])
        return x.reshape(factor, -1)

    def _op_expand(self, x, axis):
        return x if x.ndim > 3 else x.unsqueeze(axis).expand(*x.shape[:axis], 3, *x.shape[axis:])

    def _op_slice(self, x, axis):
        span = slice(self._chance.randrange(x.shape[axis]), None, self._chance.randint(1, 2))
        return (x.flip(axis) if self._chance.random() < 0.3 else x)[(slice(None),) * axis + (span,)]

    def _op_pad(self, x, _):
        return x.pad(self._chance.choices(range(4), k=2), value=self._chance.choice([0.0, 0.5]))

    def _op_join(self, x, axis):
        return Tensor.cat([x, self._like(x, self._values)], axis)

    def _op_window(self, x, axis):
        windows = x.unfold(axis, min(x.shape[axis], 3), self._chance.randint(1, 3))
        return windows.mean(-1) if x.ndim > 2 or self._chance.random() < 0.5 else windows

    def _op_gather(self, x, axis):
        return x.index_select(axis, Tensor(self._numbers.integers(x.shape[axis], size=5)))

    def _op_scan(self, x, axis):
        return x.cumsum(axis) / x.shape[axis]


def history(seed, dtype, length, device):
    """The outputs and the state of three replays, with a held tensor assigned before the last."""
    step = Step(seed, dtype)
    frozen, found = step.freeze(length, device=device), []
    for replay in range(3):
        for tensor in step.held[:1] * (replay == 2):
            tensor.assign(step.array(tensor.shape))
        outputs = frozen.replay([step.array(x.shape) for x in step.inputs])
        found += [tensor.numpy() for tensor in (*outputs, *step.state)]
    return found


def compare(seed, dtype, length):
    tolerance = 1e-9 if dtype is np.float64 else 5e-4
    runs = [history(seed, dtype, length, device) for device in ("c", "reference")]
    for found, expected in zip(*runs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance / 10)
