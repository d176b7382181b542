"""Users' own source on a GPU is checked, timed and launched like any other kernel."""

import numpy as np
import pytest

import zyxc
from tests.gpu.gate import ARRAYS, assert_right, frozen_gate, gated, registered
from tests.patterns.harness import patterns_in
from zyxc import Tensor


def test_a_right_kernel_is_used(gpu):
    with registered(gpu):
        frozen = frozen_gate()
    assert patterns_in(frozen) == ["gated"]
    assert frozen.plan.kernels[0].measured
    assert_right(frozen)


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"size": 99}, "1 of the 100 elements of output 0 were not written"),
        ({"size": 0}, "100 of the 100 elements"),
        ({"text": "no kernel at all"}, "compile"),
    ],
)
def test_a_wrong_kernel_is_never_used(gpu, mistake, reason):
    with registered(gpu, **mistake), pytest.warns(zyxc.ZyxcWarning, match=reason):
        frozen = frozen_gate()
    assert patterns_in(frozen) == []
    assert_right(frozen)


def test_a_write_past_the_end_is_caught(gpu):
    if gpu == "wgpu":
        pytest.skip("WebGPU itself keeps every access within its binding")
    with registered(gpu, size=101), pytest.warns(zyxc.ZyxcWarning, match="after its end"):
        assert patterns_in(frozen_gate()) == []


def test_a_failed_check_comes_before_a_users_kernel_writes_state(gpu):
    state, table, picks = Tensor.zeros(100), Tensor(ARRAYS[0]), Tensor(np.arange(100))
    with registered(gpu), zyxc.Tape() as tape:
        state.assign(gated(table[picks], Tensor(ARRAYS[1])))
        frozen = tape.freeze([], inputs=[picks])
    assert patterns_in(frozen) == ["gated"]
    with pytest.raises(IndexError, match="index 100"):
        frozen.replay([np.arange(1, 101)])
    assert not state.numpy().any()
    frozen.replay([picks])
    np.testing.assert_allclose(state.numpy(), gated(*ARRAYS), atol=1e-6)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"groups": None}, "needs groups= and threads="),
        ({"threads": (64, 64)}, "4096 in all"),
        ({"groups": (0,)}, "one to three positive"),
        ({"scratch": 8}, "scratch is for the CPU"),
    ],
)
def test_a_launch_that_cannot_be_is_named(gpu, launch, message):
    with registered(gpu, **launch), pytest.raises(zyxc.ZyxcError, match=message):
        frozen_gate()
