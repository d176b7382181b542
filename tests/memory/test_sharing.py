"""What plans share, and what they let go of."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import zyxc
from zyxc import Tape, Tensor
from zyxc.plan.cache import loaded
from zyxc.plan.fusion import weights

SIDE = 512


def product(weight, rows, transposed=False):
    x = Tensor.randn(rows, SIDE)
    with Tape() as tape:
        return tape.freeze([x.linear(weight) if transposed else x @ weight], [x])


def check(step, weight, rows):
    x = np.random.default_rng(rows).standard_normal((rows, SIDE), np.float32)
    np.testing.assert_allclose(step.replay([x])[0], x @ weight, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("transposed", [False, True])
def test_plans_of_any_size_share_one_packed_weight(transposed):
    weight, sizes = Tensor.randn(SIDE, SIDE).realize(), (4, 7, 16, 33, 100)
    steps = [product(weight, rows, transposed) for rows in sizes]
    packed = set()
    for step, rows in zip(steps, sizes, strict=True):
        check(step, weight.numpy().T if transposed else weight.numpy(), rows)
        packed.update(step._runner._results._held.values())
    assert len(packed) == 1


def test_a_shared_packing_follows_its_own_weight():
    first, second = (Tensor.randn(SIDE, SIDE).realize() for _ in range(2))
    steps = [(product(weight, rows), weight, rows) for weight in (first, second) for rows in (8, 9)]
    for _ in range(3):
        for step, weight, rows in steps:
            check(step, weight.numpy(), rows)
            first.assign(first * -1).realize()


def test_large_weights_are_not_packed(monkeypatch, empty_cache):
    monkeypatch.setattr(weights, "MOST_PREPACKED", SIDE)
    weight = Tensor.randn(SIDE, SIDE).realize()
    step = product(weight, 20)
    check(step, weight.numpy(), 20)
    assert not step._plan.executable.prepacks
    assert "no packed copy" in step.explain()


def centred(rows):
    x = Tensor.randn(rows, 256)
    with Tape() as tape:
        y = (x @ x.T).tanh()
        return tape.freeze([(y - y.mean(0)).square().sum(1)], [x], disable=["tile-rows"]), x


def test_plans_share_scratch_memory_unless_they_run_at_once():
    tracemalloc.start()
    try:
        steps = [centred(rows) for rows in range(700, 706)]
        expected = [step.replay([x])[0].numpy() for step, x in steps]
        arrays = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
    finally:
        tracemalloc.stop()
    inputs = sum(4 * x.numel() for _, x in steps)
    assert sum(each.size for each in arrays.traces) - inputs < 2 * steps[-1][0].plan.peak_bytes
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda pair: pair[0].replay(pair[1:])[0].numpy(), steps * 3)
        for one, other in zip(found, expected * 3, strict=True):
            np.testing.assert_array_equal(one, other)


def test_a_library_is_unloaded_with_its_plan():
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(".so (deleted)")

    centred(5)
    before, (step, x) = mappings(), centred(6)
    assert mappings() > before
    expected = step.replay([x])[0].numpy()
    del step
    assert mappings() == before
    np.testing.assert_array_equal(centred(6)[0].replay([x])[0], expected)


def test_jit_keeps_plans_within_a_bound_in_bytes(monkeypatch):
    monkeypatch.setattr(loaded, "capacity", lambda: 1 << 20)
    spread = zyxc.jit(dynamic=False)(lambda x: x[:, None] * Tensor.arange(1000.0))
    for rows in [*range(100, 108), 100]:
        assert spread(Tensor.ones(rows)).numpy()[-1, -1] == 999
    assert 2 <= sum(bool(x.frozen) for each in spread._caches.values() for x in each.entries) <= 5
