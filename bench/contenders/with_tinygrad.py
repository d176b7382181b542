"""tinygrad under TinyJit. It needs clang; set BEAM=2 to let it search, which takes long."""

import numpy as np
from tinygrad import Context, Tensor, TinyJit
from tinygrad.nn.optim import Adam

from bench.layers import TorchLikeLayers
from bench.workloads import LEARNING_RATE


class TinygradLayers(TorchLikeLayers):
    def linear(self, name, x, width, bias=True):
        weight, bias = self.pair(name, bias)
        return x.linear(weight.T, bias)

    def convolution(self, name, x, channels, kernel, stride=1, groups=1, bias=True):
        return x.conv2d(*self.pair(name, bias), groups=groups, stride=stride, padding=kernel // 2)

    def norm(self, name, x):
        weight, bias = self.pair(name)
        return x.layernorm() * weight + bias

    def rms_norm(self, name, x):
        scale = (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return x * scale * self.weights[f"{name}_weight"]

    def batch_norm(self, name, x):
        mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
        return x.batchnorm(*self.pair(name), mean, (variance + 1e-5).rsqrt())

    def embedding(self, name, tokens, rows, width):
        return self.weights[name][tokens]

    def attention(self, query, key, value, heads, causal):
        query, key, value = (
            x.reshape(*x.shape[:2], heads, -1).transpose(1, 2) for x in (query, key, value)
        )
        mixed = query.scaled_dot_product_attention(key, value, is_causal=causal)
        return mixed.transpose(1, 2).flatten(2)

    def max_pool(self, x, kernel, stride, padding=0):
        return x.max_pool2d(kernel, stride=stride, padding=padding)

    def concatenate(self, *parts):
        return Tensor.cat(*parts, dim=-1)

    def zeros(self, *shape):
        return Tensor.zeros(*shape)

    def gelu(self, x):
        return x.gelu(approximate="none")

    relu = staticmethod(Tensor.relu)
    relu6 = staticmethod(Tensor.relu6)
    silu = staticmethod(Tensor.silu)
    sigmoid = staticmethod(Tensor.sigmoid)
    tanh = staticmethod(Tensor.tanh)
    cross_entropy = staticmethod(Tensor.cross_entropy)


def prepare(entry, problem, weights, batches):
    layers = TinygradLayers({name: _tensor(array) for name, array in weights.items()})
    optimizer = Adam(list(layers.weights.values()), LEARNING_RATE) if problem.trains else None

    @TinyJit
    def run(*batch):
        output = problem.output(layers, *batch)
        if optimizer is None:
            return output.realize()
        with Context(TRAINING=1):
            optimizer.zero_grad()
            output.backward()
            return output.realize(*optimizer.schedule_step())

    return lambda batch: run(*batch).numpy(), [list(map(_tensor, batch)) for batch in batches]


def _tensor(array):
    return Tensor(array.astype(np.int32) if array.dtype == np.int64 else array).realize()
