"""JAX: the whole step jitted with donated buffers, and arrays in XLA's preferred layouts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from bench.layers import Layers, Scanning
from bench.workloads import LEARNING_RATE


class JaxLayers(Scanning, Layers):
    """Images are channels-last, and a weight's output axis is its last."""

    def linear(self, name, x, width, bias=True):
        weight, shift = self.pair(name, bias)
        y = x.reshape(-1, x.shape[-1]) @ weight
        return (y + shift if bias else y).reshape(*x.shape[:-1], width)

    def convolution(self, name, x, channels, kernel, stride=1, groups=1, bias=True):
        weight, shift = self.pair(name, bias)
        padding = [(kernel // 2, kernel // 2)] * 2
        axes = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(
            x, weight, (stride, stride), padding, dimension_numbers=axes, feature_group_count=groups
        )
        return y + shift if bias else y

    def norm(self, name, x):
        weight, bias = self.pair(name)
        return jax.nn.standardize(x, epsilon=1e-5) * weight + bias

    def rms_norm(self, name, x):
        scale = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * scale * self.weights[f"{name}_weight"]

    def batch_norm(self, name, x):
        weight, bias = self.pair(name)
        return jax.nn.standardize(x, (0, 1, 2), epsilon=1e-5) * weight + bias

    def embedding(self, name, tokens, rows, width):
        return self.weights[name][tokens]

    def attention(self, query, key, value, heads, causal):
        split = (x.reshape(*x.shape[:2], heads, -1) for x in (query, key, value))
        return jax.nn.dot_product_attention(*split, is_causal=causal).reshape(query.shape)

    def max_pool(self, x, kernel, stride, padding=0):
        pads = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
        window, strides = (1, kernel, kernel, 1), (1, stride, stride, 1)
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, strides, pads)

    def mean_pool(self, x):
        return x.mean((1, 2))

    def flatten(self, x):
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1)

    def split(self, x, count):
        return jnp.split(x, count, axis=-1)

    def concatenate(self, *parts):
        return jnp.concatenate(parts, axis=-1)

    def zeros(self, *shape):
        return jnp.zeros(shape)

    def cross_entropy(self, logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()

    scan = staticmethod(jax.lax.scan)
    relu = staticmethod(jax.nn.relu)
    relu6 = staticmethod(jax.nn.relu6)
    silu = staticmethod(jax.nn.silu)
    gelu = staticmethod(functools.partial(jax.nn.gelu, approximate=False))
    sigmoid = staticmethod(jax.nn.sigmoid)
    tanh = staticmethod(jnp.tanh)


def prepare(entry, problem, weights, batches):
    weights = {name: jnp.array(_weight_layout(name, array)) for name, array in weights.items()}
    batches = [
        [jnp.array(x.transpose(0, 2, 3, 1) if x.ndim == 4 else x) for x in batch]
        for batch in batches
    ]

    def output(weights, *batch):
        return problem.output(JaxLayers(weights), *batch)

    if not problem.trains:
        if weights:
            infer = functools.partial(jax.jit(output), weights)
        else:
            infer = jax.jit(functools.partial(output, weights))
        return lambda batch: np.asarray(infer(*batch)), batches

    @functools.partial(jax.jit, donate_argnums=0)
    def train(state, *batch):
        loss, gradients = jax.value_and_grad(output)(state[0], *batch)
        return _adam(*state, gradients), loss

    moments = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    state = (weights, *moments, jnp.zeros(()))

    def step(batch):
        nonlocal state
        state, loss = train(state, *batch)
        return np.asarray(loss)

    return step, batches


def _weight_layout(name, array):
    if array.ndim == 4:
        return array.transpose(2, 3, 1, 0)
    return array.T if name.endswith("_weight") else array


def _adam(weights, means, squares, count, gradients):
    count += 1
    means = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, means, gradients)
    squares = jax.tree.map(lambda old, new: 0.999 * old + 0.001 * new * new, squares, gradients)
    rate, scale = LEARNING_RATE / (1 - 0.9**count), jax.lax.rsqrt(1 - 0.999**count)

    def moved(weight, mean, square):
        return weight - rate * mean / (jnp.sqrt(square) * scale + 1e-8)

    return jax.tree.map(moved, weights, means, squares), means, squares, count
