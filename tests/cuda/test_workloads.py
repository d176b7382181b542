"""The benchmarks' kernels compile with no spills, and small versions give the right values."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bench.workloads import WORKLOADS, Problem
from tests.gpu.workloads import frozen, planned_for
from zyxc import settings
from zyxc.backends.cuda.dialect import CudaPrinter, target_of

SEVEN = ("mlp", "cnn", "lstm", "gpt", "bert", "resnet50", "matmul")
UNITS = {80: 108, 90: 132}  # of an A100 and an H100
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
FULL_SIZE = [(name, None) for name in (*SEVEN, "attention", "attention-training")]
FULL_SIZE += [("resnet50", "bf16"), ("matmul", "f16")]
ONLY_UNSAMPLED = [(name, "bf16") for name in ("mlp", "cnn", "lstm", "gpt", "bert")]


def default_executables(problem, precision, monkeypatch, has_triton=False):
    from zyxc.backends.cuda.libraries import additions

    drivers = {}
    for architecture, units in UNITS.items():
        target = target_of(architecture, units)
        others = list(additions(architecture, target)) if has_triton else []
        drivers[architecture] = target, functools.partial(CudaPrinter, architecture), others
    return planned_for(drivers, problem, precision, monkeypatch)


def spilled_bytes(compiler, code):
    _, log = compiler.compiled(code)
    counts = re.findall(r"(\d+) bytes spill", log)
    assert counts, log
    return sum(map(int, counts))


@pytest.mark.parametrize(("name", "precision"), FULL_SIZE + ONLY_UNSAMPLED)
def test_full_size_compiles_without_spills(nvrtc, name, precision, monkeypatch, request):
    if (name, precision) in ONLY_UNSAMPLED and not request.config.getoption("--unsampled"):
        pytest.skip("runs with --unsampled")
    planned = default_executables(Problem(name, "standard"), precision, monkeypatch)
    for architecture, executable in planned.items():
        codes = executable.codes
        assert any("mma_" in code.source for code in codes) == bool(precision)
        count = functools.partial(spilled_bytes, nvrtc.Compiler(architecture))
        with ThreadPoolExecutor(settings.current().threads) as pool:
            spills = dict(zip(codes, pool.map(count, codes), strict=True))
        assert {code.source: nbytes for code, nbytes in spills.items() if nbytes} == {}


GPU_SIZED = [(name, "gpu", "bf16") for name in ("gpt", "resnet50", "matmul", "attention-training")]
STANDARD = [(name, "standard", kind) for name in WORKLOADS for kind in (None, "bf16")]
SAMPLED = [("attention-training", "gpu", "bf16"), ("matmul", "gpu", "bf16")]
SAMPLED += [("attention", "standard", None), ("cnn", "standard", "bf16")]


@pytest.mark.parametrize(("name", "scale", "precision"), GPU_SIZED + STANDARD)
def test_tritons_kernels_compile(nvrtc, triton, name, scale, precision, monkeypatch, request):
    if (name, scale, precision) not in SAMPLED and not request.config.getoption("--unsampled"):
        pytest.skip("runs with --unsampled")
    planned = default_executables(Problem(name, scale), precision, monkeypatch, has_triton=True)
    for architecture, executable in planned.items():
        codes = [code for code in executable.codes if code.language]
        assert codes or not (name.startswith("attention") or scale == "gpu")
        with ThreadPoolExecutor(settings.current().threads) as pool:
            built = list(pool.map(nvrtc.Compiler(architecture).compiled, codes))
        for code, (image, ptx) in zip(codes, built, strict=True):
            assert image.shared_bytes <= SHARED_BYTES[architecture] and image.hidden_pointers == 2
            is_narrow = "input_precision" not in code.source
            assert is_narrow == bool(precision) == ("mma" in ptx), code.source
            if scale == "gpu":
                assert ("wgmma" in ptx) == (architecture == 90), code.source


@pytest.mark.parametrize("has_triton", [False, True])
@pytest.mark.parametrize(("name", "most"), [("mlp", 10), ("gpt", 120)])
def test_launches_are_few(nvrtc, name, most, has_triton, monkeypatch):
    planned = default_executables(Problem(name, "standard"), None, monkeypatch, has_triton)
    assert max(len(executable.steps) for executable in planned.values()) <= most


SMALL = [(name, None) for name in SEVEN] + [("mlp", "bf16"), ("matmul", "f16")]


@pytest.mark.parametrize(("name", "precision"), SMALL)
def test_small_versions_match_the_reference(cuda, name, precision, monkeypatch):
    problem = Problem(name, "tiny")
    if precision:  # Large enough to be worth tensor cores.
        vars(problem.size).update(batch=24, inputs=72, hidden=40, rows=24, inner=72, columns=40)
    step = frozen(problem, precision)
    assert step.plan.device == "cuda"
    uses_tensor_cores = (
        x.schedule.get("tensor") or "tl.dot" in x.source for x in step.plan.kernels
    )
    assert any(uses_tensor_cores) == bool(precision)
    monkeypatch.setenv("ZYXC_BACKEND", "reference")
    reference = frozen(problem, precision)
    for batch in problem.batches()[:3]:  # A later loss shows the updates before it.
        (found,), (expected,) = step.replay(batch), reference.replay(batch)
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=2e-4, atol=2e-5)
