"""Spellings of causal attention in plain ops, each written once for every framework.

`f` holds the functions that frameworks name differently. `q`, `k` and `v` are
(batch, heads, tokens, features), and `padding` says which tokens are only padding.
"""

import math

import numpy as np

HEADS, KEY_HEADS, HEAD_SIZE = 4, 2, 64
_SCALE = HEAD_SIZE**-0.5
# Each framework has its own random numbers, so dropout's results need only be numbers.
TOLERANCES = {"bf16": 0.05, "dropout": math.inf}


def _scores(q, k):
    return q @ k.swapaxes(-1, -2) * _SCALE


def _positions(f, scores):
    """Of the query and of the key."""
    at = f.arange(scores.shape[-1])
    return at[:, None], at[None, :]


def _masked(f, scores, fill=-math.inf):
    query, key = _positions(f, scores)
    return f.masked_fill(scores, key > query, fill)


def _weights(f, scores):
    return f.softmax(_masked(f, scores), -1)


def causal(f, q, k, v, padding):
    return _weights(f, _scores(q, k)) @ v


def finite_fill(f, q, k, v, padding):
    return f.softmax(_masked(f, _scores(q, k), -1e9), -1) @ v


def two_masks(f, q, k, v, padding):
    return _weights(f, f.masked_fill(_scores(q, k), padding, -math.inf)) @ v


def alibi(f, q, k, v, padding):
    scores = _scores(q, k)
    query, key = _positions(f, scores)
    slopes = 2.0 ** ((f.arange(HEADS) + 1) * (-8 / HEADS))
    return _weights(f, scores + slopes[:, None, None] * (key - query)) @ v


def soft_cap(f, q, k, v, padding):
    return _weights(f, 30 * f.tanh(_scores(q, k) / 30)) @ v


def sliding_window(f, q, k, v, padding):
    scores = _scores(q, k)
    query, key = _positions(f, scores)
    is_outside = (key > query) | (query - key > q.shape[2] // 8)
    return f.softmax(f.masked_fill(scores, is_outside, -math.inf), -1) @ v


def dropout(f, q, k, v, padding):
    return f.dropout(_weights(f, _scores(q, k)), 0.1) @ v


def einsum(f, q, k, v, padding):
    scores = f.einsum("bhqd,bhkd->bhqk", q, k) * _SCALE
    return f.einsum("bhqk,bhkd->bhqd", _weights(f, scores), v)


def written_softmax(f, q, k, v, padding):
    scores = _masked(f, _scores(q, k))
    powers = f.exp(scores - f.amax(scores, -1)[..., None])
    return powers / powers.sum(-1)[..., None] @ v


def grouped_heads(f, q, k, v, padding):
    k, v = (f.repeat_interleave(x, HEADS // KEY_HEADS, 1) for x in (k, v))
    return causal(f, q, k, v, padding)


FORMS = {
    "causal": causal,
    "finite-fill": finite_fill,
    "two-masks": two_masks,
    "alibi": alibi,
    "soft-cap": soft_cap,
    "sliding-window": sliding_window,
    "dropout": dropout,
    "einsum": einsum,
    "written-softmax": written_softmax,
    "grouped-heads": grouped_heads,
    "bf16": causal,
}


def draw(form, tokens, seed):
    """`q`, `k`, `v` and the output's gradient, then `padding`."""
    random = np.random.default_rng(seed)
    key_heads = KEY_HEADS if form == "grouped-heads" else HEADS
    floats = [
        random.standard_normal((1, heads, tokens, HEAD_SIZE), np.float32)
        for heads in (HEADS, key_heads, key_heads, HEADS)
    ]
    return floats, np.arange(tokens) >= tokens - tokens // 8
