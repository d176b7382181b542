"""Each form has PyTorch's values and gradients in little memory, with nothing forced or tuned."""

import functools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

import zyxc
from tests.patterns.harness import freeze, normal
from tests.tiled.forcing import forced
from tests.tiled.forms import ATTENTION, CHAINS, FORMS, HEADS, TOKENS, WIDTH, scores
from zyxc import Tensor
from zyxc.plan.hooks import intercepting

_METHODS = ("scaled_dot_product_attention", "cross_entropy", "linear", "silu", "conv2d", "dropout")
ZYXC = SimpleNamespace(
    einsum=zyxc.einsum, **{name: getattr(Tensor, name) for name in (*_METHODS, "arange", "where")}
)
TORCH = SimpleNamespace(
    einsum=torch.einsum,
    arange=torch.arange,
    where=torch.where,
    **{name: getattr(functional, name) for name in _METHODS},
)
_QUICK = ("finite_fill", "cross_entropy", "nearest")


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """Every plan that the test makes. Each thread has tiles, so their number is fixed."""
    monkeypatch.setenv("ZYXC_THREADS", "2")
    made = []

    def noting(planner, program, options):
        made.append(planner(program, options))
        return made[-1]

    with intercepting(noting):
        yield made


def step_of(function):
    def step(tape, *inputs):
        result = function(ZYXC, *inputs)
        sources = [each for each in inputs if each.dtype.is_float]
        return [result, *tape.gradient(result.square().sum(), sources)]

    return step


def in_torch(function, arrays):
    inputs = [torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in arrays]
    result = function(*inputs)
    sources = [each for each in inputs if each.requires_grad]
    return [result.detach(), *torch.autograd.grad(result.square().sum(), sources)]


@functools.cache
def expected(name):
    return in_torch(functools.partial(FORMS[name].function, TORCH), FORMS[name].arrays())


def assert_close(found, wanted, tolerance):
    for got, want in zip(found, wanted, strict=True):
        bound = tolerance * np.abs(want.numpy()).max()
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=0, atol=bound)


def check(name, found, plans):
    assert_close(found, expected(name)[: len(found)], FORMS[name].tolerance)
    if name not in CHAINS or len(found) == 1:
        assert max(plan.peak_bytes for plan in plans) < FORMS[name].most_bytes


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in _QUICK)) for name in FORMS]
)
def test_natively(name, plans):
    arrays = FORMS[name].arrays()
    check(name, freeze(step_of(FORMS[name].function), arrays, tune=0).replay(arrays), plans)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_under_torch_compile(name, plans):
    torch.compiler.reset()
    function = functools.partial(FORMS[name].function, TORCH)
    compiled = torch.compile(function, backend="zyxc", fullgraph=True, options={"tune": 0})
    check(name, in_torch(compiled, FORMS[name].arrays()), plans)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_from_onnx(name, plans, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return FORMS[name].function(TORCH, *inputs)

    arrays, path = FORMS[name].arrays(), tmp_path / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Model(), tuple(map(torch.tensor, arrays)), path, dynamo=False)
    check(name, zyxc.onnx.load(path, tune=0)(*arrays), plans)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_chains_without_gradients(name, plans):
    torch.compiler.reset()
    function, arrays = CHAINS[name].function, CHAINS[name].arrays()
    frozen = freeze(lambda _, *inputs: [function(ZYXC, *inputs)], arrays, tune=0)
    check(name, frozen.replay(arrays), plans)
    compiled = torch.compile(functools.partial(function, TORCH), backend="zyxc")
    check(name, [compiled(*map(torch.tensor, arrays))], plans)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_the_gradients_of_chains_can_be_tiled(name):
    with forced():
        frozen = freeze(step_of(CHAINS[name].function), arrays := CHAINS[name].arrays())
    assert_close(frozen.replay(arrays), expected(name), CHAINS[name].tolerance)
    assert frozen.plan.peak_bytes < CHAINS[name].most_bytes


def with_dropout(m, q, k, v):
    return m.dropout(scores(q, k).softmax(-1), 0.25) @ v


@pytest.mark.slow
def test_dropout_draws_one_mask_for_both_directions():
    arrays = ATTENTION["causal"].arrays()
    zyxc.manual_seed(0)
    kept = torch.tensor(Tensor.ones(1, HEADS, TOKENS, TOKENS).dropout(0.25).numpy())
    wanted = in_torch(lambda q, k, v: (scores(q, k).softmax(-1) * kept) @ v, arrays)
    frozen = freeze(step_of(with_dropout), arrays, tune=0)
    zyxc.manual_seed(0)
    assert_close(frozen.replay(arrays), wanted, 1e-4)
    assert frozen.plan.peak_bytes < ATTENTION["causal"].most_bytes


@pytest.mark.slow
def test_dropout_under_torch_compile(plans):
    torch.compiler.reset()
    function = functools.partial(with_dropout, TORCH)
    compiled = torch.compile(function, backend="zyxc", fullgraph=True, options={"tune": 0})
    arrays = ATTENTION["causal"].arrays()
    result, *_, of_values = in_torch(compiled, arrays)
    # The result is linear in the values, if the gradient has the same mask.
    twice_the_loss = (of_values.numpy() * arrays[2]).sum()
    np.testing.assert_allclose(twice_the_loss, 2 * result.square().sum(), rtol=1e-3)
    assert max(plan.peak_bytes for plan in plans) < ATTENTION["causal"].most_bytes


@pytest.mark.slow
@pytest.mark.parametrize("function", [ATTENTION["sliding_window"].function, with_dropout])
def test_memory_grows_linearly_with_length(function):
    """These have the most that could grow faster: masks, tables of ranges and random bits."""
    half, whole = (
        freeze(step_of(function), normal(*[(1, HEADS, tokens, WIDTH)] * 3), tune=0).plan.peak_bytes
        for tokens in (TOKENS, 2 * TOKENS)
    )
    assert whole <= 2.05 * half
