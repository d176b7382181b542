"""What is CUDA's alone: finding it, graphs, contexts and users' kernels."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zyxc
from tests import processes
from tests.cuda.emulator import native
from tests.cuda.emulator.hardware import Graph, Launch
from tests.gpu.gate import ARRAYS, SOURCES, assert_right, frozen_gate, gated, registered
from tests.gpu.training import training_step
from tests.kernel.fused_ops import matmul
from tests.patterns.harness import freeze, normal, patterns_in
from zyxc import BackendError, DType, Tensor, settings
from zyxc.backends.cache import Cache
from zyxc.backends.devices import backend_for, shared_gpu
from zyxc.backends.executable import Code
from zyxc.backends.gpu import platforms
from zyxc.graph import build
from zyxc.graph.program import Program
from zyxc.kernel.gpu.shared_tiles import SharedTile
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.tune.measure import trials
from zyxc.tune.measure.worker import WORKER
from zyxc.tune.tunable import Generated
from zyxc.tune.tuner import Tuner
from zyxc.tune.verify import oracle

SOURCE = SOURCES["cuda"].replace("SIZE", "100")


def test_a_replay_is_one_graph_launch(emulated):
    step, _, batch = training_step("cuda")
    losses = [step.replay(batch)[0]]
    emulated.driver.calls.clear()
    losses += [step.replay(batch)[0] for _ in range(5)]
    calls = emulated.driver.calls
    assert calls["cuGraphLaunch"] == 5
    assert calls["cuLaunchKernel"] == calls["cuGraphInstantiate"] == 0
    assert calls["cuGraphExecKernelNodeSetParams"] == 5  # for the kernel that writes the new loss
    on_host, _, batch = training_step("c")
    expected = [on_host.replay(batch)[0].item() for _ in losses]
    assert [each.item() for each in losses] == pytest.approx(expected, rel=1e-5)


def test_a_graph_orders_only_what_depends(emulated):
    arrays = normal((40, 50), (50, 60))
    step = freeze(lambda _, a, b: [(a @ b).cumsum(1), a.exp()], arrays, disable=["merged-launches"])
    before = set(emulated.driver.objects)
    found = step.replay(arrays)
    made = (each for at, each in emulated.driver.objects.items() if at not in before)
    graph = max((each for each in made if isinstance(each, Graph)), key=lambda each: len(each.work))
    assert sum(not after for after in graph.after.values()) == 2 < len(graph.work)
    np.testing.assert_allclose(found[0].numpy(), np.matmul(*arrays).cumsum(1), atol=1e-4)


def test_an_upload_does_not_wait_for_the_replay_before(emulated):
    step = frozen_gate()
    results = [step.replay([ARRAYS[0] + n, ARRAYS[1]])[0] for n in range(5)]
    queued = emulated.driver.objects[shared_gpu("cuda").stream].queue
    assert sum(isinstance(each, Launch) for each in queued) == 5
    for n, found in enumerate(results):
        np.testing.assert_allclose(found.numpy(), gated(ARRAYS[0] + n, ARRAYS[1]), atol=1e-5)


def test_a_large_kernel_is_checked_against_a_plain_one(emulated, monkeypatch):
    def misplaced(self, k_tile, mn, k, value, original=SharedTile._store):
        original(self, k_tile, mn // 2, k, value)

    monkeypatch.setattr(trials, "_PLAIN_MULTIPLY_ADDS", 1000)
    monkeypatch.setattr(WORKER, "call", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(oracle, "evaluate", None)  # the interpreter's
    backend = backend_for("cuda", settings.current())
    layouts = (1, 0), (0, 1), (1, 0)
    for columns, is_right in ((20, True), (21, False)):
        a, b = (
            build.placeholder(0, (30, 40), DType.F32),
            build.placeholder(1, (40, columns), DType.F32),
        )
        kernel = Generated.of(FusedOp(Program.capture([a, b], [matmul(a, b)]), layouts), backend)
        with Tuner(backend, settings.current()) as tuner:
            tuner.measure([kernel], math.inf)
            assert bool(tuner.best(kernel)) is is_right
        monkeypatch.setattr(SharedTile, "_store", misplaced)


def test_replays_that_are_still_queued_keep_their_own_arguments(cuda):
    step, inputs = frozen_gate(), [Tensor(ARRAYS[0] + n, device="cuda") for n in range(4)]
    other = Tensor(ARRAYS[1], device="cuda")
    for given, (found,) in zip(inputs, [step.replay([x, other]) for x in inputs], strict=True):
        np.testing.assert_allclose(found.numpy(), gated(given.numpy(), ARRAYS[1]), atol=1e-5)


def test_any_thread_may_use_it_and_drop_what_another_made(cuda):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        steps = [first.submit(frozen_gate).result()]
        second.submit(lambda: assert_right(steps.pop())).result()
    assert_right(frozen_gate())


def test_graphs_and_memory_are_released(emulated):
    def held():
        gc.collect()
        device._free_idle()
        with device.driver() as driver, driver.context.current():
            return len(emulated.driver.objects), len(emulated.driver.memory.sizes)

    device = platforms.open_device("cuda")
    assert_right(frozen_gate())
    before = held()
    assert_right(frozen_gate())
    assert held() == before


def test_memory_from_a_garbage_cycle_stays_allocated(emulated):
    cycle = [Tensor(np.ones(12_345), device="cuda")]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert Tensor(np.full(12_345, 2.0), device="cuda").numpy().sum() == 24_690


def test_out_of_memory_leaves_it_usable(cuda):
    with pytest.raises(BackendError, match="out of memory"):
        platforms.open_device("cuda").block(1 << 42)
    assert_right(frozen_gate())


def test_a_lost_device_raises(emulated, monkeypatch):
    step = frozen_gate()
    monkeypatch.setattr(emulated.driver, "is_lost", True)
    with pytest.raises(BackendError, match=r"was lost.*ILLEGAL_ADDRESS.*start the program again"):
        step.replay(ARRAYS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"has_device": False}, "reports no GPU.*nvidia-smi"),
        ({"version": 12040}, "runs CUDA 12.*update the driver"),
        ({"capability": (6, 1)}, "compute capability 7.5"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(emulated, change, message, monkeypatch):
    for name, value in change.items():
        monkeypatch.setattr(emulated.driver, name, value)
    with pytest.raises(BackendError, match=message):
        Tensor([1.0], device="cuda")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("raise ModuleNotFoundError('no pycuda')", 'pip install ".[cuda]"'),
        (
            "raise ImportError('libcurand.so.10: cannot open')",
            "libcurand.so.10: cannot open; run `pip",
        ),
        ("raise ImportError('libcuda.so.1: cannot open')", "cannot load NVIDIA's driver"),
    ],
)
def test_a_missing_part_is_named(nvrtc, module, message, tmp_path):
    (tmp_path / "pycuda.py").write_text(module)
    script = f"""
        import json, sys, zyxc
        sys.path.insert(0, {str(tmp_path)!r})
        try:
            zyxc.Tensor([1.0], device="cuda")
        except zyxc.BackendError as error:
            print(json.dumps(str(error)))
    """
    assert message in processes.run(script)


def test_the_toolkits_stub_is_no_gpu(emulated, tmp_path):
    stub = native.library('extern "C" int cuGetProcAddress_v2() { return 34; }')
    (tmp_path / "libcuda.so.1").symlink_to(stub)
    script = """
        import json, sys, types
        from zyxc.backends.gpu.platforms import survey
        sys.modules["pycuda.driver"] = types.SimpleNamespace(Error=OSError)
        print(json.dumps(survey("cuda").obstacle))
    """
    assert "reports no GPU" in processes.run(script, LD_LIBRARY_PATH=str(tmp_path))


def test_binaries_are_cached_by_architecture(nvrtc, tmp_path, monkeypatch):
    cache, code = Cache(tmp_path, "binaries"), Code(SOURCE, 32, symbol="zyxc_kernel")
    first = [nvrtc.Compiler(each).images([code], cache)[0] for each in (80, 90, 999)]
    assert first[0] != first[1] and first[0].contents.startswith(b"\x7fELF")
    assert b".entry zyxc_kernel" in first[2].contents  # PTX, for a GPU that NVRTC does not know
    monkeypatch.setattr(nvrtc.Compiler, "compiled", None)
    assert [nvrtc.Compiler(each).images([code], cache)[0] for each in (80, 90, 999)] == first


def test_a_users_source_may_use_half_precision_headers(nvrtc):
    source = "#include <cuda_fp16.h>\n__global__ void zyxc_kernel(half *x) { *x = hexp(*x); }"
    image, _ = nvrtc.Compiler(80).compiled(Code(source, 1, symbol="zyxc_kernel"))
    assert image.symbol == "_Z11zyxc_kernelP6__half"


def test_a_users_source_may_use_tensor_cores_and_cooperative_groups(nvrtc):
    source = """
        #include <cooperative_groups.h>
        #include <mma.h>
        using namespace nvcuda::wmma;
        __global__ void zyxc_kernel(float *x) {
          fragment<accumulator, 16, 16, 16, float> sums;
          fill_fragment(sums, cooperative_groups::this_thread_block().thread_rank());
          store_matrix_sync(x, sums, 16, mem_row_major);
        }
    """
    image, _ = nvrtc.Compiler(80).compiled(Code(source, 32, symbol="zyxc_kernel"))
    assert image.contents.startswith(b"\x7fELF")


def test_users_kernels_of_every_kind(cuda, nvrtc):
    architecture = backend_for("cuda", settings.current()).description.split("sm_")[1]
    code, launch = Code(SOURCE, 32, symbol="zyxc_kernel"), {"groups": (2, 2), "threads": 32}
    cubin, _ = nvrtc.Compiler(int(architecture.partition(")")[0])).compiled(code)
    ptx, _ = nvrtc.Compiler(79).compiled(code)
    for kernel in (
        zyxc.Source(SOURCE.replace('extern "C"', ""), **launch),
        zyxc.Binary(cubin.contents, **launch),
        zyxc.Binary(ptx.contents.rstrip(b"\0"), **launch),
    ):
        with zyxc.register_pattern("gated", gated, ARRAYS, lambda _, k=kernel: k, force=True):
            step = frozen_gate()
        assert patterns_in(step) == ["gated"]
        assert_right(step)


def test_a_users_faulty_kernel_is_reported_and_harms_nothing(cuda):
    for right, wrong, reason in (
        ("y[i] =", "y[i + (1L << 44)] =", "ILLEGAL_ADDRESS|illegal memory"),
        ("float *y)", "float *y, float *more)", "3 pointers"),
        ("float *y)", "float *y, int count)", "3 pointers"),
        ("zyxc_kernel", "misnamed", "zyxc_kernel.*undefined"),
    ):
        faulty = registered("cuda", text=SOURCE.replace(right, wrong))
        with faulty, pytest.warns(zyxc.ZyxcWarning, match=f"(?s){reason}"):
            step = frozen_gate()
        assert patterns_in(step) == []
        assert_right(step)
