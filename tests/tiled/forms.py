"""What must be tiled unasked. Each form takes `zyxc.Tensor` or `torch` as `m`, and its tensors."""

import math
from typing import NamedTuple

import numpy as np

from tests.patterns.harness import normal

HEADS, TOKENS, WIDTH = 2, 2048, 16
ROWS, CLASSES = 1028, 4003
INF = math.inf


class Form(NamedTuple):
    function: object
    shapes: list
    most_bytes: int
    tolerance: float = 1e-4  # as a share of a result's largest element
    has_labels: bool = False

    def arrays(self):
        arrays = [each / 2 for each in normal(*self.shapes)]
        labels = np.random.default_rng(0).integers(CLASSES, size=ROWS)
        return [*arrays, labels] if self.has_labels else arrays


def scores(q, k):
    return q @ k.transpose(-2, -1) / 4


def behind(m, q):
    """How far each key is behind each query."""
    return m.arange(q.shape[-2])[:, None] - m.arange(q.shape[-2])


def causal(m, q, k, v):
    return m.scaled_dot_product_attention(q, k, v, is_causal=True)


def finite_fill(m, q, k, v):
    return scores(q, k).masked_fill(behind(m, q) < 0, -1e9).softmax(-1) @ v


def several_masks(m, q, k, v):
    padding = (k[..., 0] > 1)[:, :, None] & (m.arange(q.shape[-2]) > 0)
    masked = scores(q, k).masked_fill(padding, -INF) + (behind(m, q) < 0).float() * -1e4
    return masked.softmax(-1) @ v


def alibi(m, q, k, v):
    slopes = 0.5 ** m.arange(1, HEADS + 1).float()
    biased = scores(q, k) - behind(m, q) * slopes[:, None, None]
    return biased.masked_fill(behind(m, q) < 0, -INF).softmax(-1) @ v


def soft_cap(m, q, k, v):
    return m.where(behind(m, q) >= 0, (scores(q, k) / 3).tanh() * 3, -INF).softmax(-1) @ v


def sliding_window(m, q, k, v):
    hidden = (behind(m, q) < 0) | (behind(m, q) >= 100)
    return scores(q, k).masked_fill(hidden, -INF).softmax(-1) @ v


def einsum(m, q, k, v):
    return m.einsum("bhqk,bhkd->bhqd", m.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)


def written_out(m, q, k, v):
    masked = scores(q, k).masked_fill(behind(m, q) < 0, -INF)
    weights = (masked - masked.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def grouped_heads(m, q, k, v):
    return finite_fill(m, q, *(x[:, :1].repeat_interleave(HEADS, 1) for x in (k, v)))


def bf16(m, *operands):
    return finite_fill(m, *(x.bfloat16() for x in operands)).float()


def cross_entropy(m, x, weight, bias, labels):
    return m.cross_entropy(m.linear(x, weight, bias).reshape(-1, CLASSES), labels)


def gathered(m, x, weight, bias, labels):
    return -m.linear(x, weight, bias).log_softmax(-1).gather(2, labels.reshape(4, -1, 1)).mean()


def log_sum_exp(m, x, weight, bias, labels):
    logits = x.flatten(0, 1) @ weight.T + bias
    return (logits.logsumexp(-1) - logits.gather(1, labels[:, None])[:, 0]).mean()


def nearest(m, x, y):
    return ((x[:, None] - y) ** 2).sum(-1).amin(1)


def gaussian(m, x, y):
    return (2 * x @ y.T - (x * x).sum(1)[:, None] - (y * y).sum(1)).exp().sum(1)


def gated_mlp(m, x, gate, up, down):
    return (m.silu(x @ gate) * (x @ up)) @ down


def convolutions(m, x, first, second):
    return m.conv2d(m.conv2d(x, first, padding=1).tanh(), second, padding=1)


def _named(functions, *rest, **more):
    return {each.__name__: Form(each, *rest, **more) for each in functions}


_QKV = [(1, HEADS, TOKENS, WIDTH)] * 3
_LINEAR = 2 * TOKENS**2  # a byte for each score
ATTENTION = _named(
    [causal, finite_fill, several_masks, alibi, soft_cap, sliding_window, einsum, written_out],
    _QKV,
    _LINEAR,
)
ATTENTION |= _named([grouped_heads], _QKV, _LINEAR)
ATTENTION |= _named([bf16], _QKV, _LINEAR, tolerance=3e-2)
FORMS = ATTENTION | _named(
    [cross_entropy, gathered, log_sum_exp],
    [(4, ROWS // 4, 16), (CLASSES, 16), (CLASSES,)],
    ROWS * CLASSES * 4 // 3,
    has_labels=True,
)
FORMS |= _named([nearest, gaussian], [(2050, 8), (1500, 8)], 2050 * 1500 * 4 // 3)
# Less than one hidden activation. In training, the planner may keep those instead, to save time.
CHAINS = _named([gated_mlp], [(4, 1024, 32), (32, 512), (32, 512), (512, 32)], 4096 * 512 * 4)
CHAINS |= _named([convolutions], [(16, 4, 48, 48), (64, 4, 3, 3), (4, 64, 3, 3)], 1024 * 48**2 * 4)
FORMS |= CHAINS
