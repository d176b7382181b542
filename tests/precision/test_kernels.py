"""Products of narrow operands give the interpreter's answer under any schedule, on any CPU."""

import dataclasses
import platform
import random
import re

import numpy as np
import pytest

from tests.kernel.checking import executable_of, faults_among, generator_for
from tests.kernel.cpus import (
    backend_for_aarch64,
    backend_with,
    instructions_in,
    on_up_to_three_threads,
    on_x86,
)
from tests.kernel.fused_ops import einsum, random_schedule
from tests.precision.products import PRODUCTS, fused_op_of
from zyxc import DType, Tensor, jit
from zyxc.graph import build
from zyxc.graph.interpreter import interpret
from zyxc.graph.ops import Op, Scatter
from zyxc.graph.program import Instruction, Program
from zyxc.graph.saved.verifier import is_well_formed
from zyxc.kernel.ir.loops import Intrinsic
from zyxc.tune.verify.oracle import examples_for

BF16, F16, I8, U8 = DType.BF16, DType.F16, DType.I8, DType.U8
PAIRS = [(BF16, BF16), (U8, I8), (I8, I8), (I8, U8), (F16, F16), (U8, U8)]


def compiled(backend, seed, each):
    """Every product, for `each` pairs of dtypes, under a schedule drawn at random."""
    chance, kernels = random.Random(seed), []
    for at, product in enumerate(PRODUCTS):
        for dtypes in (PAIRS * 3)[at * each % len(PAIRS) :][:each]:
            fused_op = fused_op_of(product, dtypes, chance)
            generator = generator_for(fused_op, on_up_to_three_threads(backend.target, chance))
            schedule = random_schedule(generator.template, chance)
            if "dot" in schedule and chance.random() < 0.7:
                schedule = generator.template.canonicalize(schedule | {"dot": 1}) or schedule
            title = f"{product[:3]} {dtypes} {fused_op.layouts} {schedule}"
            executable = executable_of(backend, fused_op, generator.kernel(schedule))
            kernels.append((title, fused_op, executable))
    backend.compile(code for _, _, executable in kernels for code in executable.codes)
    return kernels


def faults(backend, seed, each):
    return faults_among(compiled(backend, seed, each), backend, is_strict=True)


def test_on_this_cpu():
    assert faults(backend_with(), seed=0, each=4) == []


@on_x86
@pytest.mark.parametrize("flags", ["-mno-avx512f", "-mno-avx512f -mno-avxvnni", "-mno-avx"])
def test_with_fewer_instructions(flags):
    assert faults(backend_with(f"cc {flags}"), seed=flags, each=1) == []


def test_every_dot_product_in_its_portable_form():
    """So that the loops around them run on a CPU that has none."""
    cc = "cc -mno-avx" if platform.machine() == "x86_64" else None
    backend = backend_with(cc)
    dots = frozenset({Intrinsic.DOT_BF16, Intrinsic.DOT_I16, Intrinsic.DOT_U8_I8})
    backend.target = dataclasses.replace(backend.target, dots=dots)
    assert faults(backend, seed=1, each=2) == []


@on_x86
@pytest.mark.parametrize(
    ("chip", "dtypes", "instruction"),
    [
        ("cooperlake", (BF16, BF16), "vdpbf16ps"),
        ("cascadelake", (U8, I8), "vpdpbusd"),
        ("alderlake", (I8, U8), "vpdpbusd"),
        ("haswell", (U8, I8), "vpmaddwd"),
        ("haswell", (F16, F16), "vcvtph2ps"),
    ],
)
def test_a_chip_gets_its_instruction_by_default(empty_cache, chip, dtypes, instruction):
    backend = backend_with(f"cc -march={chip}")
    generator = generator_for(fused_op_of(PRODUCTS[0], dtypes, random.Random(0)), backend.target)
    backend.compile(backend.render(generator.kernel(generator.template.default)).codes)
    assert instruction in instructions_in(empty_cache)


@on_x86
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (U8, I8)])
def test_accumulators_of_dot_products_stay_in_registers(empty_cache, dtypes):
    backend = backend_with("cc -march=cooperlake")
    layer = "mk,nk->mn", (128, 768), (3072, 768), lambda x: x
    generator = generator_for(fused_op_of(layer, dtypes, random.Random(0)), backend.target)
    backend.compile(backend.render(generator.kernel(generator.template.default)).codes)
    between = instructions_in(empty_cache).split("\tvdpbf16ps" if BF16 in dtypes else "\tvpdpbusd")
    inner = [text for text in between[1:-1] if text.count("\n") < 8]
    assert inner and not [text for text in inner if re.search(r"zmm\d+,\S*\(%r[sb]p\)", text)]


@on_x86
def test_code_compiles_for_aarch64(empty_cache, monkeypatch):
    compiled(backend_for_aarch64(monkeypatch), seed=2, each=1)
    assert "fcvtl" in instructions_in(empty_cache, "aarch64-linux-gnu-objdump")


def with_rounded_operand(x, weight):
    x = build.cast(build.cast(x.apply(Op.TANH), BF16), DType.F32)
    return einsum("mk,nk->mn")(x, build.cast(weight, DType.F32))


def with_result_in_bytes(x, weight):
    sums = einsum("mk,nk->mn")(build.cast(x, DType.I32), build.cast(weight, DType.I32))
    steps = (build.cast(sums, DType.F32) * 0.3).apply(Op.ROUND)
    return build.cast(steps.apply(Op.MAX, 0).apply(Op.MIN, 255), U8)


@pytest.mark.parametrize(
    ("function", "dtypes"),
    [(with_rounded_operand, (DType.F32, BF16)), (with_result_in_bytes, (U8, I8))],
)
def test_the_tuner_notices_one_term_missing_from_thousands(function, dtypes):
    inputs = [build.placeholder(at, (32, 2048), dtype) for at, dtype in enumerate(dtypes)]
    program = Program.capture(inputs, [function(*inputs)])
    (example,) = examples_for(program, is_strict=False)
    x, weight = example.inputs[0], example.inputs[1].copy()
    weight[:, -1] = 0
    assert example.mismatch(interpret(program, [x, weight]))


@pytest.mark.parametrize(("left", "right"), [(255, -128), (255, 127), (-128, -128)])
def test_extreme_bytes_do_not_saturate(left, right):
    a = Tensor(np.full((8, 512), left, np.uint8 if left > 0 else np.int8))
    b = Tensor(np.full((512, 32), right, np.int8))
    product = jit(device="c")(lambda a, b: a.to(DType.I32) @ b.to(DType.I32))(a, b)
    assert (product.numpy() == 512 * left * right).all()


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_scattered_sum_of_halves_does_not_stall(dtype):
    rows, ones = Tensor.zeros(4096, dtype=DType.I64), Tensor.ones(4096, 3, dtype=dtype)
    summed = jit(device="c")(lambda rows, ones: ones[:2].index_add(0, rows[1:], ones[1:]))
    assert summed(rows, ones).float().tolist() == [[4096] * 3, [1] * 3]


def test_a_saved_tape_may_hold_a_scattered_sum_of_halves():
    base, rows = build.placeholder(0, (4,), BF16), build.placeholder(1, (4,), DType.I32)
    step = Instruction(Op.SCATTER, (0, 1, 0), (4,), BF16, Scatter(Op.ADD, 0))
    assert is_well_formed(step, [base, rows, base])
    assert not is_well_formed(step._replace(dtype=F16), [base, rows, base])


@pytest.mark.parametrize("dtype", [F16, BF16, I8, U8])
def test_conversions_are_the_interpreters(dtype):
    """Every F16 and BF16, the values halfway between, and some just beside those."""
    halves = np.arange(2**16, dtype=np.uint16).view((dtype if dtype.is_half else F16).numpy)
    bits = halves.astype(np.float32).view(np.uint32)
    halfway = 0x8000 if dtype is BF16 else 0x1000
    values = np.concatenate([bits + step for step in (0, halfway - 1, halfway, halfway + 1)])
    values = values.view(np.float32)
    if dtype.is_integer:
        values = values[np.isfinite(values)]
        values = np.concatenate([values, values[::7] * 2.0**20])
    got, expected = (
        jit(device=device)(lambda x: [y := x.to(dtype), y.float()])(values)
        for device in ("c", "reference")
    )
    for own, wanted in zip(got, expected, strict=True):
        np.testing.assert_array_equal(*(x.numpy().astype(np.float32) for x in (own, wanted)))
