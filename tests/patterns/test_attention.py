"""The tiled attention kernels match however attention is written, and give the graph's values."""

import math

import numpy as np
import pytest

import zyxc
from tests.patterns.attention import both_ways, operands, sdpa, with_gradients
from tests.patterns.harness import assert_agree, freeze, normal, patterns_in
from zyxc import DType, Tensor, nn
from zyxc.backends.executable import Form
from zyxc.custom.implementation import Match
from zyxc.rewrites.attention.backward import backward
from zyxc.rewrites.attention.forward import forward
from zyxc.rewrites.attention.operands import Mask, Variant

INF = math.inf


def scores(q, k):
    return q @ k.transpose(-2, -1)


def ones(q, k, dtype=DType.F32):
    return Tensor.ones(q.shape[-2], k.shape[-2], dtype=dtype)


def causal_by_hand(q, k, v):
    masked = (scores(q, k) / math.sqrt(q.shape[-1])).masked_fill(ones(q, k).tril() == 0, -INF)
    return masked.softmax(-1) @ v


MASKINGS = {
    "attention/masked": sdpa(),
    "attention/biased": sdpa(),
    "attention/where": lambda q, k, v, m: Tensor.where(m, scores(q, k) * 0.3, -INF).softmax(-1) @ v,
    "attention/filled": lambda q, k, v, m: (scores(q, k) / 3).masked_fill(m, -INF).softmax(-1) @ v,
    "attention/added": lambda q, k, v, m: (scores(q, k) * -0.5 + m).softmax(-1) @ v,
}


def as_mask(name, visible):
    if name in ("attention/biased", "attention/added"):
        return np.where(visible, *normal(visible.shape), np.float32(-INF))
    return ~visible if name == "attention/filled" else visible


def spoiled(arrays):
    """Each float operand in turn with one bad value, where a causal mask hides most from it."""
    for at, array in enumerate(arrays[:4]):
        for value in (math.nan, INF, -INF):
            changed = array.copy()
            changed[0, 1, 1 if at < 2 else -1, 2] = value
            yield [*arrays[:at], changed, *arrays[at + 1 :]]


@pytest.mark.parametrize("is_causal", [False, pytest.param(True, marks=pytest.mark.unsampled)])
def test_values_at_odd_sizes_with_nan_and_infinity(compiled, is_causal):
    arrays = operands()
    name = "attention/causal" if is_causal else "attention"
    frozen, reference = both_ways(name, sdpa(is_causal=is_causal), arrays)
    for inputs in (arrays, *spoiled(arrays)):
        assert_agree(frozen, reference, inputs)
    first, second = ([x.numpy().tobytes() for x in frozen.replay(arrays)] for _ in range(2))
    assert first == second


def test_scores_that_overflow_reach_the_keys_that_are_skipped(compiled):
    arrays = operands()
    frozen, reference = both_ways("attention/causal", sdpa(is_causal=True), arrays)
    arrays[1][0, 0, 0] = arrays[2][0, 0, 0] = 1e25
    assert np.isnan(reference.replay(arrays)[3].numpy()[0, 0]).all()
    assert_agree(frozen, reference, arrays)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("attention/masked", (37, 75)),
        ("attention/biased", (2, 1, 37, 75)),
        ("attention/where", (1, 3, 37, 75)),
        ("attention/filled", (2, 3, 37, 75)),
        ("attention/added", (2, 1, 1, 75)),
        ("attention/masked", (2, 1, 1, 75)),
    ],
)
def test_masks_with_hidden_rows_and_blocks(compiled, name, shape):
    random = np.random.default_rng(1).random(shape) < 0.7
    late, early, hidden_row = random.copy(), random.copy(), random.copy()
    late[..., :70], late[..., -1] = False, True
    early[..., 9:], early[..., 0] = False, True
    hidden_row[..., 9:] = hidden_row[..., 0, :] = False
    arrays = operands()
    frozen, reference = both_ways(name, MASKINGS[name], [*arrays, as_mask(name, random)])
    for visible in (random, late, early, hidden_row):
        assert_agree(frozen, reference, [*arrays, as_mask(name, visible)])
    for inputs in spoiled([*arrays, as_mask(name, early)]):
        assert_agree(frozen, reference, inputs)


def test_scores_far_below_zero(compiled):
    arrays = [*operands((1, 1), 1, 2, 1, 2), np.full((1, 2), -7e4, np.float32)]
    arrays[1][:], arrays[3][:] = 0, np.eye(2)
    frozen, _ = both_ways("attention/biased", sdpa(), arrays)
    assert frozen.replay(arrays)[0].tolist() == [[[[0.5, 0.5]]]]


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("attention", lambda q, k, v: scores(q * 0.3, k).softmax(-1) @ v),
        ("attention", lambda q, k, v: (scores(q, k) / 7).softmax(-1) @ v),
        ("attention/causal", causal_by_hand),
        (
            "attention/causal",
            lambda q, k, v: (
                (scores(q, k) * 0.2).masked_fill(ones(q, k, DType.Bool).triu(1), -INF).softmax(-1)
                @ v
            ),
        ),
        (
            "attention/causal",
            lambda q, k, v: (
                Tensor.where(ones(q, k).tril().bool(), scores(q / 4, k), -INF).softmax(-1) @ v
            ),
        ),
        ("attention/causal", sdpa(is_causal=True, scale=2.0)),
    ],
)
def test_written_by_hand(name, attention):
    arrays = operands((1, 2), 16, 16, 8, 8)
    assert_agree(*both_ways(name, attention, arrays), arrays)


@pytest.mark.parametrize(
    ("name", "attention", "sizes"),
    [
        ("attention/flat/causal", causal_by_hand, {"heads": (3,), "queries": 70, "keys": 19}),
        ("attention", sdpa(enable_gqa=True), {"heads": (2, 4), "shared": (2, 2)}),
        ("attention", sdpa(), {"shared": (2, 1), "queries": 1, "keys": 3}),
        ("attention", sdpa(), {"heads": (1, 2), "width": 128, "value_width": 128}),
    ],
)
def test_other_shapes(compiled, name, attention, sizes):
    arrays = operands(**sizes)
    assert_agree(*both_ways(name, attention, arrays), arrays)


@pytest.mark.parametrize(("vectors", "keys_per_block"), [(3, 32), (4, 128)])
def test_other_block_sizes(vectors, keys_per_block):
    upstream, *qkv = arrays = operands((1, 1), 131, 133, 67, 5)
    expected = freeze(with_gradients(sdpa(is_causal=True, scale=0.1)), arrays, device="reference")
    result, *gradients = expected.replay(arrays)
    for build, inputs, outputs in (
        (forward, qkv, [result]),
        (backward, [*qkv, upstream], gradients),
    ):
        forms = (tuple(Form(x.shape, DType.F32) for x in xs) for xs in (inputs, outputs))
        kernel = build(Variant(Mask.CAUSAL), Match(*forms, (0.1,), 3, 32), vectors, keys_per_block)
        found = kernel.compile()(*map(Tensor, inputs))
        for got, wanted in zip(found if len(outputs) > 1 else [found], outputs, strict=True):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=2e-5)


@pytest.mark.parametrize(
    "attention",
    [
        lambda q, k, v: scores(q, k).softmax(-2) @ v,
        lambda q, k, v: scores(q, k).masked_fill(ones(q, k).tril(1) == 0, -INF).softmax(-1) @ v,
        lambda q, k, v: scores(q, k).masked_fill(ones(q, k).tril() == 0, -1.0).softmax(-1) @ v,
    ],
)
def test_near_misses_are_not_taken_for_plain_or_causal(attention):
    arrays = operands((1, 2), 16, 16, 8, 8)[1:]
    frozen = freeze(lambda _, *qkv: [attention(*qkv)], arrays)
    assert not {"attention", "attention/causal"} & set(patterns_in(frozen))
    reference = freeze(lambda _, *qkv: [attention(*qkv)], arrays, device="reference")
    assert_agree(frozen, reference, arrays)


def test_a_transformer_layer_gets_both_kernels_unasked():
    layer, x = nn.CausalSelfAttention(128, 4), Tensor(*normal((8, 128, 128)))
    with zyxc.Tape(x) as tape:
        gradients = tape.gradient((layer(x) ** 2).sum(), layer)
        frozen = tape.freeze(gradients, device="c")
    assert patterns_in(frozen) == ["attention/causal", "attention/causal/backward"]


def with_values_made_last(q, k, v):
    """The gradient of `v` is then used before those of `q` and `k` are made."""
    return (scores(q, k) / 8).softmax(-1) @ v.tanh()


@pytest.mark.parametrize("attention", [with_values_made_last, causal_by_hand])
def test_memory_grows_linearly_with_length(attention):
    half, whole = (
        freeze(with_gradients(attention), operands((1, 2), tokens, tokens, 64, 64)).plan.peak_bytes
        for tokens in (2048, 4096)
    )
    assert whole <= 2.05 * half
    assert whole < 4096**2, "less than one byte for each score of one head"
