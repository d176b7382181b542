"""Everyday spellings of common layers, which one pattern each must match, and near misses."""

import math

import numpy as np
import pytest

import zyxc
from tests.egraph.harness import Explored, computed, on_tensors, operand, pattern
from tests.egraph.layers import (
    EPS,
    gradients,
    library_rms,
    linear_loss,
    mean,
    rms,
    rotary,
    rotate_half,
)
from zyxc import Tensor
from zyxc.egraph.match.patterns import instantiate, traced
from zyxc.graph.dtypes import DType
from zyxc.graph.editing import strip_views
from zyxc.graph.ops import Op

ROWS, ROW = operand(4, 8), operand(8)
X, W = operand(2, 3, 6), operand(6)
HALF_X, HALF_W = (operand(*each.shape, dtype=DType.BF16) for each in (X, W))


def llama_rms(x, w):
    wide = x.float()
    return w * (wide * (mean(wide.pow(2)) + EPS).rsqrt()).to(x.dtype)


def centred(x):
    return x - mean(x)


def rotary_by_chunks(x, cos, sin):
    first, second = x.chunk(2, -1)
    return Tensor.cat((second.neg(), first), dim=-1) * sin + cos * x


def powers(x):
    return (x - x.amax(-1, keepdim=True)).exp()


def residual(x, y):
    return x + y.tanh()


def causal(mask):
    return lambda x: mask(x @ x.transpose(-1, -2), Tensor.ones(x.shape[-2:])).softmax(-1)


# Each family has a reference and its example, the arguments of its spellings, and those spellings.
# One that takes other arguments comes with them. A name that starts with "not" must not match.
FAMILIES = {
    "rms": (rms, [ROWS, ROW], [X, W], {
        "library": library_rms,
        "llama": llama_rms,
        "square": lambda x, w: w * x * (mean(x.square()) + EPS).rsqrt(),
        "sqrt": lambda x, w: x / (mean(x**2) + EPS).sqrt() * w,
        "weight inside": lambda x, w: x * w / (EPS + mean(x * x)).sqrt(),
        "scale first": lambda x, w: x * (w * (mean(x * x) + EPS).rsqrt()),
        "power": lambda x, w: x * (mean(x * x) + EPS) ** -0.5 * w,
        "half power": lambda x, w: x / (mean(x * x) + EPS).pow(0.5) * w,
        "reciprocal": lambda x, w: x * (mean(x * x) + EPS).sqrt().reciprocal() * w,
        "sum": lambda x, w: x * ((x * x).sum(-1, keepdim=True) / 6 + EPS).rsqrt() * w,
        "sum times": lambda x, w: x * ((x * x * (1 / 6)).sum(-1, True) + EPS).rsqrt() * w,
        "unsqueeze": lambda x, w: x * ((x * x).mean(-1) + EPS).rsqrt()[..., None] * w[None, None],
        "einsum": lambda x, w: (
            x * (zyxc.einsum("btd,btd->bt", x, x)[..., None] / 6 + EPS).rsqrt() * w
        ),
        "flattened": lambda x, w: rms(x.reshape(-1, 6), 1).reshape(x.shape) * w,
        "one plus weight": lambda x, w: rms(x, 1 + w),
        "vector": (rms, W, W),
        "four axes": (rms, operand(2, 3, 1, 6), W),
        "widened": (lambda x, w: rms(x.float(), w.float()).to(x.dtype), HALF_X, HALF_W),
        "promoted": (lambda x, w: rms(x.float(), w), HALF_X, HALF_W),
        "library in BF16": (library_rms, HALF_X, HALF_W),
        "not another eps": lambda x, w: x * (mean(x * x) + 1e-5).rsqrt() * w,
        "not eps outside": lambda x, w: x / (mean(x * x).sqrt() + EPS) * w,
        "not a sum": lambda x, w: x * ((x * x).sum(-1, True) + EPS).rsqrt() * w,
        "not another axis": (
            lambda x, w: x * ((x * x).mean(0, True) + EPS).rsqrt() * w, operand(6, 6), W
        ),
        "not scaled by columns": (
            lambda x, w: x * ((x * x).mean(1) + EPS).rsqrt() * w, operand(6, 6), W
        ),
        "not a weight for rows": (lambda x, w: rms(x, w[:, None]), operand(6, 6), W),
        "not rounded inside": (llama_rms, HALF_X, HALF_W),
    }),
    "rms in BF16": (library_rms, [HALF_X, HALF_W], [HALF_X, HALF_W], {
        "llama": llama_rms,
        "narrow throughout": rms,
        "not F16": (library_rms, *(operand(*x.shape, dtype=DType.F16) for x in (X, W))),
    }),
    "rms that rounds often": (rms, [HALF_X, HALF_W], [HALF_X, HALF_W], {
        "itself": rms,
        "not a program that rounds once": library_rms,
    }),
    "rms gradient": (gradients(rms), [ROWS, ROW, ROWS], [X, W, X], {
        "itself": gradients(rms),
        "library": gradients(library_rms),
        "llama": gradients(llama_rms),
        "sqrt": gradients(lambda x, w: x / (mean(x**2) + EPS).sqrt() * w),
        "residual": gradients(rms, residual),
        "llama with a residual": gradients(llama_rms, residual),
        "library with a residual": gradients(library_rms, residual),
        "not detached": gradients(lambda x, w: x * (mean(x * x) + EPS).rsqrt().detach() * w),
    }),
    "library rms gradient": (gradients(library_rms), [ROWS, ROW, ROWS], [X, W, X], {
        "llama with a residual": gradients(llama_rms, residual),
    }),
    "layer norm": (lambda x, w, b: x.layer_norm(x.shape[-1:], w, b), [ROWS, ROW, ROW], [X, W, W], {
        "by hand": lambda x, w, b: w * centred(x) / (mean(centred(x) ** 2) + 1e-5).sqrt() + b,
        "var": lambda x, w, b: (
            b + centred(x) * (x.var(-1, False, keepdim=True) + 1e-5).rsqrt() * w
        ),
        "sum": lambda x, w, b: (
            (c := x - x.sum(-1, True) / 6) * (w / (mean(c * c) + 1e-5).sqrt()) + b
        ),
        "not unbiased": lambda x, w, b: (
            centred(x) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * w + b
        ),
        "not one pass": lambda x, w, b: (
            centred(x) / (mean(x * x) - mean(x) ** 2 + 1e-5).sqrt() * w + b
        ),
    }),
    "swiglu": (lambda a, b: a.silu() * b, [ROWS, ROWS], [X, X], {
        "commuted": lambda a, b: b * a.silu(),
        "sigmoid": lambda a, b: a * a.sigmoid() * b,
        "sigmoid last": lambda a, b: a * b * a.sigmoid(),
        "sigmoid inside": lambda a, b: a * (a.sigmoid() * b),
        "exp": lambda a, b: a * b / (1 + (-a).exp()),
        "chunks": (lambda x: (halves := x.chunk(2, -1))[0].silu() * halves[1], X),
        "not glu": lambda a, b: a.sigmoid() * b,
        "not silu alone": lambda a, b: a * a.sigmoid(),
        "not steeper": lambda a, b: a * (1.702 * a).sigmoid() * b,
    }),
    "gelu": (lambda x: x.gelu(), [ROWS], [X], {
        "half first": lambda x: 0.5 * x * (1 + (x / math.sqrt(2)).erf()),
        "half last": lambda x: x * ((x * 0.7071067811865476).erf() + 1) / 2,
        "not tanh": lambda x: x.gelu("tanh"),
        "not a short constant": lambda x: 0.5 * x * (1 + (x / 1.414).erf()),
    }),
    "tanh gelu": (lambda x: x.gelu("tanh"), [ROWS], [X], {
        "gpt2": lambda x: (
            0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))).tanh())
        ),
        "factored": lambda x: 0.5 * x * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh()),
        "not minus": lambda x: 0.5 * x * (1 - (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh()),
    }),
    "bias and relu": (lambda x, b: (x + b).relu(), [ROWS, ROW], [X, W], {
        "commuted": lambda x, b: (b + x).relu(),
        "reshaped bias": lambda x, b: (x + b.reshape(1, 1, -1)).relu(),
        "linear": (lambda x, w, b: x.linear(w, b).relu(), X, operand(5, 6), operand(5)),
        "clamp": lambda x, b: (x + b).clamp(min=0),
        "not subtracted": lambda x, b: (x - b).relu(),
    }),
    "rotary": (rotary, [operand(2, 4, 8), ROWS, ROWS], [X, operand(3, 6), operand(3, 6)], {
        "chunks": rotary_by_chunks,
        "heads": (rotary, operand(2, 4, 3, 6), *[operand(1, 1, 3, 6)] * 2),
        "transposed heads": (
            lambda x, cos, sin: rotary(x.reshape(2, 3, 2, 6).transpose(1, 2), cos, sin),
            operand(2, 3, 12), *[operand(3, 6)] * 2,
        ),
        "negated first": lambda x, cos, sin: (
            x * cos + Tensor.cat([(-x)[..., 3:], x.narrow(-1, 0, 3)], 2) * sin
        ),
        "not backwards": lambda x, cos, sin: x * cos - rotate_half(x) * sin,
        "not interleaved": lambda x, cos, sin: (
            x * cos + Tensor.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
        ),
        "not uneven": lambda x, cos, sin: x * cos + Tensor.cat([-x[..., 2:], x[..., :2]], 2) * sin,
    }),
    "linear loss": (
        linear_loss,
        [ROWS, operand(5, 8), operand(4, dtype=DType.I64)],
        [X, operand(7, 6), operand(2, 3, dtype=DType.I64)],
        {
            "flattened logits": lambda h, w, y: h.linear(w).view(-1, 7).cross_entropy(y.flatten()),
            "flattened states": lambda h, w, y: (h.flatten(0, 1) @ w.T).cross_entropy(y.flatten()),
            "transposed": lambda h, w, y: h.linear(w).transpose(1, 2).cross_entropy(y),
            "einsum": lambda h, w, y: zyxc.einsum("btd,vd->bvt", h, w).cross_entropy(y),
            "weight by columns": (
                lambda h, w, y: (h @ w).flatten(0, 1).cross_entropy(y.flatten()),
                X, operand(6, 7), operand(2, 3, dtype=DType.I64),
            ),
            "not smoothed": lambda h, w, y: (
                h.linear(w).transpose(1, 2).cross_entropy(y, label_smoothing=0.1)
            ),
            "not another ignored label": lambda h, w, y: (
                h.linear(w).transpose(1, 2).cross_entropy(y, ignore_index=0)
            ),
        },
    ),
    "softmax": (lambda x: x.softmax(-1), [ROWS], [X], {
        "divided": lambda x: powers(x) / powers(x).sum(-1, keepdim=True),
        "reciprocal": lambda x: powers(x).sum(2)[..., None].reciprocal() * powers(x),
        "scaled": lambda x: (x / 3).softmax(2),
        "not without the maximum": lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
        "not a mean": lambda x: powers(x) / mean(powers(x)),
    }),
    "causal softmax": (
        causal(lambda x, ones: x.masked_fill(ones.tril() == 0, -math.inf)),
        [operand(2, 4, 4)],
        [operand(2, 3, 5, 5)],
        {
            "triu": causal(lambda x, ones: x.masked_fill(ones.triu(1).bool(), -math.inf)),
            "where": causal(lambda x, ones: Tensor.where(ones.bool().tril(), x, -math.inf)),
            "negated": causal(lambda x, ones: x.masked_fill(~ones.bool().tril(), -math.inf)),
            "not shifted": causal(lambda x, ones: x.masked_fill(ones.tril(1) == 0, -math.inf)),
            "not upper": causal(lambda x, ones: x.masked_fill(ones.triu() == 0, -math.inf)),
        },
    ),
    "sum": (lambda a: a.exp() + a.sin(), [ROWS], [X], {
        "in a longer sum": (lambda a, b: a.sin() + b + a.exp(), X, X),
        "not subtracted": (lambda a, b: b - a.sin() + a.exp(), X, X),
        "not by cancelling factors": lambda a: a.exp() * a / a + a.sin(),
        "not by cancelling terms": lambda a: 2 * a.exp() + a.sin() - a.exp(),
    }),
}  # fmt: skip
CASES = [(family, name) for family, (*_, spellings) in FAMILIES.items() for name in spellings]


def assert_computes(explored, match):
    random = np.random.default_rng(0)
    arrays = [
        (random.normal(size=x.shape) if x.dtype.is_float else random.integers(5, size=x.shape))
        for x in explored.inputs
    ]
    arrays = [array.astype(x.dtype.numpy) for array, x in zip(arrays, explored.inputs, strict=True)]
    results = instantiate(traced(match.pattern, match.operands, match.scalars), match.arguments)
    values = computed([*results, *match.outputs, *explored.outputs, *explored.roots], arrays)
    roots = explored.roots[: len(explored.outputs)]
    for mine, theirs in zip([*results, *explored.outputs], [*match.outputs, *roots], strict=True):
        close = 3e-2 if mine.dtype.is_half else 1e-5
        found, expected = (values[x].astype(np.float64).ravel() for x in (mine, theirs))
        np.testing.assert_allclose(found, expected, rtol=close, atol=close)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_spelling(family, name):
    reference, example, operands, spellings = FAMILIES[family]
    function = spellings[name]
    if isinstance(function, tuple):
        function, *operands = function
    found = pattern(reference, *example)
    explored = Explored(on_tensors(function), *operands, patterns=[found], math="strict")
    assert explored.found.report.matching_stopped == "saturated"
    assert bool(explored.found.matches) != name.startswith("not")
    for match in explored.found.matches:
        assert_computes(explored, match)
        assert [len(x.shape) for x in match.operands] == [len(x.shape) for x in example]
        # No broadcast is stored for the kernel's sake.
        assert all(strip_views(x, [Op.CAST])[0].op is not Op.EXPAND for x in match.inputs)


def test_a_sum_is_regrouped_only_for_a_match():
    step = on_tensors(gradients(rms, residual))
    other = pattern(gradients(lambda x, w: x.rms_norm(x.shape[-1:], w, 0.1)), ROWS, ROW, ROWS)
    with_pattern, without = (Explored(step, X, W, X, patterns=each) for each in ([other], []))
    assert not with_pattern.found.matches
    assert with_pattern.ops() == without.ops()
