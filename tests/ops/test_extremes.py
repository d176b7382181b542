"""`max(dim)` and `min(dim)` give a tensor that cannot be mistaken for PyTorch's pair."""

import copy
import pickle
import weakref

import numpy as np
import pytest

import zyxc
from zyxc import Tensor

Q = [[1.0, 5.0, 2.0], [7.0, 0.0, 3.0]]


@pytest.mark.parametrize("op", [Tensor.max, Tensor.min])
@pytest.mark.parametrize("options", [{"dim": 1}, {"dim": 0}, {"dim": -1, "keepdim": True}])
def test_pytorchs_idioms_raise(op, options):
    result = op(Tensor(Q), **options)
    for position in (0, 1):
        with pytest.raises(zyxc.ZyxcError, match=r"use \.values and \.indices"):
            result[position]
    with pytest.raises(zyxc.ZyxcError, match=r"use \.values and \.indices"):
        _, _ = result


def test_other_uses_are_those_of_a_tensor():
    pair, triple = Tensor(Q).max(1), Tensor(Q).max(0)
    assert [row.item() for row in pair] == [row.item() for row in reversed(pair)][::-1] == [5, 7]
    first, _, last = triple
    assert (first.item(), last.item(), triple[2].item(), triple[-1].item()) == (7, 3, 3, 3)
    assert (pair[:1].tolist(), pair[1,].item(), pair[[1, 0]].tolist()) == ([5], 7, [7, 5])
    assert (pair.values[0].item(), (pair + 1)[1].item(), Tensor(Q).amax(1)[0].item()) == (5, 8, 5)
    assert np.asarray(pair).tolist() == [5, 7] and repr(pair) == repr(Tensor([5.0, 7.0]))
    for twin in (pickle.loads(pickle.dumps(pair)), copy.deepcopy(pair)):
        assert twin.tolist() == [5, 7]
    assert pair.assign(Tensor([1.0, 2.0])).values.tolist() == [1, 2]


def test_it_passes_through_jit():
    assert zyxc.jit(lambda q: q.max(1))(Tensor(Q)).tolist() == [5, 7]
    assert zyxc.jit(lambda best: best * 2)(Tensor(Q).max(1)).tolist() == [10, 14]
    positions = zyxc.jit(lambda q: q.min(1).indices)
    assert (positions(Tensor(Q)).tolist(), positions(-Tensor(Q)).tolist()) == ([0, 1], [1, 0])


def test_it_is_a_target_and_a_source_of_gradients():
    q = Tensor(Q)
    with zyxc.Tape() as tape:
        best = q.max(1)
        (for_q,) = tape.gradient(best, [q])
        (for_best,) = tape.gradient((best * best.values).sum(), [best])
    assert (for_q.tolist(), for_best.tolist()) == ([[0, 1, 0], [1, 0, 0]], [10, 14])


def test_a_frozen_tape_computes_indices_only_if_they_are_used():
    def frozen(function):
        q = Tensor(Q)
        with zyxc.Tape(q) as tape:
            return tape.freeze([function(q)])

    values, plain = frozen(lambda q: q.max(1)), frozen(lambda q: q.amax(1))
    assert [k.ops for k in values.plan.kernels] == [k.ops for k in plain.plan.kernels]
    assert values.replay([-Tensor(Q)])[0].tolist() == [-1, 0]
    assert frozen(lambda q: q.max(1).indices).replay([-Tensor(Q)])[0].tolist() == [0, 1]


def test_once_computed_it_lets_go_of_its_input():
    q = Tensor(Q)
    memory, best = weakref.ref(q._node.value), q.max(1)
    del q
    assert best.tolist() == [5, 7] and memory() is None
    assert best.indices.tolist() == [1, 0]


def test_realized_by_a_tape_it_keeps_only_indices_that_were_taken():
    q = Tensor(Q)
    with zyxc.Tape() as tape:
        best, worst = q.max(1), q.min(1)
        tape.realize([best, worst, worst.indices])
    assert (best.values.tolist(), worst.indices.tolist()) == ([5, 7], [0, 1])
    with pytest.raises(zyxc.ZyxcError, match=r"take \.indices before"):
        _ = best.indices
