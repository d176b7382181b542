"""Tiled attention gives the graph's values, whatever its masks hide."""

import math

import numpy as np
import pytest

import zyxc
from tests.patterns.harness import assert_agree, normal
from tests.tiled.attention import both_ways, operands, sdpa
from tests.tiled.forcing import skips, tiled
from zyxc import DType, Tensor, nn

INF = math.inf


def scores(q, k):
    return q @ k.transpose(-2, -1)


def ones(q, k, dtype=DType.F32):
    return Tensor.ones(q.shape[-2], k.shape[-2], dtype=dtype)


def causal_by_hand(q, k, v):
    masked = (scores(q, k) / math.sqrt(q.shape[-1])).masked_fill(ones(q, k).tril() == 0, -INF)
    return masked.softmax(-1) @ v


MASKINGS = {
    "masked": sdpa(),
    "biased": sdpa(),
    "where": lambda q, k, v, m: Tensor.where(m, scores(q, k) * 0.3, -INF).softmax(-1) @ v,
    "filled": lambda q, k, v, m: (scores(q, k) / 3).masked_fill(m, -INF).softmax(-1) @ v,
    "added": lambda q, k, v, m: (scores(q, k) * -0.5 + m).softmax(-1) @ v,
}


def as_mask(name, visible):
    if name in ("biased", "added"):
        return np.where(visible, *normal(visible.shape), np.float32(-INF))
    return ~visible if name == "filled" else visible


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
    frozen, reference = both_ways(sdpa(is_causal=is_causal), arrays)
    for inputs in (arrays, *spoiled(arrays)):
        assert_agree(frozen, reference, inputs)
    first, second = ([x.numpy().tobytes() for x in frozen.replay(arrays)] for _ in range(2))
    assert first == second


@pytest.mark.unsampled
def test_huge_values_overflow_only_where_the_graph_does(compiled):
    """The first blocks of keys count in full until a later key outweighs them."""
    upstream, q, k, v = operands(heads=(1, 2), keys=200)
    bias = np.zeros((1, 1, 1, 200), np.float32)
    bias[..., :150] = -1e9
    arrays = [upstream * 1e-3, q, k, v, bias]
    frozen, reference = both_ways(sdpa(), arrays)
    v[:, :, :150] = np.finfo(np.float32).min
    assert all(np.isfinite(each.numpy()).all() for each in reference.replay(arrays))
    assert_agree(frozen, reference, arrays)
    bias[:], q[:], v[:] = 0, 0, 2e38
    np.testing.assert_allclose(frozen.replay(arrays)[0].numpy(), 2e38, rtol=1e-5)


def test_scores_that_overflow_reach_the_keys_that_are_skipped(compiled):
    arrays = operands()
    frozen, reference = both_ways(sdpa(is_causal=True), arrays)
    arrays[1][0, 0, 0] = arrays[2][0, 0, 0] = 1e25
    assert np.isnan(reference.replay(arrays)[3].numpy()[0, 0]).all()
    assert_agree(frozen, reference, arrays)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("masked", (37, 75)),
        ("biased", (2, 1, 37, 75)),
        ("where", (1, 3, 37, 75)),
        ("filled", (2, 3, 37, 75)),
        ("added", (2, 1, 1, 75)),
        ("masked", (2, 1, 1, 75)),
    ],
)
@pytest.mark.slow
def test_masks_with_hidden_rows_and_blocks(compiled, name, shape):
    random = np.random.default_rng(1).random(shape) < 0.7
    late, early, hidden_row = random.copy(), random.copy(), random.copy()
    late[..., :70], late[..., -1] = False, True
    early[..., 9:], early[..., 0] = False, True
    hidden_row[..., 9:] = hidden_row[..., 0, :] = False
    arrays = operands()
    frozen, reference = both_ways(MASKINGS[name], [*arrays, as_mask(name, random)])
    for visible in (random, late, early, hidden_row):
        assert_agree(frozen, reference, [*arrays, as_mask(name, visible)])
    for inputs in spoiled([*arrays, as_mask(name, early)]):
        assert_agree(frozen, reference, inputs)


def test_scores_far_below_zero(compiled):
    arrays = [*operands((1, 2), 3, 2, 2, 2), np.full((1, 2), -7e4, np.float32)]
    arrays[1][:], arrays[3][:] = 0, np.eye(2)
    frozen, _ = both_ways(sdpa(), arrays)
    assert (frozen.replay(arrays)[0].numpy() == 0.5).all()


@pytest.mark.parametrize(
    "attention",
    [
        lambda q, k, v: scores(q * 0.3, k).softmax(-1) @ v,
        lambda q, k, v: Tensor.where(ones(q, k).tril().bool(), scores(q, k), -INF).softmax(-1) @ v,
        lambda q, k, v: scores(q, k).softmax(-2) @ v,
        lambda q, k, v: scores(q, k).masked_fill(ones(q, k).tril(1) == 0, -INF).softmax(-1) @ v,
        lambda q, k, v: scores(q, k).masked_fill(ones(q, k).tril() == 0, -1.0).softmax(-1) @ v,
    ],
)
@pytest.mark.slow
def test_written_by_hand(attention):
    arrays = operands((1, 2), 40, 40, 8, 8)
    assert_agree(*both_ways(attention, arrays), arrays)


@pytest.mark.parametrize(
    ("attention", "sizes"),
    [
        (causal_by_hand, {"heads": (3,), "queries": 70, "keys": 19}),
        (sdpa(enable_gqa=True), {"heads": (2, 4), "shared": (2, 2)}),
        (sdpa(), {"shared": (2, 1), "queries": 3, "keys": 13}),
        (sdpa(), {"heads": (1, 2), "queries": 70, "width": 128, "value_width": 128}),
    ],
)
@pytest.mark.slow
def test_other_shapes(compiled, attention, sizes):
    arrays = operands(**sizes)
    assert_agree(*both_ways(attention, arrays), arrays)


@pytest.mark.parametrize("schedule", [{"rows": 48, "transposed": 0}, {"rows": 32, "shared": 1}])
@pytest.mark.slow
def test_other_schedules(schedule):
    arrays = operands((1, 1), 131, 133, 67, 5)
    assert_agree(*both_ways(sdpa(is_causal=True, scale=0.1), arrays, **schedule), arrays)


@pytest.mark.slow
def test_a_transformer_layer_skips_in_both_directions_unasked():
    layer, x = nn.CausalSelfAttention(128, 4), Tensor(*normal((8, 128, 128)))
    with zyxc.Tape(x) as tape:
        gradients = tape.gradient((layer(x) ** 2).sum(), layer)
        frozen = tape.freeze(gradients, device="c")
    assert sum(map(skips, tiled(frozen.plan.kernels))) == 2
