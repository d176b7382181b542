"""cuBLASLt and cuDNN: what they match, and that they win or lose by time, or fail harmlessly."""

import json

import pytest

import zyxc
from tests.availability import unavailable
from tests.cuda import emulator
from tests.cuda.offers import offered, under, with_gradients
from tests.kernel.checking import faults_among
from tests.patterns.harness import assert_agree, freeze, normal, patterns_in
from zyxc import Tensor, settings
from zyxc.backends.devices import backend_for
from zyxc.backends.gpu import platforms
from zyxc.tune.measure.worker import WORKER

NAMES = {"cublas-matmul", "cudnn-convolution", "cudnn-attention"}


@pytest.fixture
def backend(cuda, tmp_path, monkeypatch):
    """The emulator is opened anew, with its libraries and without Triton."""
    if not cuda:
        monkeypatch.syspath_prepend(emulator.libraries(tmp_path / "libraries"))
        monkeypatch.setattr(platforms, "_opened", {})
        monkeypatch.setattr("zyxc.backends.gpu.triton.version", lambda: None)
        monkeypatch.setattr("zyxc.plan.planner.left_out", lambda *_: {})
        monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "cache"))
    found = backend_for("cuda", settings.current())
    if not found.additions.keys() >= NAMES:
        unavailable("needs cuBLAS and cuDNN")
    return found


def checked_calls(backend, name, function, arrays, **options):
    kernels = offered(name, function, arrays, **options)
    drawn = [under(each, each.default_schedules[0]) for each in kernels]
    faults = []
    for each in drawn:
        try:
            faults += faults_among([each], backend)
        except zyxc.BackendError as refusal:  # A real library has no engine for some.
            assert "Fibers" not in backend.description and "failed" in str(refusal)
    assert faults == []
    return [json.loads(x.source) for _, _, each in drawn for x in each.codes if x.language]


@pytest.mark.parametrize("precision", [None, "bf16", "f16"])
def test_products(backend, precision):
    layer = with_gradients(lambda x, weight, bias: x.linear(weight, bias).relu())
    arrays = normal((3, 16, 24), (40, 24), (40,), (3, 16, 40))
    calls = checked_calls(backend, "cublas-matmul", layer, arrays, precision=precision)
    assert {tuple(each["transposed"]) for each in calls} >= {(0, 0), (0, 1), (1, 0)}
    assert {each["dtypes"][0] for each in calls} == {(precision or "f32").upper()}
    assert not any(each["has_relu"] for each in calls)


def test_batches_and_epilogues(backend):
    arrays = normal((2, 16, 3, 8), (2, 24, 3, 8))
    heads = lambda _, q, k: [zyxc.einsum("bmhe,bnhe->bhmn", q, k).exp()]  # noqa: E731
    calls = checked_calls(backend, "cublas-matmul", heads, arrays)
    assert calls and all(each["sizes"] == [6, 16, 24, 8] for each in calls)
    layer = lambda _, x, weight, bias: [x.linear(weight, bias).relu()]  # noqa: E731
    for math, has_relu in (("strict", False), ("fast", True)):
        calls = checked_calls(
            backend, "cublas-matmul", layer, normal((16, 24), (40, 24), (40,)), math=math
        )
        assert any("bias" in each["roles"] and each["has_relu"] is has_relu for each in calls)


@pytest.mark.parametrize(
    ("shapes", "options", "precision"),
    [
        ([(2, 8, 9, 11), (16, 8, 3, 3)], {"padding": 1}, None),
        ([(2, 8, 12, 12), (8, 8, 5, 5)], {"padding": 2, "stride": 2}, "bf16"),
        ([(2, 8, 12, 11), (16, 4, 3, 3)], {"dilation": 2, "groups": 2}, None),
        ([(3, 8, 20), (8, 8, 4)], {}, None),
    ],
)
def test_convolutions_in_both_directions(backend, shapes, options, precision):
    def convolve(x, weight):
        return (x.conv2d if x.ndim == 4 else x.conv1d)(weight, **options)

    arrays = normal(*shapes, convolve(*map(Tensor, normal(*shapes))).shape)
    calls = checked_calls(
        backend, "cudnn-convolution", with_gradients(convolve), arrays, precision=precision
    )
    kinds = {(each["kind"], *each["shapes"]["x"]) for each in calls}
    assert sorted(kind for kind, *_ in kinds).count("convolution") >= 2  # with the input's gradient
    assert any(kind == "weight gradient" for kind, *_ in kinds)


def attention(q, k, v, is_causal=True):
    return q.scaled_dot_product_attention(k, v, is_causal=is_causal)


QKV = [(2, 3, 72, 16)] * 4


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_in_both_directions(backend, is_causal):
    step = with_gradients(lambda *operands: attention(*operands, is_causal))
    calls = checked_calls(backend, "cudnn-attention", step, normal(*QKV), precision="bf16")
    assert {each["kind"] for each in calls} == {"attention", "attention gradient"}
    assert all((each["is_causal"], each["scale"]) == (is_causal, 0.25) for each in calls)
    assert offered("cudnn-attention", step, normal(*QKV)) == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda scores: (scores / 50).tanh() * 50,
        lambda scores: scores.masked_fill(
            Tensor.arange(72)[:, None] < Tensor.arange(72) - 1, -1e999
        ),
        lambda scores: scores.masked_fill(Tensor.arange(72)[:, None] < Tensor.arange(72), -1e4),
    ],
)
def test_attention_that_only_resembles_cudnns_is_not_offered(backend, changed):
    step = with_gradients(lambda q, k, v: changed(q @ k.mT).softmax(-1) @ v)
    assert offered("cudnn-attention", step, normal(*QKV), precision="bf16") == []


CASES = {
    "cublas-matmul": (lambda _, a, b: [a @ b], [(48, 40), (40, 56)], None),
    "cudnn-convolution": (lambda _, x, w: [x.conv2d(w)], [(2, 8, 9, 9), (8, 8, 3, 3)], None),
    "cudnn-attention": (lambda _, *x: [attention(*x)], [(1, 2, 48, 16)] * 3, "bf16"),
}


@pytest.mark.parametrize("behaviour", ["0", "1", "fails"], ids=["fast", "slow", "failing"])
@pytest.mark.parametrize("name", CASES)
def test_time_decides(emulated, name, behaviour, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(emulator.libraries(tmp_path / "libraries"))
    monkeypatch.setattr(platforms, "_opened", {})
    monkeypatch.setattr("zyxc.plan.planner.left_out", lambda *_: {})
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "cache"))
    variable = f"EMULATED_{name.partition('-')[0].upper()}"
    monkeypatch.setenv(variable, behaviour)
    WORKER.stop()
    function, shapes, precision = CASES[name]
    arrays, options = (
        normal(*shapes),
        {"precision": precision, "disable": ["triton", *NAMES - {name}]},
    )
    assert patterns_in(freeze(function, arrays, tune=0, **options)) == []
    step = freeze(function, arrays, tune=6, **options)
    result = {"0": "chosen", "1": "lost", "fails": "rejected"}[behaviour]
    (line,) = (each for each in step.explain().splitlines() if f"Kernels by {name}" in each)
    assert result in line and patterns_in(step) == [name] * (behaviour == "0")
    reference = freeze(function, arrays, precision=precision, device="reference")
    assert_agree(step, reference, arrays, tolerance=2e-2 if precision else 1e-4)
    if behaviour == "0":  # The plan is in the cache, and then its library breaks.
        monkeypatch.setenv(variable, "fails")
        with platforms.open_device("cuda").driver() as driver:
            driver._builders.clear()
        with pytest.warns(zyxc.ZyxcWarning, match=f"{name}.* is left out, since .* failed"):
            step = freeze(function, arrays, tune=0, **options)
        assert patterns_in(step) == []
        assert_agree(step, reference, arrays, tolerance=2e-2 if precision else 1e-4)
