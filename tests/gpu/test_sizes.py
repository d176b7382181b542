"""Sizes that vary on a GPU: the grid is fixed, and the work follows the live sizes."""

import numpy as np
import pytest

from tests import devices
from tests.gpu.sizes import CASES, assert_like_eager, drawn, frozen, fused_ops
from tests.kernel.checking import executable_of, faults_among
from zyxc import settings
from zyxc.backends.devices import backend_for
from zyxc.kernel.gpu.generator import GpuGenerator
from zyxc.kernel.ir.loops import Kind, loops_in
from zyxc.tune.verify import samples
from zyxc.tune.verify.checker import Checker
from zyxc.tune.verify.oracle import Example


@pytest.fixture
def device(gpu):
    return backend_for(gpu, settings.current())


def test_random_schedules_at_random_sizes(device, request):
    given = request.node.callspec.params["gpu"]
    for name in CASES:
        if name == "softmax" or devices.is_sampled(request.config, given, name, one_in=2):
            assert faults_among(drawn(device, name, device.name), device) == []


@pytest.mark.parametrize("name", ["elementwise", "linear", "batched"])
def test_rows_beyond_the_live_sizes_are_not_computed(device, name):
    (fused_op,) = fused_ops(name, device)
    generator = GpuGenerator(fused_op, device.target)
    kernel = generator.kernel(generator.template.default)
    runner, checker = device.load(executable_of(device, fused_op, kernel)), Checker(fused_op, False)
    smallest = samples.at_sizes(fused_op.program, [1] * len(fused_op.program.sizes))
    checker._check_on(Example(fused_op.program, "smallest", smallest), runner, limit=0)
    assert 0 < np.isfinite(checker.outputs[0]).mean() < 0.1  # The checker fills them with NaN.


@pytest.mark.parametrize("name", ["weight gradient", "scatter"])
def test_the_longest_loop_ends_at_the_live_size(device, name):
    generator = GpuGenerator(fused_ops(name, device)[-1], device.target)
    schedule = generator.template.default
    schedule = generator.template.canonicalize(schedule | {"depth": 4, "split": 1}) or schedule
    loops = [
        loop
        for each in generator.kernel(schedule).functions
        for loop in loops_in(each.body, Kind.SERIAL)
    ]
    assert max(loops, key=lambda loop: loop.stop.high).stop.terms


def test_a_plan_is_right_at_every_size(gpu):
    def attend(q, k):
        return [q.scaled_dot_product_attention(k, k, is_causal=True).mean(1)]

    shapes = [("B", "T", 8), ("B", "S", 8)]
    assert_like_eager(frozen(attend, shapes), attend, shapes)
