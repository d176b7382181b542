"""Kernels on 64 lanes, and the driver's calls of the HIP runtime."""

import threading

import numpy as np
import pytest

import zyxc
from bench.workloads import Problem
from tests import devices
from tests.gpu.operations import every_operation_on
from tests.gpu.schedules import faults
from tests.gpu.workloads import frozen
from tests.kernel import fused_ops
from tests.kernel.checking import executable_of, faults_among
from tests.patterns.harness import assert_agree, freeze, normal
from tests.tiled import attention
from zyxc import BackendError, DType, Tensor, settings
from zyxc.backends.devices import backend_for
from zyxc.backends.gpu.platforms import open_device, survey
from zyxc.backends.hip.dialect import target_of
from zyxc.kernel.gpu.generator import GpuGenerator
from zyxc.plan.cache import first_use
from zyxc.tune.verify.probes import probes


@pytest.fixture
def backend(hip):
    return backend_for("hip", settings.current())


def test_every_template_passes_at_first_use(backend):
    wanted = {"gpu-rows", "subgroups", "gpu-contraction", "tiled", "merged-launches"}
    assert {each.name for each in probes(backend, {})} >= wanted
    assert first_use.left_out("hip", settings.current()) == {}


def test_random_schedules(backend, request):
    for seed in range(4 if request.config.getoption("--unsampled") else 1):
        names = (x for x in fused_ops.CASES if devices.is_sampled(request.config, "hip", x, 3))
        assert faults(backend, names, f"hip {seed}") == []


def test_a_reduction_shuffles_across_all_64_lanes(emulated_hip):
    backend = backend_for("hip", settings.current())
    generator = GpuGenerator(fused_op := fused_ops.fused_op_of("softmax", None), backend.target)
    wanted = {"across": 0, "team": 64, "threads": 128, "exchange": 1, "vector": 1}
    kernel = generator.kernel(generator.template.canonicalize(generator.template.default | wanted))
    executable = executable_of(backend, fused_op, kernel)
    assert ", 32)" in executable.codes[0].source and "__shared__" not in executable.codes[0].source
    assert faults_among([("softmax", fused_op, executable)], backend) == []


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_every_operation(backend, name):
    generator = GpuGenerator(fused_op := every_operation_on(DType[name]), backend.target)
    executable = executable_of(backend, fused_op, generator.kernel(generator.template.default))
    assert faults_among([(name, fused_op, executable)], backend) == []


@pytest.mark.parametrize(("name", "precision"), [("mlp", None), ("gpt", None), ("matmul", "bf16")])
def test_small_workloads_match_the_reference(hip, name, precision, monkeypatch):
    problem = Problem(name, "tiny")
    if precision:
        vars(problem.size).update(rows=72, inner=136, columns=80)
    step = frozen(problem, precision)
    assert step.plan.device == "hip"
    assert any(each.generator == "triton" for each in step.plan.kernels) or not precision
    monkeypatch.setenv("ZYXC_BACKEND", "reference")
    reference = frozen(problem, precision)
    for batch in problem.batches()[:3]:
        (found,), (expected,) = step.replay(batch), reference.replay(batch)
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=2e-4, atol=2e-5)


def test_attention(hip):
    arrays = attention.operands((1, 2), 35, 67, 5, 17, shared=(1, 1))
    both = attention.both_ways(attention.sdpa(is_causal=True), arrays, disable=["triton"])
    assert_agree(*both, arrays)


def test_tuning(hip):
    arrays = normal((40, 33), (33, 50))
    step = freeze(lambda _, x, y: [(x @ y).relu()], arrays, tune=3, disable=["triton"])
    assert step.plan.trials and all(each.measured for each in step.plan.kernels)
    np.testing.assert_allclose(
        step.replay(arrays)[0].numpy(), np.maximum(arrays[0] @ arrays[1], 0), atol=1e-5
    )


def test_a_users_kernel(hip):
    text = (
        "__global__ void zyxc_kernel(float *x, float *y) { y[threadIdx.x] = x[threadIdx.x] * 3; }"
    )
    source, arrays = zyxc.Source(text, groups=1, threads=64), normal((64,))
    with zyxc.register_pattern(
        "triple", lambda x: x * 3, arrays, lambda _: source, "hip", force=True
    ):
        step = freeze(lambda _, x: [x * 3], arrays)
    assert [each.pattern for each in step.plan.kernels] == ["triple"]
    np.testing.assert_array_equal(step.replay(arrays)[0].numpy(), arrays[0] * 3)


def test_each_thread_keeps_its_own_device_and_no_error(emulated_hip):
    def work():
        found.append((Tensor([1.0, 2.0]).to("hip").tolist(), emulated_hip.thread.device))

    found = []
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert found == [([1.0, 2.0], 0)]
    with pytest.raises(MemoryError, match="hip is out of memory"):
        open_device("hip").block(1 << 40)
    assert emulated_hip.hipGetLastError() == 0


def test_dropped_memory_is_freed(emulated_hip):
    (device := open_device("hip")).shrink()
    before = sum(emulated_hip.memory.sizes.values())
    device.block(1 << 22)
    device.shrink()
    assert sum(emulated_hip.memory.sizes.values()) == before


@pytest.mark.parametrize(
    ("name", "value", "advice"), [("count", 0, "rocminfo"), ("version", 50_731_921, "older than 6")]
)
def test_what_is_missing_is_named(emulated_hip, name, value, advice, monkeypatch):
    monkeypatch.setattr(emulated_hip, name, value)
    assert advice in survey("hip").obstacle
    with pytest.raises(BackendError, match=advice):
        Tensor([1.0]).to("hip")


@pytest.mark.parametrize(
    ("architecture", "has_tf32"),
    [("gfx942:xnack-", True), ("gfx1100", False), ("gfx90a", None), ("gfx1030", None)],
)
def test_matrix_units_are_a_capability(architecture, has_tf32):
    matrix = target_of(architecture, 1, 64).matrix
    assert (matrix and matrix.has_tf32) == has_tf32
