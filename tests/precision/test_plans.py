"""In a plan, each product sees narrow operands, and weights are narrowed and packed once."""

import contextlib
import dataclasses

import numpy as np
import pytest

import zyxc
from tests.fuzz.planning import planning
from tests.precision.values import error, first, normal
from zyxc import DType, Tape, Tensor, nn, settings
from zyxc.autotune_db import Store, Trial, Verdict
from zyxc.backends.c.backend import CBackend
from zyxc.backends.devices import backend_for
from zyxc.graph import build
from zyxc.graph.program import Program
from zyxc.kernel.dot_instructions import narrow_source
from zyxc.kernel.ir.loops import Intrinsic
from zyxc.kernel.lower.fused_op import lower
from zyxc.plan import Options
from zyxc.plan.fusion.candidates import find_candidates
from zyxc.plan.fusion.saturated import SaturatedProgram
from zyxc.plan.lower.assembly import assemble
from zyxc.plan.tuning import finalists


@pytest.fixture
def kernels(monkeypatch, empty_cache):
    """The candidates of the last plan that was assembled."""
    found = []

    def assembling(*arguments):
        assembled = assemble(*arguments)
        found[:] = assembled.kernels
        return assembled

    monkeypatch.setattr(finalists, "assemble", assembling)
    zyxc.manual_seed(0)
    return found


def operand_types(kernels):
    """For each product that a replay computes, what its factors were widened from."""
    fused_ops = (
        each.kernel.fused_op for each in kernels if not each.is_invariant and not each.pattern
    )
    reductions = (
        reduction
        for fused_op in fused_ops
        for c in lower(fused_op).computations
        for reduction in c.reductions
    )
    return [
        {source and source.dtype for source in map(narrow_source, reduction.factors)}
        for reduction in reductions
        if len(reduction.factors) == 2
    ]


class Branches(nn.Module):
    """For merge-matmuls, and with one row for a product that is no matrix."""

    def __init__(self):
        self.layers = [nn.Linear(64, 8) for _ in range(3)]

    def forward(self, x):
        a, b, c = (layer(x) for layer in self.layers)
        return a * b + self.layers[2](c[0].repeat(8))


def convolutions():
    """For winograd and fold-batch-norm."""
    stage = [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*stage, nn.Conv2d(32, 16, 3, padding=1)).eval()


@pytest.mark.parametrize("math", ["strict", "fast"])
@pytest.mark.parametrize("how", ["precision", "tensors", "quantize"])
@pytest.mark.parametrize(("make", "shape"), [(Branches, (24, 64)), (convolutions, (1, 32, 12, 12))])
def test_inference(kernels, make, shape, how, math):
    model, x = make(), Tensor(normal(*shape))
    expected = zyxc.jit(device="reference")(lambda x: model(x))(x)
    if how == "tensors":
        model, x = model.to(DType.BF16), x.to(DType.BF16).realize()
    elif how == "quantize":
        model = zyxc.quantize(model, x)
    with Tape(x) as tape:
        step = tape.freeze([model(x)], precision="bf16" if how == "precision" else None, math=math)
    assert error(step.replay([x])[0], expected) < 0.03
    narrow = {DType.U8, DType.I8} if how == "quantize" else {DType.BF16}
    assert operand_types(kernels)
    # Without an instruction for BF16, widening an image once may beat widening each window of it.
    has_dot = (
        math == "fast" and Intrinsic.DOT_BF16 in backend_for("c", settings.current()).target.dots
    )
    wide = {None} if (how, make, has_dot) == ("tensors", convolutions, False) else set()
    assert all(types - wide == narrow for types in operand_types(kernels))
    weights = {value for each in kernels if each.is_invariant for value in each.outputs}
    assert all(value.dtype in narrow for value in weights if value.size > 64)
    assert how != "precision" or weights


@pytest.mark.parametrize(
    ("options", "may_flush"), [({}, False), ({"math": "fast"}, True), ({"precision": "bf16"}, True)]
)
def test_the_instruction_that_flushes_bf16_is_used_only_on_request(options, may_flush):
    backend = CBackend(settings.current())
    backend.target = dataclasses.replace(backend.target, dots=frozenset({Intrinsic.DOT_BF16}))
    inputs = [build.placeholder(slot, (64, 64), DType.BF16) for slot in range(2)]
    left, right = (build.cast(each, DType.F32) for each in inputs)
    program = Program.capture(inputs, [build.contract(left, "mk", right, "kn", "mn")])
    saturated = SaturatedProgram(program, Options.resolve(**options))
    problem = saturated.problem(saturated.values(), backend)
    candidates = find_candidates(problem.values, problem.kernels)
    assert any("dot" in each.kernel.space for each in candidates) == may_flush


def test_a_subnormal_bf16_counts_in_a_product():
    tiny, huge = (
        Tensor.full((64, 64), x, dtype=DType.BF16).realize() for x in (2.0**-130, 2.0**124)
    )
    assert zyxc.jit(lambda a, b: (a @ b).float())(tiny, huge).tolist() == [[1.0] * 64] * 64


def test_the_gradient_of_an_unrolled_loop_is_one_narrow_product(kernels):
    model, x = nn.RNN(16, 16), Tensor(normal(8, 6, 16))

    def gradients(x):
        with Tape() as tape:
            return tape.gradient(first(model(x)).square().sum(), model)

    expected = gradients(x)
    got = zyxc.jit(precision="bf16")(gradients)(x)
    assert max(map(error, got, expected)) < 0.02
    assert all(types == {DType.BF16} for types in operand_types(kernels))
    assert len(operand_types(kernels)) <= 2 * 6 + 3


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_any_plan_of_convolutions_and_their_gradients(precision):
    zyxc.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 10, 3, stride=2, padding=1), nn.ConvTranspose2d(10, 6, 2, groups=2)
    )

    def gradients(x):
        with Tape() as tape:
            return tape.gradient(model(x).square().sum(), [x, model])

    x = normal(3, 3, 9, 8)
    with planning(seed=1):
        got = zyxc.jit(precision=precision, device="c")(gradients)(x)
    expected = zyxc.jit(precision=precision, device="reference")(gradients)(x)
    assert max(map(error, got, expected)) < 1e-3


def test_a_search_rejects_no_schedule(empty_cache):
    zyxc.manual_seed(0)
    layer, x = nn.Linear(131, 70), normal(37, 131)
    small = zyxc.quantize(layer, x)
    for model, precision in ((layer, "bf16"), (small, None)):
        with Tape(given := Tensor(x)) as tape:
            step = tape.freeze([model(given).tanh()], tune=1, precision=precision)
        assert step.plan.trials
        np.testing.assert_allclose(step.replay([x])[0], layer(Tensor(x)).tanh(), atol=0.04)
    with contextlib.closing(Store(empty_cache)) as store:
        verdicts = {each.verdict for each in store.everything() if isinstance(each, Trial)}
    assert verdicts == {Verdict.OK}
