"""The tuner's process shares the GPU with the user's, and may be refused it or its memory."""

import math

import numpy as np
import pytest

from tests import devices
from tests.patterns.harness import normal
from zyxc import DType, Tape, Tensor, ZyxcWarning, settings
from zyxc.backends.devices import backend_for
from zyxc.graph import build
from zyxc.graph.program import Program
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.tune.measure.worker import WORKER
from zyxc.tune.tunable import Generated
from zyxc.tune.tuner import Tuner

BUSY = """
from zyxc.backends.gpu import driver, platforms
def opened(device):
    raise driver.device_lost("CUDA", "it is busy")
platforms.open_device = opened
"""
FULL = """
from zyxc.backends.gpu import driver, memory
def block(device, nbytes, original=memory.Device.block):
    if nbytes > 256:
        raise driver.OutOfMemory("full")
    return original(device, nbytes)
memory.Device.block = block
"""
POOLED_BYTES = """sum(
    device._idle_bytes + sum(size for size, _ in device._returned)
    for device in __import__("sys").modules["zyxc.backends.gpu.platforms"]._opened.values()
)"""


def tuned_sum(seconds):
    x = Tensor(*normal((64, 96)))
    with Tape(x) as tape:
        frozen = tape.freeze([x.sum(0)], tune=seconds)
    np.testing.assert_allclose(frozen.replay([x])[0], x.numpy().sum(0), atol=1e-4)
    return frozen


@pytest.mark.parametrize(
    ("trouble", "warning"),
    [(BUSY, "it is busy.*costs are modelled"), (FULL, "out of memory.*not tuned")],
    ids=["busy", "full"],
)
def test_a_gpu_that_is_taken_is_not_the_kernels_fault(gpu, empty_cache, trouble, warning):
    WORKER.stop()
    WORKER.call(exec, trouble, {})
    try:
        with pytest.warns(ZyxcWarning, match=warning):
            assert tuned_sum(60).plan.trials == 0
    finally:
        WORKER.stop()


def test_a_tuned_plan_is_measured_and_its_trials_keep_no_memory(gpu, empty_cache):
    frozen = tuned_sum(1)
    assert frozen.plan.trials and frozen.plan.measured
    assert {kernel.device for kernel in frozen.plan.kernels} == {gpu}
    assert "FLOP/s" in frozen._repr_html_()
    assert WORKER.calls and WORKER.call(eval, POOLED_BYTES) == 0


def test_opencl_running_out_of_memory_is_not_held_against_a_schedule(empty_cache, monkeypatch):
    def failing(*_):
        code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
        raise cl.MemoryError(
            cl._cl._ErrorRecord(routine="clEnqueueNDRangeKernel", code=code, msg="")
        )

    devices.use("opencl", monkeypatch)
    cl, backend = pytest.importorskip("pyopencl"), backend_for("opencl", settings.current())
    x = build.placeholder(0, (1237,), DType.F32)
    kernel = Generated.of(FusedOp(Program.capture([x], [x * x]), ((0,), (0,))), backend)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", failing)
    with Tuner(backend, settings.current()) as tuner:
        with pytest.warns(ZyxcWarning, match="out of memory"):
            tuner.measure([kernel], math.inf)
        assert tuner.tried(kernel) == 0
