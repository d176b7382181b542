"""`precision=`: products of rounded operands, and F16's scaled gradients and skipped steps."""

import warnings

import numpy as np
import pytest

import zyxc
from tests.io.tape_files import SAMPLES
from tests.precision.values import normal
from tests.tiled.forcing import tiled
from zyxc import DType, SettingError, Tape, Tensor, ZyxcWarning, nn, optim

DTYPES = {"bf16": DType.BF16, "f16": DType.F16}
each_precision = pytest.mark.parametrize("precision", DTYPES)


def rounded(array, precision):
    return array.astype(DTYPES[precision].numpy).astype(np.float64)


def network():
    zyxc.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(150, 3)
    )


def training(precision, rule=optim.Adam):
    model, optimizer = network(), rule(learning_rate=0.01)
    batch = [normal(8, 2, 5, 5), np.arange(8) % 3]
    x, y = map(Tensor, batch)
    with Tape(model) as tape:
        loss = model(x).cross_entropy(y)
        optimizer.update(model, tape.gradient(loss, model))
        step = tape.freeze([loss], inputs=[x, y], precision=precision)
    return step, batch, model, optimizer


def state_of(*things):
    return {name: t.tolist() for thing in things for name, t in thing.state_dict().items()}


@each_precision
def test_operands_are_rounded_and_sums_are_not(backend, precision):
    a, b = normal(9, 301), normal(301, 21, seed=1)
    got = zyxc.jit(precision=precision)(Tensor.matmul)(a, b)
    assert got.dtype is DType.F32
    np.testing.assert_allclose(got, rounded(a, precision) @ rounded(b, precision), atol=5e-5)
    assert np.abs(got.numpy() - a @ b).max() > 2e-3


def test_doubles_and_integers_keep_their_precision():
    product = zyxc.jit(precision="bf16", device="reference")(Tensor.matmul)
    for dtype in (np.float64, np.int32):
        assert product(np.array([[1001]], dtype), np.array([[1003]], dtype)).item() == 1001 * 1003


def test_a_weight_is_rounded_again_when_it_is_assigned():
    weight = Tensor(normal(20, 16))
    apply, x = zyxc.jit(precision="bf16")(lambda x: x.linear(weight)), normal(8, 16, seed=1)
    apply(x)
    weight.assign(new := normal(20, 16, seed=2))
    np.testing.assert_allclose(apply(x), rounded(x, "bf16") @ rounded(new, "bf16").T, atol=1e-5)


@each_precision
def test_training_follows_full_precision(precision):
    losses = []
    for each in (None, precision):
        step, batch, model, _ = training(each, optim.SGD)
        losses.append([step.replay(batch)[0].item() for _ in range(8)])
    np.testing.assert_allclose(*losses, rtol=0.02)
    assert losses[0] != losses[1]
    assert {parameter.dtype for parameter in model.parameters()} == {DType.F32}


@each_precision
def test_master_weights_take_steps_too_small_for_the_narrow_type(precision):
    weight, x = Tensor.ones(2, 2), Tensor.ones(1, 2)
    with Tape(weight) as tape:
        optim.SGD(learning_rate=2**-16).update(weight, tape.gradient((x @ weight).sum(), weight))
        step = tape.freeze([], inputs=[], precision=precision, device="reference")
    for _ in range(3):
        step.replay([])
    assert weight.tolist() == [[1 - 3 * 2**-16] * 2] * 2


def test_f16_gradients_survive_at_any_size(backend):
    x, first, second = (Tensor(normal(12, 12, seed=seed)) for seed in range(3))

    def gradients(size):
        with Tape() as tape:
            return tape.gradient(((x @ first).tanh() @ second).square().sum() * size, first)[0]

    narrow, expected = zyxc.jit(precision="f16")(gradients), gradients(1.0).numpy()
    for size in (1e-25, 1e-9, 1.0, 1e9, 0.0):
        got = narrow(Tensor(size))
        np.testing.assert_allclose(got, expected * size, atol=5e-3 * size * np.abs(expected).max())


def test_padding_around_a_gradient_is_scaled_with_it():
    @zyxc.jit(precision="f16", device="reference")
    def padded_sum(x):
        with Tape() as tape:
            (slope,) = tape.gradient(x.square().sum(), x)
        return slope.pad([0, 1], value=3.0) @ Tensor.ones(3, 1)

    assert padded_sum(Tensor([[1.0, 2.0]])).item() == 9


def test_an_overflow_skips_the_step_and_says_so():
    step, (x, y), model, optimizer = training("f16")
    step.replay([x, y])
    before = state_of(model, optimizer)
    with pytest.warns(ZyxcWarning, match="skipped.*bf16"):
        (loss,) = step.replay([x * 1e6, y])
    assert not np.isfinite(loss.item())
    assert state_of(model, optimizer) == before
    with warnings.catch_warnings(action="error"):
        step.replay([x, y])
    assert state_of(model, optimizer) != before


def test_a_skipped_step_keeps_arguments_and_draws_on(backend):
    @zyxc.jit(precision="f16")
    def step(weight, x):
        with Tape() as tape:
            weight.assign(weight - tape.gradient((x @ weight).square().sum(), weight)[0])
        return Tensor.rand(4)

    weight = Tensor.ones(2, 2)
    with pytest.warns(ZyxcWarning, match="skipped"):
        draws = [step(weight, Tensor.full((1, 2), 1e5)).tolist() for _ in range(2)]
    assert weight.tolist() == [[1, 1], [1, 1]]
    assert draws[0] != draws[1]


@each_precision
def test_a_saved_tape_keeps_its_precision(tmp_path, precision):
    step, (x, y), _, _ = training(precision, optim.SGD)
    step.save(tmp_path / "step.zyxc")
    loaded = zyxc.load(tmp_path / "step.zyxc")
    if precision == "f16":
        with pytest.warns(ZyxcWarning, match="skipped"):
            loaded.replay([x * 1e6, y])
    for _ in range(2):
        assert [t.item() for t in loaded.replay([x, y])] == [step.replay([x, y])[0].item()]


def test_the_sample_of_format_2_still_loads():
    """SGD at a rate of 0.25 on the squares of `x @ [[1, 2]]`."""
    step = zyxc.load(SAMPLES / "f16_2.zyxc")
    with pytest.warns(ZyxcWarning, match="skipped"):
        step.replay([Tensor([[1e5]])])
    assert [step.replay([Tensor([[1.0]])])[0].item() for _ in range(2)] == [5, 1.25]


def test_a_replay_on_an_open_tape_rounds_alike_and_has_a_gradient():
    x, weight = Tensor(normal(3, 4)), Tensor(normal(4, 5, seed=1))
    with Tape(x) as tape:
        step = tape.freeze([x @ weight], precision="f16", device="reference")
    with Tape() as tape:
        (y,) = step.replay([x])
        (slope,) = tape.gradient(y.sum() * 1e-12, x)
    np.testing.assert_allclose(y, step.replay([x])[0], atol=1e-6)
    np.testing.assert_allclose(slope, np.tile(weight.numpy().sum(1) * 1e-12, (3, 1)), rtol=1e-5)


def test_checks_on_an_operand_still_raise():
    table = Tensor(normal(4, 4))
    lookup = zyxc.jit(precision="bf16", device="reference")(lambda ids: table[ids].T @ table[:1])
    with pytest.raises(IndexError):
        lookup(Tensor([4]))


def test_attention_keeps_its_tiled_kernels():
    x, weight = Tensor(normal(1, 2, 512, 16)), Tensor(normal(16, 16, seed=1))
    with Tape(x) as tape:
        mixed = (x @ weight).scaled_dot_product_attention(x, x * 2, is_causal=True)
        slopes = tape.gradient(mixed.square().sum(), [x, weight])
        step = tape.freeze([mixed, *slopes], precision="bf16")
    assert tiled(step.plan.kernels)
    assert step.plan.peak_bytes < 2 * 512 * 512 * 4, "less than the scores"


@pytest.mark.parametrize("precision", ["fp16", "int8", DType.BF16, ["bf16"]])
def test_other_precisions_are_refused(precision):
    with pytest.raises(SettingError, match='give "bf16" or "f16"'):
        zyxc.jit(precision=precision)
