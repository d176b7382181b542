"""Winograd's form gives a convolution's values, and keeps each NaN within its own windows."""

import numpy as np
import pytest
import torch

import zyxc
from zyxc import Tensor
from zyxc.graph.ops import Op
from zyxc.tune.tunable import Generated


@pytest.fixture(autouse=True)
def plain_convolutions_look_slow(monkeypatch, empty_cache):
    estimate = Generated.estimate

    def biased(kernel, schedule):
        steps = kernel.fused_op.program.instructions
        sums_over_taps = any(s.op is Op.CONTRACT and min(s.attr.left) == -3 for s in steps)
        return estimate(kernel, schedule) + sums_over_taps

    monkeypatch.setattr(Generated, "estimate", biased)


def frozen_convolution(x, weight, **options):
    x, weight = Tensor(x), Tensor(weight)
    with zyxc.Tape(x) as tape:
        frozen = tape.freeze([x.conv2d(weight, padding=1)], math="fast", **options)
    return frozen, frozen.replay([x])[0].numpy()


def is_transformed(frozen):
    return any("sub" in kernel.ops for kernel in frozen.plan.kernels)


@pytest.mark.parametrize("sides", [(12, 12), (11, 13)])
def test_values_and_the_reach_of_a_nan_are_those_of_the_plain_convolution(sides):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, 67, *sides), np.float32)
    weight = random.standard_normal((70, 67, 3, 3), np.float32)
    x[0, 3, 4, 7] = x[1, 0, -1, -1] = x[1, 66, 0, 5] = np.nan
    frozen, found = frozen_convolution(x, weight)
    expected = torch.conv2d(*(torch.tensor(a).double() for a in (x, weight)), padding=1).numpy()
    assert is_transformed(frozen) and "Math: fast, using winograd." in frozen.explain()
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_without_the_rule_a_tap_of_zero_hides_a_huge_neighbour_exactly():
    x = np.full((1, 64, 12, 12), 1e-3, np.float32)
    x[..., 5, 5] = 1e9
    identity = np.zeros((64, 64, 3, 3), np.float32)
    identity[range(64), range(64), 1, 1] = 1
    frozen, found = frozen_convolution(x, identity, disable=["winograd"])
    assert not is_transformed(frozen)
    np.testing.assert_array_equal(found, x)
