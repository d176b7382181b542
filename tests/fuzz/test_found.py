"""Faults that fuzzing led to, each in its smallest form."""

import numpy as np
import pytest

import zyxc
from tests.fuzz.planning import outlining, planning, tiling
from tests.fuzz.varying import poison
from tests.tiled.forcing import forced, skips, tiled
from zyxc import Tape, Tensor
from zyxc.graph import build
from zyxc.kernel.cpu.map_reduce import MapReduce
from zyxc.tensor.handle import node_of, view_of


def replayed(function, *arrays, **options):
    inputs = list(map(Tensor, arrays))
    with Tape(inputs) as tape:
        step = tape.freeze(function(*inputs), **options)
    return [output.tolist() for output in step.replay(list(arrays))]


@pytest.mark.parametrize("plan", range(1, 9))
def test_an_invariant_product_is_not_merged_with_one_that_varies(plan):
    shared, invariant = Tensor.full((3, 2), 2.0), Tensor.full((2, 2), 3.0)
    with planning(plan):
        found = replayed(lambda w: [shared @ w, shared @ invariant], np.ones((2, 4), np.float32))
    assert found == [[[4.0] * 4] * 3, [[12.0] * 2] * 3]


@pytest.mark.unsampled
def test_a_live_axis_that_always_fits_one_vector(compiled):
    """Its count of vectors is a constant, but not its extent."""

    def function(a, b):
        return [(-(product := a @ b)).sum(), product.T]

    arrays = np.float32([[1, 2], [3, 4]]), np.float32([[1, 2, 3], [4, 5, 6]])
    with planning(1), tiling(2):
        assert replayed(function, *arrays)[0] == -114


def test_an_invariant_routine_gets_its_constant_operand(compiled):
    matrix = Tensor([[2.0, 0.0], [0.0, 4.0]])

    def function(x):
        return [x + zyxc.linalg.solve(matrix, Tensor.eye(2))]

    assert replayed(function, np.ones((2, 2), np.float32)) == [[[1.5, 1.0], [1.0, 1.25]]]


def test_a_scatter_reads_broadcast_indices_where_they_lie(compiled):
    def function(*tensors):
        base, indices, updates = map(node_of, tensors)
        return [view_of(build.scatter(base, build.expand(indices, (2, 2, 1)), updates, 2, None))]

    base, updates = np.zeros((2, 2, 2), np.float32), np.float32([[[1], [2]], [[3], [4]]])
    indices = np.array([[[0], [1]], [[1], [0]]])[:1]  # What lies behind them would be wrong.
    found = replayed(function, base, indices, updates)
    assert found == [[[[1, 0], [0, 2]], [[3, 0], [0, 4]]]]


def test_a_huge_unsigned_index_is_clamped_to_the_last_element(compiled):
    def function(table, indices):
        return [view_of(build.gather(node_of(table), node_of(indices), 0))]

    assert replayed(function, np.float32([5, 6, 7]), np.uint64([2**63, 1])) == [[7, 6]]


@pytest.mark.parametrize("plan", range(4))
def test_a_product_whose_factors_both_lack_an_axis_updates_state_once(plan):
    state, x = Tensor(np.full(64, 10, np.float32)), Tensor(np.ones(64, np.float32))
    with planning(plan), Tape(x) as tape:
        state.assign(state + Tensor.ones(64, 64) @ x)
        step = tape.freeze([])
    step.replay([x])
    assert state.tolist() == [74] * 64


@pytest.mark.parametrize("plan", range(19, 24))
def test_gathered_lanes_are_reinterpreted_and_stored_in_part(plan, monkeypatch):
    """GCC 12 stopped on this with an internal error."""
    monkeypatch.setenv("ZYXC_THREADS", "2")
    x = np.arange(8 * 3 * 33, dtype=np.float32).reshape(8, 3, 33)
    with planning(plan):
        found = replayed(lambda x: [x.transpose(1, 2).view(zyxc.DType.I32)], x)
    assert found == [x.swapaxes(1, 2).view(np.int32).tolist()]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("discard", [lambda x: x * 0, lambda x: x[:0]], ids=["times 0", "empty"])
def test_a_loop_checks_its_indices_though_its_result_is_simplified_away(
    discard, is_nested, compiled
):
    def function(table, indices):
        def total(indices):
            return discard(zyxc.scan(lambda c, at: (c + table[at], None), table[:1], indices)[0])

        if is_nested:
            return [zyxc.scan(lambda _, row: (None, total(row)), None, indices)[1]]
        return [total(indices[0])]

    inputs = [Tensor([1, 2, 3]), Tensor([[0, 1]])]
    with Tape(inputs) as tape:
        step = tape.freeze(function(*inputs))
    with pytest.raises(IndexError, match="index 7"):
        step.replay([inputs[0], Tensor([[0, 7]])])


def test_a_tiled_region_whose_output_precedes_its_reductions():
    def function(x, y):
        row = (Tensor.ones(3) @ Tensor.full((3, x.shape[0]), 0.5))[:, None]
        return (row.square().sum(1)[:, None] + y.square().sum(1) - 2 * row @ y.T).logsumexp(0)

    size = zyxc.Dim("size", max=5)
    inputs = [Tensor.ones(shape).dynamic({0: size}) for shape in (4, (4, 1))]
    with planning(0), tiling(4), Tape() as tape:
        step = tape.freeze([function(*inputs)], inputs)
    given = Tensor.ones(3), Tensor([[1.0], [2.0], [4.0]])
    np.testing.assert_allclose(step.replay(given)[0].numpy(), function(*given).numpy(), 1e-6)


@pytest.mark.parametrize("plan", range(1, 4))
def test_a_product_with_a_constant_whose_sizes_vary(plan):
    def function(x):
        return x.mT @ Tensor.full(x.shape[1:2] * 2, 2.0, x.dtype)

    x = Tensor.ones(64, 5, 24).bfloat16().dynamic({1: zyxc.Dim("size", max=24)})
    with planning(plan), Tape() as tape:
        step = tape.freeze([function(x)], [x])
    (found,) = step.replay([Tensor.ones(64, 3, 24).bfloat16()])
    assert found.shape == (64, 24, 3) and (found == 6).all()


def test_a_repeated_block_reads_an_input_through_an_empty_scatter():
    def function(*tensors):
        base, indices, updates = map(node_of, tensors)
        return [view_of(build.scatter(base, indices, updates, 0, None)).sin().sin()]

    arrays = np.float32([1, 2]), np.zeros(0, np.int64), np.zeros(0, np.float32)
    with outlining(1):
        assert replayed(function, *arrays) == [pytest.approx(np.sin(np.sin([1, 2])))]


def test_a_gradient_in_a_branch_goes_through_an_earlier_loop():
    x, flag = Tensor(2.0), Tensor(True)
    with Tape() as tape:
        y, _ = zyxc.scan(lambda carry, _: (carry * carry, None), x, None, 2)
        slope = zyxc.cond(flag, lambda: tape.gradient(y, [x])[0], lambda: x * 0)
        step = tape.freeze([slope], [x, flag])
    assert step.replay([Tensor(3.0), flag])[0].item() == 4 * 3**3


def test_partial_sums_are_combined_in_one_step(monkeypatch, empty_cache):
    """With many threads, the cost model may like to split them again, and so on for ever."""
    monkeypatch.setenv("ZYXC_THREADS", "5")
    modelled = MapReduce.seconds
    monkeypatch.setattr(MapReduce, "seconds", lambda own, x: modelled(own, x) + (not x["split"]))
    assert replayed(lambda x: [x.sum(0)], np.ones((50, 3), np.float32)) == [[50.0] * 3]


def test_a_masked_infinity_is_not_skipped_when_the_check_needs_no_row():
    def function(query, key, value):
        is_hidden = Tensor.arange(2)[:, None] < Tensor.arange(19)
        return [(query @ key.mT).masked_fill(is_hidden, -1e4).maximum(0.0) @ value]

    query, key, value = (np.ones((1, 1, count, 1), np.float32) for count in (2, 19, 19))
    value[..., -1, 0] = np.inf
    with forced(transposed=1, shared=0), tiling(2):
        (found,) = replayed(function, query, key, value)
    assert np.isnan(found).all()


def test_the_check_of_skipping_computes_nothing_that_the_block_needs():
    """It does not run for a block that skips no column, such as the last ones here."""

    def gradients(query, key, value, seed, **options):
        with Tape() as tape:
            is_hidden = Tensor.arange(query.shape[2])[:, None] < Tensor.arange(19)
            scores = (query @ key.mT).masked_fill(is_hidden, -np.inf)
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            mixed = weights @ value / weights.sum(-1, keepdim=True)
            inputs = [query, key, value, seed]
            return tape.freeze(tape.gradient((mixed * seed).sum(), inputs[:3]), inputs, **options)

    random = np.random.default_rng(0)
    arrays = [random.standard_normal((1, 1, count, 1), np.float32) for count in (22, 19, 19, 22)]
    query, key, value, seed = map(Tensor, arrays)
    expected = gradients(query, key, value, seed, device="reference").replay(arrays)
    rows = {2: zyxc.Dim("rows", max=33)}
    with forced(transposed=1, shared=0, rows=8), tiling(1):
        step = gradients(query.dynamic(rows), key, value, seed.dynamic(rows), device="c", tune=0)
    assert any(map(skips, tiled(step.plan.kernels)))
    poison(step._runner, 0)
    for found, wanted in zip(step.replay(arrays), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-4, 1e-5)
