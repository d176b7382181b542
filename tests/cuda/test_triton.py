"""Triton's kernels give the interpreter's values under any schedule, and plans survive without."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import zyxc
from tests.cuda.offers import offered, under, with_gradients
from tests.kernel import fused_ops
from tests.kernel.checking import faults_among
from tests.patterns.harness import assert_agree, freeze, normal
from tests.precision import products
from tests.tiled import forms
from zyxc import DType, Tensor, settings
from zyxc.backends.devices import backend_for
from zyxc.backends.gpu.rtc import Image
from zyxc.graph import build
from zyxc.graph.ops import COMPARISONS, ELEMENTWISE, TRANSCENDENTAL, Op
from zyxc.graph.program import Program
from zyxc.kernel.generator import Allowed
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.tune.tunable import Generated

_METHODS = ("scaled_dot_product_attention", "cross_entropy", "linear", "arange", "where")
M = SimpleNamespace(einsum=zyxc.einsum, **{name: getattr(Tensor, name) for name in _METHODS})
QKV = (1, forms.HEADS, 77, 24)


@pytest.fixture
def backend(cuda, triton):
    found = backend_for("cuda", settings.current())
    if "triton" not in found.additions:
        pytest.skip("this GPU is older than sm_80")
    return found


@pytest.fixture
def uncompiled(cuda, nvrtc, request, monkeypatch):
    """Compiling takes a second for each kernel, and the emulator needs only the source."""
    if not (cuda or request.config.getoption("--unsampled")):
        stub = Image("zyxc_kernel", b".entry zyxc_kernel(\0", 0, 2)
        monkeypatch.setattr("zyxc.backends.gpu.triton.compiled", lambda *_: (stub, ""))


def by_triton(backend, fused_op, is_fast=False):
    generators = backend.generators(fused_op, Allowed(is_fast=is_fast))
    return [Generated(each, backend) for each in generators if each.name == "triton"]


def at_random(kernels, chance):
    return [under(each, fused_ops.random_schedule(each, chance)) for each in kernels]


def test_products_with_prologues_and_epilogues(backend, uncompiled):
    chance = random.Random(0)
    cases = (
        fused_ops.fused_op_of(x, chance if chance.random() < 0.4 else None) for x in fused_ops.CASES
    )
    kernels = [each for case in cases for each in by_triton(backend, case)]
    assert len(kernels) > 10
    assert faults_among(at_random(kernels, chance), backend) == []


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16])
def test_narrow_products(backend, uncompiled, dtype):
    chance = random.Random(dtype.name)
    cases = (products.fused_op_of(each, (dtype, dtype), chance) for each in products.PRODUCTS[:-1])
    kernels = at_random([each for case in cases for each in by_triton(backend, case)], chance)
    assert len(kernels) == len(products.PRODUCTS) - 1
    assert all("input_precision" not in each.codes[0].source for _, _, each in kernels)
    assert faults_among(kernels, backend, is_strict=True) == []


@pytest.mark.parametrize("dtype", [DType.F32, DType.I32, DType.U8, DType.I64])
def test_every_elementwise_op(backend, dtype):
    a, b = build.placeholder(0, (5, 3), DType.F32), build.placeholder(1, (3, 9), DType.F32)
    x, y = (build.placeholder(slot, (5, 9), dtype) for slot in (2, 3))
    bitwise = {Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR}
    real = {*TRANSCENDENTAL, Op.SQRT, Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC, Op.POW, Op.ATAN2}
    binary = {*bitwise, *COMPARISONS, Op.POW, Op.ATAN2, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.REM}
    ops = ELEMENTWISE - {Op.WHERE, Op.CAST, Op.BITCAST} - (bitwise if dtype.is_float else real)
    outputs = [fused_ops.matmul(a, b)]
    for op in sorted(ops, key=lambda op: op.value):
        outputs.append(x.apply(op, y) if op in binary | {Op.MAX, Op.MIN} else x.apply(op))
    outputs += [build.cast(x, each) for each in (DType.Bool, DType.BF16, DType.F16)]
    program = Program.capture([a, b, x, y], outputs)
    (kernel,) = by_triton(backend, FusedOp(program, ((0, 1),) * (4 + len(outputs))))
    assert faults_among([under(kernel, kernel.default_schedules[0])], backend, True) == []


def masked(m, q, k, v):
    """Some rows are hidden whole."""
    return m.scaled_dot_product_attention(q, k, v, attn_mask=q[..., :1] > k[..., 0][:, :, None] * 0)


def shared_heads(m, q, k, v):
    return m.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True)


def dropout(m, q, k, v):
    return m.scaled_dot_product_attention(q, k, v, dropout_p=0.25)


ATTENTION = {name: form.function for name, form in forms.ATTENTION.items()}
ATTENTION |= {each.__name__: each for each in (masked, shared_heads, dropout)}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_in_both_directions(backend, uncompiled, name):
    chance, step = random.Random(name), with_gradients(lambda *x: ATTENTION[name](M, *x))
    for precision in (None, "bf16"):
        kernels = offered("triton", step, normal(*[QKV] * 4), precision=precision)
        tiled = [each for each in kernels if each.fused_op.is_tiled]
        steps = (each.fused_op.program.instructions for each in tiled)
        products = [sum(x.op is Op.CONTRACT for x in each) for each in steps]
        forward, backward = tiled[products.index(2)], tiled[products.index(max(products))]
        assert max(products) >= 5
        drawn = at_random([forward, backward], chance)
        sources = (code.source for _, _, each in drawn for code in each.codes)
        assert not precision or not any("input_precision" in each for each in sources)
        assert faults_among(drawn, backend) == []


def test_attention_keeps_infinities_and_nan(backend, uncompiled):
    for name in ("causal", "masked"):
        step = lambda _, *x, name=name: [ATTENTION[name](M, *x)]  # noqa: E731
        (kernel,) = (x for x in offered("triton", step, normal(*[QKV] * 3)) if x.fused_op.is_tiled)
        assert len(kernel.routine(kernel.default_schedules[0]).codes) == 2  # by the online softmax
        assert faults_among(at_random([kernel], random.Random(0)), backend, is_strict=True) == []


def test_a_linear_layer_with_its_loss(backend, uncompiled):
    def step(tape, x, weight, labels):
        loss = x.linear(weight).cross_entropy(labels)
        return [loss, *tape.gradient(loss, [x, weight])]

    kernels = offered("triton", step, [*normal((260, 20), (530, 20)), np.arange(260)])
    tiled = [each for each in kernels if each.fused_op.is_tiled]
    assert tiled and faults_among(at_random(tiled, random.Random(0)), backend) == []


def test_only_fast_math_rounds_to_tf32(backend):
    arrays = normal((96, 128), (128, 80))
    strict, fast = (
        freeze(lambda _, a, b: [a @ b], arrays, math=each, disable=["gpu-contraction"])
        for each in ("strict", "fast")
    )
    assert "Math: fast, using TF32." in fast.explain() and "by triton" in fast.explain()
    errors = [
        abs(x.replay(arrays)[0].numpy() - arrays[0] @ arrays[1]).max() for x in (strict, fast)
    ]
    assert errors[0] < 1e-4 < errors[1] < 0.1


def test_a_plan_does_without_what_cannot_be_compiled(backend, monkeypatch):
    step, arrays = with_gradients(lambda *x: forms.causal(M, *x)), normal(*[(1, 2, 200, 16)] * 4)
    reference = freeze(step, arrays, device="reference")
    plan = freeze(step, arrays)
    assert "by triton" in plan.explain()
    assert_agree(plan, reference, arrays, tolerance=1e-4)
    monkeypatch.setattr("triton.compile", lambda *_: 1 / 0)
    arrays = [each[:, :, 1:] for each in arrays]
    with pytest.warns(zyxc.ZyxcWarning, match="triton is left out.*division by zero"):
        plan = freeze(step, arrays)
    assert "by triton" not in plan.explain()
    assert_agree(plan, freeze(step, arrays, device="reference"), arrays, tolerance=1e-4)
