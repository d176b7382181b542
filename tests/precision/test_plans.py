"""In a plan, each product sees narrow operands, and weights are narrowed and packed once."""

import contextlib
import functools

import numpy as np
import pytest

import zyxc
from tests.fuzz.planning import planning
from tests.precision.values import error, first, normal
from tests.searching import searched
from zyxc import DType, Tape, Tensor, nn, settings
from zyxc.autotune_db import Store, Trial, Verdict
from zyxc.backends.devices import backend_for
from zyxc.kernel.dots import narrow_source
from zyxc.kernel.loops import Intrinsic
from zyxc.kernel.lowering import lower
from zyxc.plan import search
from zyxc.plan.assembly import assemble


@pytest.fixture
def kernels(monkeypatch, empty_cache):
    """The candidates of the last plan that was assembled."""
    found = []

    def assembling(*arguments):
        executable, found[:] = assemble(*arguments)
        return executable, found[:]

    monkeypatch.setattr(search, "assemble", assembling)
    zyxc.manual_seed(0)
    return found


def operand_types(kernels):
    """For each product that a replay computes, what its factors were widened from."""
    pieces = (each.kernel.piece for each in kernels if not each.is_steady and not each.pattern)
    folds = (fold for piece in pieces for c in lower(piece).computations for fold in c.folds)
    return [
        {source and source.dtype for source in map(narrow_source, fold.factors)}
        for fold in folds
        if len(fold.factors) == 2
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


@pytest.mark.parametrize("how", ["precision", "tensors", "quantize"])
@pytest.mark.parametrize(("make", "shape"), [(Branches, (24, 64)), (convolutions, (1, 32, 12, 12))])
def test_inference(kernels, make, shape, how):
    model, x = make(), Tensor(normal(*shape))
    expected = zyxc.jit(device="reference")(lambda x: model(x))(x)
    if how == "tensors":
        model, x = model.to(DType.BF16), x.to(DType.BF16).realize()
    elif how == "quantize":
        model = zyxc.quantize(model, x)
    with Tape(x) as tape:
        step = tape.freeze([model(x)], precision="bf16" if how == "precision" else None)
    assert error(step.replay([x])[0], expected) < 0.03
    narrow = {DType.U8, DType.I8} if how == "quantize" else {DType.BF16}
    assert operand_types(kernels)
    # Without an instruction for BF16, widening an image once may beat widening each window of it.
    has_dot = Intrinsic.DOT_BF16 in backend_for("c", settings.current()).target.dots
    wide = {None} if (how, make, has_dot) == ("tensors", convolutions, False) else set()
    assert all(types - wide == narrow for types in operand_types(kernels))
    weights = {value for each in kernels if each.is_steady for value in each.outputs}
    assert all(value.dtype in narrow for value in weights if value.size > 64)
    assert how != "precision" or weights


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

    def freeze(model, precision, seconds):
        with Tape(given := Tensor(x)) as tape:
            return tape.freeze([model(given).tanh()], tune=seconds, precision=precision)

    for model, precision in ((layer, "bf16"), (small, None)):
        step = searched(functools.partial(freeze, model, precision))
        np.testing.assert_allclose(step.replay([x])[0], layer(Tensor(x)).tanh(), atol=0.04)
    with contextlib.closing(Store(empty_cache)) as store:
        verdicts = {each.verdict for each in store.everything() if isinstance(each, Trial)}
    assert verdicts == {Verdict.OK}
