"""The work of a padded plan follows the real sizes. The memory that it writes is the witness."""

import itertools

import numpy as np
import pytest

import zyxc
from tests.fuzz.varying import own_arena
from tests.tiled.forcing import forced, skips, tiled
from zyxc import Dim, Tensor

RANDOM = np.random.default_rng(0)
BOUNDS = {"b": 4, "t": 96}


def arrays_of(shapes, sizes):
    return [
        RANDOM.standard_normal([sizes.get(x, x) for x in shape], np.float32) / 4 for shape in shapes
    ]


def frozen_with_gradients(function, shapes, sizes, dims, **options):
    inputs = [
        Tensor(array).dynamic({at: dims[x] for at, x in enumerate(shape) if x in dims})
        for array, shape in zip(arrays_of(shapes, sizes), shapes, strict=True)
    ]
    with zyxc.Tape() as tape:
        loss = function(*inputs).square().mean()
        return tape.freeze([loss, *tape.gradient(loss, inputs)], inputs, tune=0, **options)


def varying(function, shapes, **options):
    dims = {name: Dim(name, max=bound) for name, bound in BOUNDS.items()}
    return frozen_with_gradients(function, shapes, BOUNDS, dims, device="c", **options)


def bytes_written(frozen, function, shapes, sizes):
    """In the arena, which is NaN before. The results must be those at the exact sizes."""
    runner, arrays = frozen._runner._runner, arrays_of(shapes, sizes)
    arena = own_arena(runner)[: runner._scratch_at]
    arena[...] = 0xFF
    found = frozen.replay(arrays)
    exact = frozen_with_gradients(function, shapes, sizes, {}, device="reference").replay(arrays)
    for one, other in zip(found, map(Tensor.numpy, exact), strict=True):
        np.testing.assert_allclose(one.numpy(), other, 1e-3, 1e-4 * np.abs(other).max())
    return (arena != 0xFF).sum()


def layers(x, *weights):
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x = x + (x.layer_norm([16]).flatten(0, 1) @ up).gelu().view(*x.shape[:2], -1) @ down
    return x


def attention(q, k, v):
    return q.scaled_dot_product_attention(k, v, is_causal=True)


CASES = {
    "layers": (layers, [("b", "t", 16), *[(16, 32), (32, 16)] * 4]),
    "attention": (attention, [("b", 2, "t", 8)] * 3),
    "images": (
        lambda x, w: x.conv2d(w, padding=1).relu().max_pool2d(3, 2, 1),
        [("b", 3, "t", "t"), (4, 3, 3, 3)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_quarter_of_each_size_writes_far_less(case):
    frozen = varying(*CASES[case], disable=["tile-rows"])
    whole, *quarters = (
        bytes_written(frozen, *CASES[case], BOUNDS | sizes) for sizes in ({}, {"b": 1}, {"t": 23})
    )
    assert max(quarters) < 0.45 * whole
    assert ("Repeated blocks" in frozen.explain()) == (case == "layers")


def test_tiled_attention_still_skips_hidden_columns():
    with forced(rows=16):
        frozen = varying(*CASES["attention"])
    assert set(map(skips, tiled(frozen.plan.kernels))) == {True}
    for sizes in ({"b": 1, "t": 1}, {"b": 3, "t": 41}, BOUNDS):
        bytes_written(frozen, *CASES["attention"], sizes)


def test_few_tokens_fill_the_vectors_and_leave_large_weights_unpacked():
    def feed_forward(x, up, down):
        return x + x.linear(up).gelu().linear(down)

    shapes, dims = [("b", "t", 512), (1030, 512), (512, 1030)], {"b": 2, "t": 48}
    x, *weights = arrays = arrays_of(shapes, dims)
    inputs = [Tensor(x).dynamic({0: Dim("b", max=2), 1: Dim("t", max=48)}), *map(Tensor, weights)]
    with zyxc.Tape() as tape:
        frozen = tape.freeze([feed_forward(*inputs)], inputs, tune=0, device="c")
    assert {each.schedule.get("column") for each in frozen.plan.kernels} - {None} == {1}
    expected = feed_forward(*map(Tensor, arrays)).numpy()
    runner = frozen._runner._runner
    for batch, length in itertools.product((1, 2), range(1, 49)):
        own_arena(runner)[...] = 0xFF
        (found,) = frozen.replay([x[:batch, :length], *weights])
        np.testing.assert_allclose(found.numpy(), expected[:batch, :length], 1e-3, 1e-3)
