"""The benchmarks' kernels compile with no spills, and small versions give the right values."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from bench.contenders import Entry, with_zyxc
from bench.workloads import Problem
from zyxc import settings
from zyxc.backends.cuda.dialect import CudaPrinter, target_of
from zyxc.backends.gpu.backend import GpuBackend
from zyxc.backends.gpu.memory import Device
from zyxc.plan import planner
from zyxc.plan.hooks import intercepting

SEVEN = ("mlp", "cnn", "lstm", "gpt", "bert", "resnet50", "matmul")
UNITS = {80: 108, 90: 132}  # of an A100 and an H100
FULL_SIZE = [(name, None) for name in (*SEVEN, "attention", "attention-training")]
FULL_SIZE += [("resnet50", "bf16"), ("matmul", "f16")]
ONLY_UNSAMPLED = [(name, "bf16") for name in ("mlp", "cnn", "lstm", "gpt", "bert")]


def frozen(problem, precision):
    entry = Entry("zyxc", problem.name, problem.scale, threads=1, tune=0)
    weights, batch = problem.sketch()[0], problem.batches()[0]
    return with_zyxc.freeze(entry, problem, weights, batch, precision=precision)


class _Planned(Exception):
    pass


def default_codes(problem, precision, monkeypatch):
    """By architecture. Planning needs only a device's capabilities and its dialect."""
    codes = {}

    def plan_for_each(plan_for, program, options):
        for architecture, units in UNITS.items():
            driver = SimpleNamespace(
                description=f"sm_{architecture}",
                target=target_of(architecture, units),
                printer=functools.partial(CudaPrinter, architecture),
                compile=lambda codes, cache: None,
            )
            backend = GpuBackend(Device("cuda", driver), options.settings)
            monkeypatch.setattr(planner, "backend_for", lambda *_, backend=backend: backend)
            plan = plan_for(program, replace(options, device="cuda"))
            codes[architecture] = plan.executable.codes
        raise _Planned

    with intercepting(plan_for_each), pytest.raises(_Planned):
        frozen(problem, precision)
    return codes


def spilled_bytes(compiler, code):
    _, log = compiler.compiled(code)
    counts = re.findall(r"(\d+) bytes spill", log)
    assert counts, log
    return sum(map(int, counts))


@pytest.mark.parametrize(("name", "precision"), FULL_SIZE + ONLY_UNSAMPLED)
def test_full_size_compiles_without_spills(nvrtc, name, precision, monkeypatch, request):
    if (name, precision) in ONLY_UNSAMPLED and not request.config.getoption("--unsampled"):
        pytest.skip("runs with --unsampled")
    planned = default_codes(Problem(name, "standard"), precision, monkeypatch)
    for architecture, codes in planned.items():
        assert any("mma_" in code.source for code in codes) == bool(precision)
        count = functools.partial(spilled_bytes, nvrtc.Compiler(architecture))
        with ThreadPoolExecutor(settings.current().threads) as pool:
            spills = dict(zip(codes, pool.map(count, codes), strict=True))
        assert {code.source: nbytes for code, nbytes in spills.items() if nbytes} == {}


SMALL = [(name, None) for name in SEVEN] + [("mlp", "bf16"), ("matmul", "f16")]


@pytest.mark.parametrize(("name", "precision"), SMALL)
def test_small_versions_match_the_reference(cuda, name, precision, monkeypatch):
    problem = Problem(name, "tiny")
    if precision:  # Large enough to be worth tensor cores.
        vars(problem.size).update(batch=24, inputs=72, hidden=40, rows=24, inner=72, columns=40)
    step = frozen(problem, precision)
    assert step.plan.device == "cuda"
    assert any(each.schedule.get("tensor") for each in step.plan.kernels) == bool(precision)
    monkeypatch.setenv("ZYXC_BACKEND", "reference")
    reference = frozen(problem, precision)
    for batch in problem.batches()[:3]:  # A later loss shows the updates before it.
        (found,), (expected,) = step.replay(batch), reference.replay(batch)
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=2e-4, atol=2e-5)
