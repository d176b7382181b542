"""The layers that the models are written in. Each framework implements them in its own way."""

import math

import numpy as np


class Layers:
    """Holds weights by name. Sizes are arguments so that `Sketch` can create the weights.

    A framework adds the other methods that `Sketch` has, and `cross_entropy`.
    """

    def __init__(self, weights):
        self.weights = weights

    def pair(self, name, bias=True):
        return self.weights[f"{name}_weight"], self.weights[f"{name}_bias"] if bias else None

    def table(self, name, rows, width):
        return self.weights[name]

    def matmul(self, a, b):
        return a @ b

    def repeat(self, step, state, count):
        for _ in range(count):
            state = step(state)
        return state

    def lstm(self, x, width):
        """The last hidden state, with the steps unrolled."""
        state = self.zeros(x.shape[0], width), self.zeros(x.shape[0], width)
        for step in range(x.shape[1]):
            state = self.lstm_cell(self.linear("input", x[:, step], 4 * width), *state)
        return state[0]

    def lstm_cell(self, projected, hidden, cell):
        gates = projected + self.linear("hidden", hidden, projected.shape[-1])
        admit, forget, candidate, emit = self.split(gates, 4)
        cell = self.sigmoid(forget) * cell + self.sigmoid(admit) * self.tanh(candidate)
        return self.sigmoid(emit) * self.tanh(cell), cell


class Scanning:
    """A mixin that keeps loops as loops, for frameworks that have a `scan` like JAX's."""

    def repeat(self, step, state, count):
        return self.scan(lambda state, _: (step(state), None), state, length=count)[0]

    def lstm(self, x, width):
        projected = self.linear("input", x.swapaxes(0, 1), 4 * width)
        start = self.zeros(len(x), width)
        (hidden, _), _ = self.scan(
            lambda state, row: (self.lstm_cell(row, *state), None), (start, start), projected
        )
        return hidden


class TorchLikeLayers(Layers):
    """For frameworks whose tensors have PyTorch's methods and layouts."""

    def mean_pool(self, x):
        return x.mean((2, 3))

    def flatten(self, x):
        return x.flatten(1)

    def split(self, x, count):
        return x.chunk(count, dim=-1)


class Sketch(Layers):
    """Follows only shapes. On the way it draws the weights and counts the contractions' work."""

    def __init__(self, random, inputs):
        super().__init__({})
        self.forward_flops = self.backward_flops = 0
        self._random, self._inputs = random, inputs

    def table(self, name, rows, width):
        return self._draw(name, (rows, width), 1)

    def linear(self, name, x, width, bias=True):
        return self._contract(name, x, (width, x.shape[-1]), (*x.shape[:-1], width), bias)

    def convolution(self, name, x, channels, kernel, stride=1, groups=1, bias=True):
        sides = _slide(x, kernel, stride, kernel // 2)
        weight_shape = (channels, x.shape[1] // groups, kernel, kernel)
        return self._contract(name, x, weight_shape, (len(x), channels, *sides), bias)

    def matmul(self, a, b):
        self.forward_flops += 2 * a.size * b.shape[1]
        return self.zeros(len(a), b.shape[1])

    def rms_norm(self, name, x):
        self._draw(f"{name}_weight", x.shape[-1:], 0.1)[:] += 1
        return x

    def norm(self, name, x):
        self.rms_norm(name, x)
        self._draw(f"{name}_bias", x.shape[-1:], 0.1)
        return x

    def batch_norm(self, name, x):
        """By the batch's own statistics. No running ones are kept."""
        self.norm(name, x.swapaxes(1, -1))
        return x

    def embedding(self, name, tokens, rows, width):
        return self.table(name, rows, width)[tokens]

    def attention(self, query, key, value, heads, causal):
        flops = 4 * query.size * key.shape[1]
        self.forward_flops += flops
        self.backward_flops += 2 * flops
        return query

    def max_pool(self, x, kernel, stride, padding=0):
        return self.zeros(*x.shape[:2], *_slide(x, kernel, stride, padding))

    def mean_pool(self, x):
        return self.zeros(*x.shape[:2])

    def flatten(self, x):
        return x.reshape(len(x), -1)

    def split(self, x, count):
        return np.split(x, count, axis=-1)

    def concatenate(self, *parts):
        return np.concatenate(parts, axis=-1)

    def zeros(self, *shape):
        return np.zeros(shape, np.float32)

    relu = relu6 = gelu = silu = sigmoid = tanh = staticmethod(np.zeros_like)

    def _contract(self, name, x, weight_shape, shape, bias):
        fan_in = math.prod(weight_shape[1:])
        self._draw(f"{name}_weight", weight_shape, math.sqrt(3 / fan_in))
        if bias:
            self._draw(f"{name}_bias", weight_shape[:1], math.sqrt(1 / fan_in))
        flops = 2 * math.prod(shape) * fan_in
        self.forward_flops += flops
        # The weight needs a gradient, and so does x unless it is the data.
        is_data = any(np.may_share_memory(x, data) for data in self._inputs)
        self.backward_flops += flops if is_data else 2 * flops
        return self.zeros(*shape)

    def _draw(self, name, shape, bound):
        if name not in self.weights:
            self.weights[name] = (2 * self._random.random(shape, np.float32) - 1) * bound
        return self.weights[name]


def _slide(x, kernel, stride, padding):
    return [(side + 2 * padding - kernel) // stride + 1 for side in x.shape[2:]]
