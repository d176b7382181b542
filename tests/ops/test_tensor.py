"""How tensors behave as Python objects, and properties of ops that no table row shows."""

import copy
import math
import random

import numpy as np
import pytest
import torch

import zyxc
from tests.graph.inlining import primitives_of
from zyxc import DType, Tape, Tensor
from zyxc.graph.ops import LEAVES, MARKERS, VIEWS, Op


def computing_ops(tensor):
    return [n.op for n in primitives_of([tensor._node]) if n.op not in LEAVES | VIEWS | MARKERS]


def test_tensors_hash_by_identity_and_compare_with_anything():
    a, b = Tensor([1.0, 2.0]), Tensor([1.0, 2.0])
    assert {a: "a", b: "b"}[b] == "b"
    assert a not in (None, "text")
    assert copy.deepcopy(a).tolist() == [1, 2]


def test_augmented_assignment_leaves_the_old_value():
    x = old = Tensor([1.0])
    x += 1
    assert (x.tolist(), old.tolist()) == ([2], [1])


@pytest.mark.parametrize(
    "unchanged",
    [
        Tensor.float,
        Tensor.contiguous,
        lambda x: +x,
        lambda x: x[...],
        lambda x: x.reshape(2),
        lambda x: x**1,
        lambda x: x.dropout(training=False),
        lambda x: Tensor.cat([x]),
    ],
)
def test_an_op_that_changes_nothing_gives_a_tensor_of_its_own(unchanged):
    x = Tensor([1.0, 2.0])
    with Tape() as tape:
        y = unchanged(x)
        by_x, by_y = tape.gradient(x * 2 + y * 3, [x, y])
    x.assign(0.0)
    assert (y.tolist(), by_x.tolist(), by_y.tolist()) == ([1, 2], [5, 5], [3, 3])


def test_iteration_keeps_the_value_it_started_with():
    x = Tensor([1, 2])
    rows = iter(x)
    x.assign(0)
    assert [row.item() for row in rows] == [1, 2]


def test_to_takes_dtypes_devices_and_tensors():
    x = Tensor([1.5])
    assert x.to(np.float16).dtype is x.to("float16").dtype is x.to(x.half()).dtype is DType.F16
    moved = x.to("reference", DType.F64)
    assert (moved.device, moved.dtype) == ("reference", DType.F64)
    assert x.device == moved.cpu().device == "c"
    for made in (moved + 1, moved.zeros_like(), moved.rand_like(), x.to(moved)):
        assert made.device == "reference"
    assert Tensor.arange(3, device="reference").device == "reference"


def test_numpy_functions_read_tensors():
    assert np.abs(Tensor([-1.0, 2.0])).tolist() == [1, 2]


def test_dlpack_goes_both_ways_and_copies():
    source = torch.arange(6.0).reshape(2, 3).T
    tensor = zyxc.from_dlpack(source)
    expected = source.tolist()
    source.zero_()
    assert tensor.tolist() == torch.from_dlpack(tensor).tolist() == expected


def test_random_subscripts_match_numpy():
    array, chooser = np.arange(120).reshape(2, 3, 4, 5), random.Random(0)
    bounds = [None, -9, -2, 0, 1, 3, 9]

    def span():
        return slice(*chooser.choices(bounds, k=2), chooser.choice([None, 2, -1, -3]))

    def index_array():
        return np.array(chooser.choice([[1, -2, 0], [[0], [-1]], [1]]))

    for _ in range(300):
        # Integers are applied before arrays, as in PyTorch, so the two are not mixed here.
        picker = chooser.choice([index_array, lambda: chooser.randrange(-2, 2)])
        key = [chooser.choice([span, picker])() for _ in range(chooser.randrange(4))]
        for extra in chooser.sample([None, None, ...], chooser.randrange(3)):
            key.insert(chooser.randrange(len(key) + 1), extra)
        found = Tensor(array)[tuple(key)].numpy()
        np.testing.assert_array_equal(found, array[tuple(key)], err_msg=str(key), strict=True)


def test_a_scalar_tensor_subscript_is_not_baked_into_a_replay():
    x, at = Tensor([5, 6, 7]), Tensor(0)
    with Tape(at) as tape:
        step = tape.freeze([x[at]])
    assert step.replay([Tensor(-1)])[0].tolist() == 7


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1:, None, ::-1].T,
        lambda x: x.roll(1, 0).repeat(2, 1).repeat_interleave(2, 1),
        lambda x: x.pad((1, 2), "reflect").unfold(1, 2, 1),
        lambda x: Tensor.stack(x.unbind(1)).diagonal(1),
    ],
)
def test_rearranging_computes_nothing(view):
    assert computing_ops(view(Tensor(np.ones((3, 4))))) == []


def test_small_powers_are_products():
    assert computing_ops(Tensor([2.0]) ** 3) == [Op.MUL, Op.MUL]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erfinv_is_accurate_over_its_whole_range(dtype):
    near_ends = np.geomspace(np.finfo(dtype).epsneg, 0.5, 500)
    y = np.concatenate([near_ends, near_ends**2, np.linspace(0.01, 0.99, 500), 1 - near_ends])
    y = y.astype(dtype)
    x = Tensor(y).erfinv().double().numpy()
    # One step of Newton's method in double precision measures the distance to the true root.
    residual = [
        math.erf(root) - target if target < 0.5 else (1 - target) - math.erfc(root)
        for root, target in zip(x, y.tolist(), strict=True)
    ]
    error = np.abs(residual) * np.exp(x * x) * math.sqrt(math.pi) / 2
    assert (error / np.spacing(x.astype(dtype))).max() <= 4
