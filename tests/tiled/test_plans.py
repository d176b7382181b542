"""A tiled kernel in a plan: what it skips, what disables it, and where the plan can go."""

import math
from unittest import mock

import numpy as np
import pytest

import zyxc
from tests.export import programs
from tests.patterns.harness import assert_agree, freeze, normal
from tests.tiled.attention import operands, sdpa, with_gradients
from tests.tiled.forcing import forced, skips, tiled
from zyxc import Tensor
from zyxc.kernel.tiled import skipping

QKV = normal(*[(1, 2, 512, 8)] * 3)


def causal(_, q, k, v):
    return [q.scaled_dot_product_attention(k, v, is_causal=True)]


@pytest.mark.parametrize("is_formula", [True, False])
def test_hidden_columns_are_not_read(is_formula):
    """Without the check that skipping is safe, a NaN reaches only the blocks that can see it."""
    _, *arrays = operands((1, 1), 64, 64)
    behind = np.arange(64)[:, None] - np.arange(64)
    arrays.append((behind < 0) | (behind > 8))

    def window(_, q, k, v, hidden):
        if is_formula:
            behind = Tensor.arange(64)[:, None] - Tensor.arange(64)
            hidden = (behind < 0) | (behind > 8)
        return [(q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v]

    def unchecked(_, node):
        return node.equals(node) | True

    with forced(rows=16), mock.patch.object(skipping._Bounds, "adds_nothing", unchecked):
        frozen = freeze(window, arrays)
    arrays[2][0, 0, 30] = np.nan
    rows = np.isnan(frozen.replay(arrays)[0].numpy()[0, 0]).any(-1)
    assert rows.reshape(4, 16).all(-1).tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("attention", "names", "other"),
    [
        (sdpa(), ["tile-rows", "attention"], "attention/causal"),
        (sdpa(is_causal=True), ["attention", "attention/causal"], "attention/masked"),
    ],
)
def test_released_names_disable_what_they_covered(attention, names, other):
    def count(name):
        frozen = freeze(lambda _, *qkv: [attention(*qkv)], QKV, disable=[name])
        return len(tiled(frozen.plan.kernels))

    assert [*map(count, names), count(other)] == [0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "dtype", "name"),
    [
        (sdpa(), None, "attention/backward"),
        (sdpa(is_causal=True), None, "attention/causal/backward"),
        (sdpa(), np.bool_, "attention/masked/backward"),
        (sdpa(), np.float32, "attention/biased/backward"),
    ],
)
def test_released_names_disable_the_gradient(attention, dtype, name):
    arrays = [QKV[0], *QKV, *[np.ones((512, 512), dtype)] * bool(dtype)]
    peaks = [
        freeze(with_gradients(attention), arrays, disable=each).plan.peak_bytes
        for each in ([], [name])
    ]
    assert peaks[0] < 2 * 512 * 512 * 4 < peaks[1]


@pytest.mark.slow
def test_a_tuned_plan_and_its_cached_copy(empty_cache):
    reference = freeze(causal, QKV, device="reference")
    tuned, cached = (freeze(causal, QKV, tune=2) for _ in range(2))
    (kernel,) = tiled(tuned.plan.kernels)
    assert kernel.measured and cached._plan.is_cached and tiled(cached.plan.kernels)
    assert_agree(tuned, reference, QKV)
    assert_agree(cached, reference, QKV)


@pytest.mark.slow
def test_a_saved_tape_and_exported_c(tmp_path):
    frozen = freeze(causal, QKV)
    expected = frozen.replay(QKV)
    folder = programs.exported(frozen, tmp_path / "model")
    loaded = zyxc.load(folder.with_suffix(".zyxc"))
    assert all(map(skips, tiled(loaded.plan.kernels))) and tiled(loaded.plan.kernels)
    np.testing.assert_array_equal(loaded.replay(QKV)[0].numpy(), expected[0].numpy())
    programs.build(folder, "-O1", *programs.STRICT)
    result, (written,) = programs.run_on(folder, QKV, 1)
    assert not result.returncode, result.stderr
    np.testing.assert_allclose(np.fromfile(written, np.float32), expected[0].flatten(), atol=1e-5)
