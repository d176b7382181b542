"""zyxc: the whole step on one frozen tape. An older checkout runs this too, with no `scan`."""

import zyxc
from bench.contenders import UNROLLING
from bench.layers import Scanning, TorchLikeLayers
from bench.workloads import LEARNING_RATE
from zyxc import Tape, Tensor, optim


class UnrolledLayers(TorchLikeLayers):
    def __init__(self, weights):
        super().__init__({name: Tensor(array) for name, array in weights.items()})

    def linear(self, name, x, width, bias=True):
        return x.linear(*self.pair(name, bias))

    def convolution(self, name, x, channels, kernel, stride=1, groups=1, bias=True):
        return x.conv2d(*self.pair(name, bias), stride, kernel // 2, groups=groups)

    def norm(self, name, x):
        return x.layer_norm(x.shape[-1:], *self.pair(name))

    def rms_norm(self, name, x):
        return x.rms_norm(x.shape[-1:], self.weights[f"{name}_weight"], 1e-5)

    def batch_norm(self, name, x):
        return x.batch_norm(None, None, *self.pair(name), training=True)

    def embedding(self, name, tokens, rows, width):
        return self.weights[name][tokens]

    def attention(self, query, key, value, heads, causal):
        shape = query.shape
        query, key, value = (
            x.reshape(*shape[:2], heads, -1).transpose(1, 2) for x in (query, key, value)
        )
        mixed = query.scaled_dot_product_attention(key, value, is_causal=causal)
        return mixed.transpose(1, 2).reshape(shape)

    def max_pool(self, x, kernel, stride, padding=0):
        return x.max_pool2d(kernel, stride=stride, padding=padding)

    def concatenate(self, *parts):
        return Tensor.cat(parts, -1)

    def zeros(self, *shape):
        return Tensor.zeros(*shape)

    relu = staticmethod(Tensor.relu)
    relu6 = staticmethod(Tensor.relu6)
    silu = staticmethod(Tensor.silu)
    gelu = staticmethod(Tensor.gelu)
    sigmoid = staticmethod(Tensor.sigmoid)
    tanh = staticmethod(Tensor.tanh)
    cross_entropy = staticmethod(Tensor.cross_entropy)


class ZyxcLayers(Scanning, UnrolledLayers):
    def scan(self, *arguments, **options):
        return zyxc.scan(*arguments, **options)


def freeze(entry, problem, weights, batch, combine=list, **options):
    """`combine` stands between the gradients and the optimizer. `options` are for the freeze."""
    options = {"precision": entry.precision} | options
    layers = (UnrolledLayers if entry.contender in UNROLLING else ZyxcLayers)(weights)
    parameters = list(layers.weights.values())
    optimizer = optim.Adam(learning_rate=LEARNING_RATE)
    inputs = [Tensor(array) for array in batch]
    with Tape(parameters) as tape:
        output = problem.output(layers, *inputs)
        if problem.trains:
            optimizer.update(parameters, combine(tape.gradient(output, parameters)))
        return tape.freeze(
            [output], inputs=inputs, tune=entry.tune, disable=entry.disable, **options
        )


def replaying(frozen, problem, batches):
    read = Tensor.item if problem.trains else Tensor.numpy

    def step(batch):
        return read(frozen.replay(batch)[0])

    return step, [
        [Tensor(array, device=frozen.plan.device) for array in batch] for batch in batches
    ]


def prepare(entry, problem, weights, batches, **options):
    return replaying(freeze(entry, problem, weights, batches[0], **options), problem, batches)
