"""Strict math keeps what cancels or is multiplied by zero harmless. Fast math says what it used."""

from unittest import mock

import numpy as np
import pytest

import zyxc
from tests.io.tape_files import SAMPLES
from tests.plan.steps import arrays, frozen
from zyxc import Tape, Tensor, nn
from zyxc.plan import Options
from zyxc.plan.tiering import Tiers

CHAIN = (256, 256), (256, 256), (256,)


def chain(a, b, v):
    return (a @ b) @ v


def on_a_tape(function, x, **options):
    with Tape(given := Tensor(x)) as tape:
        step = tape.freeze([function(given)], **options)
    return step.replay([x])[0].numpy()


def before_compiling(function, x):
    return function(Tensor(x)).numpy()


@mock.patch.object(Tiers, "should_compile", lambda *_: True)
def eagerly(function, x):
    return function(Tensor(x)).numpy()


@mock.patch.object(Tiers, "should_compile", lambda *_: True)
def realized(function, x):
    with Tape() as tape:
        tape.realize([result := function(Tensor(x))])
    return result.numpy()


def math_of(step):
    (note,) = (each for each in step.explain().splitlines() if each.startswith("Math: "))
    return note.removeprefix("Math: ")


def near(centre, *shape):
    return (centre + 10 * arrays(shape)[0]).astype(np.float32)


def batch_norm(x, channels):
    """In evaluation mode, and the same in doubles."""
    mean, weight, bias, deviation = arrays(*[(channels,)] * 4)
    given = mean, deviation**2 + 1, weight / 10, bias
    statistics = list(map(Tensor, given))
    mean, variance, weight, bias = (each.astype(np.float64)[:, None, None] for each in given)
    expected = (x - mean) / np.sqrt(variance + 1e-5) * weight + bias
    return lambda y: y.batch_norm(*statistics), expected


@pytest.mark.parametrize("run", [on_a_tape, before_compiling, eagerly])
def test_huge_pixels_reach_only_what_multiplies_them(run):
    x, weight = arrays((1, 128, 56, 56), (128, 128, 3, 3))
    weight /= 100

    def convolved(x):
        return run(lambda x, taps=Tensor(weight): x.conv2d(taps, padding=1), x)  # noqa: B008

    patched = x.copy()
    patched[0, 5, 20:30, 20:30] = -3.4e38
    assert np.isfinite(convolved(patched)).all()

    weight[:, :, 2] = 0
    for first, fill in ((31, 1e20), (20, -1e9)):
        filled = x.copy()
        filled[:, :, first:] = fill
        np.testing.assert_array_equal(convolved(filled)[:, :, :first], convolved(x)[:, :, :first])


@pytest.mark.parametrize("run", [on_a_tape, before_compiling, eagerly, realized])
@pytest.mark.parametrize(("centre", "rows"), [(5.4e6, 512), (-3e5, 1031)])
def test_differences_are_taken_before_they_are_weighted(run, centre, rows):
    x, w = near(centre, rows, 256), arrays((255,))[0] / 100
    differences = Tensor(np.diff(np.eye(256, dtype=np.float32)))
    weights = Tensor(w)
    found = run(lambda x: (x @ differences) @ weights, x)
    np.testing.assert_allclose(found, np.diff(x.astype(np.float64)) @ w, atol=1e-5, rtol=0)


@pytest.mark.parametrize("run", [on_a_tape, before_compiling, eagerly])
@pytest.mark.parametrize("second_tap", [-1, 0])
def test_batch_norm_scales_only_what_is_left_after_cancelling(run, second_tap):
    """The offset cancels in a difference filter, or else against a bias."""
    x, taps = near(5.4e6, 2, 32, 64, 65), np.zeros((32, 32, 1, 2), np.float32)
    taps[range(32), range(32)] = 1, second_tap
    bias = np.full(32, 0 if second_tap else -5.4e6, np.float32)
    wide = x.astype(np.float64)
    normalize, expected = batch_norm(wide[..., :-1] + second_tap * wide[..., 1:] + bias[0], 32)
    weight, offset = Tensor(taps), Tensor(bias)
    found = run(lambda x: normalize(x.conv2d(weight, offset)), x)
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("run", [on_a_tape, before_compiling, eagerly])
def test_batch_norm_subtracts_a_large_mean_before_it_scales(run):
    x, mean, variance = near(5.4e6, 64, 8), Tensor.full((8,), 5.4e6), Tensor.full((8,), 90.0)
    expected = (x.astype(np.float64) - 5.4e6) / np.sqrt(90 + 1e-5)
    np.testing.assert_allclose(run(lambda x: x.batch_norm(mean, variance), x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("math", "expected"), [("strict", "strict."), ("fast", "fast, using fold-batch-norm.")]
)
def test_a_convolution_with_batch_norm_and_relu_is_one_kernel(math, expected):
    """The second convolution reads channels last, where an output would have to be transposed."""
    layers = nn.Conv2d(16, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 32, 1, bias=False)
    model, x = nn.Sequential(*layers).eval(), Tensor(arrays((1, 16, 28, 28))[0])
    with Tape(x) as tape:
        step = tape.freeze([model(x)], math=math)
    first, second = (each for each in step.plan.kernels if each.ops)
    assert {"contract", "sub", "max"} <= set(first.ops) and "contract" in second.ops
    assert ("mul" in first.ops) == (math == "strict")
    assert math_of(step) == expected


def test_explain_names_the_rules_that_the_plan_uses_and_not_those_that_only_fired():
    used = frozen(chain, *CHAIN, math="fast")
    assert math_of(used) == "fast, using reassociate-matmul."
    assert math_of(used) in used._repr_html_()

    # With the matrices' product wanted anyway, another product with a vector would be wasted.
    unused = frozen(lambda a, b, v: [a @ b, chain(a, b, v)], *CHAIN, math="fast")
    assert "reassociate-matmul ×" in unused.explain()
    assert math_of(unused) == "fast, but the plan uses no fast rule."

    # The rule's intermediate value is in the trace too.
    shared = frozen(lambda a, b, v: [b @ v, chain(a, b, v)], *CHAIN, math="fast")
    assert math_of(shared) == "fast, using reassociate-matmul."


def test_each_mode_has_its_own_stored_plan_and_eager_runner(empty_cache, monkeypatch):
    x, w = near(5.4e6, 2048, 256), Tensor(arrays((255,))[0])
    differences = Tensor(np.diff(np.eye(256, dtype=np.float32)))
    expected = np.diff(x.astype(np.float64)) @ w.numpy()
    for math in ("fast", "strict", "fast"):
        monkeypatch.setenv("ZYXC_MATH", math)
        for run in (on_a_tape, eagerly):
            error = np.abs(run(lambda x: (x @ differences) @ w, x) - expected).max()
            assert (error < 1e-2) == (math == "strict")


@pytest.mark.parametrize("math", ["strict", "fast"])
def test_a_fast_rule_can_be_disabled_in_either_mode(math):
    names = ["reassociate-matmul", "winograd", "fold-batch-norm"]
    assert "using" not in math_of(frozen(chain, *CHAIN, math=math, disable=names))


def test_a_rule_file_declares_a_rule_fast(tmp_path):
    path = tmp_path / "real.egg"
    rule = (
        '(rewrite (Binary "mul" (Unary "exp" a) (Unary "exp" b)) (Unary "exp" (Binary "add" a b))'
    )
    path.write_text(f'{rule} :name "sum-of-logs" :math fast)')
    with zyxc.load_rules(path):
        strict, fast = (
            frozen(lambda a, b: a.exp() * b.exp(), (4096,), (4096,), math=math)
            for math in ("strict", "fast")
        )
    assert "sum-of-logs" not in strict.explain()
    assert math_of(fast) == "fast, using sum-of-logs."
    path.write_text(f"{rule} :math quick)")
    with pytest.raises(zyxc.FormatError, match="line 1: :math takes strict or fast"):
        zyxc.load_rules(path)


def test_a_saved_tape_keeps_its_mode_unless_told_otherwise(tmp_path, empty_cache, monkeypatch):
    frozen(chain, *CHAIN, math="fast", tune=0.3).save(path := tmp_path / "fast.zyxc")
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "other"))
    strict = zyxc.load(path, math="strict")
    assert math_of(strict) == "strict." and strict.plan.peak_bytes >= 256 * 256 * 4
    assert math_of(zyxc.load(path)) == "fast, using reassociate-matmul."
    with pytest.raises(zyxc.SettingError, match="math is 'quick'"):
        zyxc.load(path, math="quick")

    monkeypatch.setenv("ZYXC_MATH", "fast")
    assert math_of(zyxc.load(SAMPLES / "f16_2.zyxc", device="reference")) == "strict."


def test_a_saved_tape_keeps_the_precision_that_allows_flushing(tmp_path):
    a, b = map(Tensor, data := arrays((8, 8), (8, 8)))
    with Tape(a, b) as tape:
        step = tape.freeze([a @ b], precision="bf16")
    step.save(path := tmp_path / "saved.zyxc")
    loaded = zyxc.load(path)
    assert loaded._options.allowed.may_flush_bf16 and not Options.resolve().allowed.may_flush_bf16
    assert loaded.replay(data)[0].tolist() == step.replay(data)[0].tolist()
