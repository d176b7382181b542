"""Faults that fuzzing led to, each in its smallest form."""

import numpy as np
import pytest

import zyxc
from tests.fuzz.planning import planning
from zyxc import Tape, Tensor
from zyxc.graph import build
from zyxc.tensor.handle import node_of, view_of


def replayed(function, *arrays, **options):
    inputs = list(map(Tensor, arrays))
    with Tape(inputs) as tape:
        step = tape.freeze(function(*inputs), **options)
    return [output.tolist() for output in step.replay(list(arrays))]


@pytest.mark.parametrize("plan", range(1, 9))
def test_a_steady_product_is_not_merged_with_one_that_varies(plan):
    shared, steady = Tensor.full((3, 2), 2.0), Tensor.full((2, 2), 3.0)
    with planning(plan):
        found = replayed(lambda w: [shared @ w, shared @ steady], np.ones((2, 4), np.float32))
    assert found == [[[4.0] * 4] * 3, [[12.0] * 2] * 3]


def test_a_steady_routine_gets_its_constant_operand(compiled):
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
