"""Ops with sizes that vary give what they give at exact sizes."""

import math

import numpy as np
import pytest

import zyxc
from tests.ops.harness import floats, integers, tables
from tests.sizes.exact import Varying
from zyxc import Tensor, nn

# These sizes vary, each up to three more. No other does.
B, T, S = 5, 7, 9
TOKENS, IMAGES = floats(B, T, 4), floats(B, 4, T, S)
HEADS = [floats(B, 2, n, 4, seed=seed) for seed, n in enumerate([T, S, S])]
WEIGHT = floats(4, 4, 3, 3) / 6  # Large results would make their cotangents ill-conditioned.


def _causal(x):
    length = x.shape[1]
    hidden = Tensor.ones(length, length).tril() == 0
    return (x @ x.mT).masked_fill(hidden, -math.inf).softmax(-1)


def _varying(function, arrays, **options):
    sizes = {B, T, S} & {size for array in arrays for size in array.shape}
    return Varying(function, arrays, sorted(sizes), **options)


def _recurrence(x, w, reverse=False):
    return zyxc.scan(lambda h, e: ((h @ w + e).tanh(), h * x.shape[0]), x[0], x, reverse=reverse)


def _doubled(x):
    def step(state):
        return state[0] + 1, state[1] * 0.5 + state[1].mean(0)

    return zyxc.while_loop(lambda s: s[0] < x.shape[1], step, (0, x.detach()))[1] * x


@zyxc.custom_gradient
def _reversed_gradient(x):
    return (x.sum(0), x * 2), lambda g: (g[0] - g[1]).flip(1) / x.shape[0]


LSTM, GRU = nn.LSTM(4, 3, 2, bidirectional=True), nn.GRU(4, 3)
ATTENTION = nn.MultiheadAttention(4, 2, add_bias_kv=True, batch_first=True)
TRANSFORMER = nn.Transformer(4, 2, 1, 1, 8, batch_first=True)

GENERAL = {
    "embedding": (Tensor.embedding, integers(B, T, low=0, high=4), floats(4, 3)),
    "positions": (lambda x, p: x + Tensor.arange(x.shape[1]).embedding(p), TOKENS, floats(12, 4)),
    "offset positions": (
        lambda x, past: x[:, 0] * Tensor.arange(past.shape[0], past.shape[0] + 4),
        TOKENS,
        floats(S),
    ),
    "float arange": (lambda x: Tensor.arange(0.0, x.shape[0], 0.5) * x.sum(), floats(T)),
    "linspace": (lambda x: x * Tensor.linspace(-1, 2, x.shape[0]), floats(T)),
    "filled": (lambda x: x.new_zeros(x.shape) + Tensor.full(x.shape, x.shape[1]) * x, TOKENS),
    "eye": (lambda x: x @ Tensor.eye(x.shape[1]), floats(B, T)),
    "causal mask": (_causal, TOKENS),
    "triu": (lambda x: x.triu(x.shape[1] - x.shape[0] + 1), floats(T, S)),
    "layer_norm": (lambda x, w: x.layer_norm(4, w, w), TOKENS, floats(4)),
    "rms_norm": (lambda x: x.rms_norm(x.shape[1:]), TOKENS),
    "group_norm": (lambda x: x.group_norm(2), IMAGES),
    "batch_norm": (lambda x: x.batch_norm(None, None, training=True), IMAGES),
    "dropout": (lambda x: (x.dropout(0.3), x.flatten().dropout(), x.dropout2d()), IMAGES),
    "noise": (lambda x: x * x.randn_like() + Tensor.randint(0, x.shape[1], x.shape), TOKENS),
    "attention": (lambda *x: Tensor.scaled_dot_product_attention(*x, is_causal=True), *HEADS),
    "rotary": (lambda x, past: x.rotary_embedding(past.shape[0]), TOKENS, floats(S)),
    "cross_entropy": (
        lambda x, y: x.view(-1, 4).cross_entropy(y.view(-1), label_smoothing=0.1),
        TOKENS,
        integers(B, T, low=0, high=4),
    ),
    "moments": (lambda x: (x.mean((0, 1)), x.var(1), x.std(0, unbiased=False)), TOKENS),
    "cat": (lambda x, y: Tensor.cat([x, y, x], 1)[:, 1:], TOKENS, floats(B, S, 4)),
    "stack": (lambda x: Tensor.stack(x.chunk(2, -1), 1), TOKENS),
    "halves": (lambda x: x.repeat(1, 2, 1).chunk(2, 1)[1] * x, TOKENS),
    "split": (lambda x: x.split([1, x.shape[1] - 1], 1), TOKENS),
    "tensor_split": (lambda x: (*x.tensor_split(3, 1), *x.tensor_split([2, -1], 1)), TOKENS),
    "pad": (lambda x: (x.pad((1, 2, 3, 0)), x.pad((2, 1), "replicate")), IMAGES),
    "pad to a multiple": (
        lambda x: x.pad((0, -x.shape[1] % 4)).view(x.shape[0], -1, 4),
        floats(B, T),
    ),
    "conv": (lambda x, w: x.conv2d(w, padding=1).conv2d(w, stride=2, padding=1), IMAGES, WEIGHT),
    "conv_transpose": (lambda x, w: x.conv_transpose2d(w, None, 2, 1, 1), IMAGES, WEIGHT),
    "max_pool": (lambda x: x.max_pool2d(3, 2, 1, return_indices=True), IMAGES),
    "avg_pool": (lambda x: x.avg_pool2d(3, 2, 1, ceil_mode=True), IMAGES),
    "global pool": (lambda x: (x.adaptive_avg_pool2d(1), x.adaptive_max_pool2d(1)), IMAGES),
    "adaptive pool": (lambda x: (x.adaptive_avg_pool2d(3), x.adaptive_max_pool2d(2)), IMAGES),
    "upsample": (lambda x: x.interpolate(scale_factor=2.0), IMAGES),
    "bilinear": (lambda x: x.interpolate(scale_factor=1.5, mode="bilinear"), IMAGES),
    "resize": (
        lambda x: x.interpolate((8, x.shape[2]), mode="bilinear", align_corners=True),
        IMAGES,
    ),
    "repeat": (lambda x: x.repeat(2, x.shape[0], 1).repeat_interleave(2, 1), TOKENS),
    "running": (lambda x: (x.cumsum(1), x.cumprod(1), x.cummax(0), x.logcumsumexp(1)), TOKENS),
    "argmax": (lambda x: (x.argmax(1), x.argmax(), x.max(1).values), TOKENS),
    "gather": (lambda x: x.gather(1, x.argmax(1, keepdim=True)), TOKENS),
    "index": (lambda x: (x[Tensor.arange(x.shape[0]), x[..., 0].argmax(1)], x[:, [0, -1]]), TOKENS),
    "slices": (lambda x: (x[:, -1], x[:, :-1], x[:, -3:], x[:, 8:], x[::2, ::-3]), TOKENS),
    "roll": (lambda x: x.roll(2, 1).flip(0).diff(dim=1), TOKENS),
    "ceil": (lambda x: x[: math.ceil(x.shape[0] / 3)] / x.shape[0] ** 0.5, TOKENS),
    "sizes as data": (
        lambda x: (Tensor(x.shape), x / np.sqrt(x.shape[1]), Tensor([0.5, x.numel()])),
        TOKENS,
    ),
    "whole window": (lambda x: x.avg_pool2d(x.shape[2:]), IMAGES),
    "diagonal": (lambda x: (x.diagonal(1), x[0].diag_embed(), x.roll(13, 0)), floats(T, S)),
    "sort": (lambda x: (x.sort(1, descending=True), x.topk(2), x.median(0)), TOKENS),
    "searchsorted": (lambda x, y: x.sort().values.searchsorted(y), floats(T), floats(S)),
    "linalg": (lambda x: zyxc.linalg.cholesky(x.mT @ x + Tensor.eye(4)), TOKENS),
    "scan": (_recurrence, TOKENS, floats(4, 4)),
    "reverse scan": (lambda x, w: _recurrence(x[:, 1:], w, True), TOKENS, floats(4, 4)),
    "empty scan": (lambda x: zyxc.scan(lambda h, e: (h * e, h), x[0], x[1:]), TOKENS),
    "while_loop": (_doubled, TOKENS),
    "cond": (lambda x: zyxc.cond(x.sum() > 0, lambda: x.softmax(1), lambda: x.flip(0)), TOKENS),
    "vmap": (zyxc.vmap(lambda x: (x @ x.T).dropout().sort().values[x[:, 0].argmax()]), TOKENS),
    "vmap of scan": (zyxc.vmap(_recurrence, (0, None)), TOKENS, floats(4, 4)),
    "vmap of cond": (zyxc.vmap(lambda x: zyxc.cond(x.sum() > 0, x.exp, x.sin)), TOKENS),
    "jvp": (lambda x: zyxc.jvp(lambda x: x.softmax(1).amax(0), (x,), (x.cos(),)), TOKENS),
    "hessian": (zyxc.hessian(lambda x: x.logsumexp(0).prod()), floats(B, 2)),
    "custom_gradient": (_reversed_gradient, TOKENS),
    "recurrent": (lambda x: (LSTM(x), GRU(x)), TOKENS),
    "multihead": (lambda x, y: ATTENTION(x, y, y, y[..., 0] > 1), TOKENS, floats(B, S, 4)),
    "transformer": (
        lambda x, y: TRANSFORMER(
            y, x, tgt_mask=nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        ),
        TOKENS,
        floats(B, S, 4),
    ),
    "ctc": (
        lambda x, y: x.log_softmax(-1).ctc_loss(y, y[:, 0] * 0 + x.shape[0], y[:, 0] * 0 + 1),
        floats(T, B, 4),
        integers(B, S, low=1, high=4),
    ),
}

GUARDED = {
    "squeeze": (lambda x: x.squeeze(), TOKENS),
    "squeeze of one": (lambda x: x[6:].squeeze(0), floats(T, B)),
    "pieces": (lambda x: x.split(3, 1), TOKENS),
    "branch": (lambda x: x.exp() if x.shape[1] > 6 else x, TOKENS),
    "even": (lambda x: x[1:].view(-1, 2), floats(T)),
    "short table": (lambda x, p: x * p[: x.shape[0]], floats(T), floats(8)),
    "flattened": (lambda x: x.max_pool2d(5).view(x.shape[0], 4), IMAGES),
    "constant size": (lambda x, w: (w + x[::2]).cumsum(0) @ w, floats(T), floats(4)),
    "carry": (
        lambda x, p: zyxc.scan(lambda h, e: (p[: x.shape[1]] * h * e, h), x[0], x),
        floats(B, T),
        floats(8),
    ),
    "branches": (lambda x: zyxc.cond(x[0] > 0, lambda: x[:8], lambda: x * x), floats(T)),
}


@pytest.mark.parametrize("name", GENERAL)
def test_stays_general(name):
    function, *arrays = GENERAL[name]
    assert not _varying(function, arrays).refused()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in GENERAL if name != "batch_norm"])
def test_an_example_of_one_is_as_general(name):
    function, *arrays = GENERAL[name]
    assert not _varying(function, arrays, examples=dict.fromkeys([B, T, S], 1)).refused()


@pytest.mark.parametrize("name", ["cat", "attention", "scan", "running"])
def test_an_example_may_be_empty(name):
    function, *arrays = GENERAL[name]
    varying = _varying(function, arrays, examples={T: 0}, least=0)
    assert varying.check({T: 0}) and varying.check({T: 8})


@pytest.mark.parametrize("name", GUARDED)
def test_is_right_wherever_its_guards_hold(name):
    function, *arrays = GUARDED[name]
    varying = _varying(function, arrays)
    varying.refused()
    assert varying.frozen._trace.guards and varying.check({})


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_mixed_precision(precision):
    def layers(x, w):
        return ((x @ w).relu() @ w).mean(1)

    assert not _varying(layers, [TOKENS, floats(4, 4)], precision=precision).refused()


def test_second_derivatives():
    def layers(x, w):
        return x.conv2d(w, stride=2, padding=1).group_norm(2).softmax(-1)

    assert not _varying(layers, [IMAGES.astype(float), WEIGHT.astype(float)], orders=2).refused()


def _rows():
    for name, rows in tables().items():
        yield pytest.param(
            [row for row in rows if row.frozen][:: 7 if name == "elementwise" else 2], id=name
        )


@pytest.mark.slow
@pytest.mark.parametrize("rows", list(_rows()))
def test_no_op_is_silently_wrong(rows):
    """Every size of a row varies. It may refuse that, as when an argument repeats a size."""
    general = 0
    for row in rows:
        sizes = {size for array in row.arrays for size in array.shape if size > 1}
        try:
            varying = Varying(row.called, row.arrays, sorted(sizes), row.orders)
        except (zyxc.ShapeError, IndexError):
            continue
        general += not varying.refused()
    assert general >= len(rows) / 5
