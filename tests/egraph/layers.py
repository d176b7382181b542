"""The layers of Llama, as references for patterns."""

import zyxc
from zyxc import Tensor

EPS = 1e-6


def mean(x):
    return x.mean(-1, keepdim=True)


def rms(x, w):
    return x * (mean(x * x) + EPS).rsqrt() * w


def library_rms(x, w):
    return x.rms_norm(x.shape[-1:], w, EPS)


def rotate_half(x):
    half = x.shape[-1] // 2
    return Tensor.cat([-x[..., half:], x[..., :half]], -1)


def rotary(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def linear_loss(h, w, labels):
    return h.linear(w).cross_entropy(labels)


def gradients(function, around=lambda x, y: y):
    def backward(x, w, g):
        with zyxc.Tape() as tape:
            return tape.gradient((around(x, function(x, w)) * g).sum(), [x, w])

    return backward
