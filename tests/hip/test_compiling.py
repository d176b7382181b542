"""The real hipRTC and Triton compile the benchmarks' kernels, with no spills."""

import functools
import re

import pytest

from bench.workloads import WORKLOADS, Problem
from tests.gpu.operations import every_operation_on
from tests.gpu.workloads import planned_for
from zyxc import DType
from zyxc.backends.executable import Code
from zyxc.backends.gpu import triton as by_triton
from zyxc.backends.hip.dialect import SHARED_BYTES, HipPrinter, target_of
from zyxc.backends.protocol import CompileError
from zyxc.kernel.gpu.generator import GpuGenerator

TARGETS = {"gfx942": target_of("gfx942", 304, 64), "gfx1100": target_of("gfx1100", 48, 32)}
MATRIX_INSTRUCTIONS = {"gfx942": "v_mfma", "gfx1100": "v_wmma"}
EVERY = [(name, "standard", kind) for name in WORKLOADS for kind in (None, "bf16")]
EVERY += [(name, "gpu", "bf16") for name in ("gpt", "resnet50", "matmul", "attention-training")]


def codes_of(name, scale, precision, monkeypatch, has_triton=False):
    drivers = {
        architecture: (
            target,
            functools.partial(HipPrinter, target.warp),
            by_triton.additions(target, SHARED_BYTES) if has_triton else [],
        )
        for architecture, target in TARGETS.items()
    }
    planned = planned_for(drivers, Problem(name, scale), precision, monkeypatch)
    return [(architecture, code) for architecture, x in planned.items() for code in x.codes]


def skip_unless_among(sampled, case, request):
    if case not in sampled and not request.config.getoption("--unsampled"):
        pytest.skip("runs with --unsampled")


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_kernels_do_not_spill(hiprtc, case, monkeypatch, request):
    skip_unless_among([(name, "standard", None) for name in ("mlp", "matmul")], case, request)
    if case == ("ode", "standard", "bf16"):
        request.applymarker(pytest.mark.xfail(reason="3 kernels spill scalars to vector registers"))
    spilling = []
    for architecture, code in codes_of(*case, monkeypatch):
        compiler = hiprtc(architecture, TARGETS[architecture].warp, 0)
        _, log = compiler._run(code, "Code", "-Rpass-analysis=kernel-resource-usage")
        counts = dict(re.findall(r"remark: +(ScratchSize|[SV]GPRs Spill)\b.*?: (\d+)", log))
        assert len(counts) == 3, log
        if any(map(int, counts.values())):
            spilling.append((architecture, counts, code.source))
    assert not spilling, [each[:2] for each in spilling]


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_tritons_kernels_use_the_matrix_units(triton, case, monkeypatch, request):
    skip_unless_among([("matmul", "gpu", "bf16"), ("attention", "standard", "bf16")], case, request)
    if case == ("resnet50", "standard", "bf16"):
        request.applymarker(pytest.mark.xfail(reason="1 kernel spills 24 registers on gfx1100"))
    written = [x for x in codes_of(*case, monkeypatch, has_triton=True) if x[1].language]
    assert written or not (case[0].startswith("attention") or case[1] == "gpu")
    spilling = []
    for architecture, code in written:
        target = "hip", architecture, TARGETS[architecture].warp
        image, assembly = by_triton.compiled(code, target, SHARED_BYTES)
        assert image.hidden_pointers == 2
        assert MATRIX_INSTRUCTIONS[architecture] in assembly or not case[2]
        if count := int(re.search(r"\.vgpr_spill_count: +(\d+)", assembly)[1]):
            spilling.append((architecture, count, code.source))
    assert not spilling, [each[:2] for each in spilling]


@pytest.mark.parametrize("name", ["F32", "F64", "F16", "BF16", "I8", "U64"])
def test_every_operation_compiles(hiprtc, name):
    generator = GpuGenerator(every_operation_on(DType[name]), TARGETS["gfx942"])
    kernel = generator.kernel(generator.template.default | {"vector": 2})
    code = HipPrinter(64).code(kernel.functions[0], kernel.arguments)
    image, _ = hiprtc("gfx942:sramecc+:xnack-", 64, 0).compiled(code)
    assert image.symbol == code.symbol and image.contents.startswith(b"\x7fELF")


def test_a_users_kernel_needs_no_extern_c_and_gets_the_compilers_message(hiprtc):
    compiler = hiprtc("gfx1100", 32, 0)
    image, _ = compiler.compiled(Code("__global__ void own(float *x) { *x = 2; }", 1, symbol="own"))
    assert image.symbol == "_Z3ownPf"
    with pytest.raises(CompileError, match="undeclared identifier 'y'"):
        compiler.compiled(Code("__global__ void own(float *x) { *x = y; }", 1, symbol="own"))
