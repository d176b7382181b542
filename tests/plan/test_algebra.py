"""Algebra takes work out of a plan, however the program arrives and is spelled."""

import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import zyxc
from tests.pytorch.harness import compiled, no_fallback
from zyxc import FrozenTape, Tape, Tensor
from zyxc.plan.explain.explanation import Explanation
from zyxc.serialization import loads


class Indices(NamedTuple):
    shape: tuple
    limit: int


class Case(NamedTuple):
    function: Any  # of `F`, which has PyTorch's functions, and of tensors
    operands: list
    share: float  # of the FLOP of the traced products
    rule: str = "select-first"
    exports: bool = True  # PyTorch's exporter to ONNX lacks some ops, or uses masks


def mlp(F, x, up, down, bias, head):
    for _ in range(3):
        x = x + F.linear(F.gelu(F.layer_norm(x, (32,), bias, bias) @ up), down, bias)
        up, down = down, up
    return F.layer_norm(x, (32,)) @ head


def upsampled(**options):
    return lambda F, x, w, b: F.conv2d(F.interpolate(x, **options), w, b).relu()


def normalized_attention(F, q, k, v):
    scores = q.exp() @ k.exp().transpose(-1, -2)
    return (scores @ v) / scores.sum(-1, keepdim=True)


SQUARES, TOKENS = [(64, 64)] * 3, [(2, 32, 16), (16, 48)]
MLP = [(2, 32, 32), (32, 64), (32, 64), (32,), (32, 50)]
IMAGE, HEADS = [(2, 32, 6, 7), (16, 32, 1, 1), (16,)], [(2, 3, 128, 8)] * 3
STRICT = {
    "rows": Case(lambda F, h, w, i: (h @ w)[i], [*SQUARES[:2], Indices((2, 2), 64)], 0.1),
    "columns": Case(lambda F, h, w, i: (h @ w).tanh()[..., i], [*TOKENS, Indices((3,), 48)], 0.1),
    "labels": Case(
        lambda F, h, w, i: (h @ w).gather(2, i),
        [(2, 32, 16), (16, 480), Indices((2, 32, 1), 480)],
        0.1,
    ),
    "token of each row": Case(
        lambda F, h, w, i, j: (h @ w)[i, j], [*TOKENS, Indices((2,), 2), Indices((2,), 32)], 0.1
    ),
    "trace": Case(lambda F, a, b: (a @ b).trace(), SQUARES[:2], 0.05, exports=False),
    "diagonal": Case(
        lambda F, a, b: (a @ b + 1).diagonal(2, 1, 2),
        [(3, 32, 16), (3, 16, 40)],
        0.1,
        exports=False,
    ),
    "last token": Case(lambda F, *given: mlp(F, *given)[:, -1], MLP, 0.05),
    "some tokens": Case(lambda F, *given: mlp(F, *given).softmax(-1)[:, 4:8, :10], MLP, 0.2),
    "two tokens": Case(lambda F, h, w: (y := h @ w)[:, 0] + y[:, -1], TOKENS, 0.1),
    "last query": Case(
        lambda F, q, k, v: ((q @ k.transpose(-1, -2)).softmax(-1) @ v)[:, :, -1], HEADS, 0.05
    ),
    "nearest": Case(upsampled(scale_factor=2), IMAGE, 0.3, "repeat-last"),
    "uneven nearest": Case(upsampled(size=(13, 17)), IMAGE, 0.3, "repeat-last"),
}
FAST = {
    "bilinear": Case(upsampled(scale_factor=4, mode="bilinear"), IMAGE, 0.4, "reassociate-matmul"),
    "sum": Case(lambda F, a, b: (a @ b).sum(), SQUARES[:2], 0.05, "sum-first"),
    "mean": Case(lambda F, h, w, b: (h @ w + b).mean((0, 1)), [*TOKENS, (48,)], 0.1, "sum-first"),
    "one-hot": Case(
        lambda F, i, w: F.one_hot(i, 64).float() @ w,
        [Indices((4, 8), 64), (64, 48)],
        0.05,
        "one-hot-product",
    ),
    "diag": Case(
        lambda F, d, a: d.diag() @ a, [(64,), (64, 48)], 0.05, "one-hot-product", exports=False
    ),
    "diagonals on the right": Case(
        lambda F, d, a: a @ d.diag_embed(1),
        [(2, 63), (2, 48, 64)],
        0.05,
        "one-hot-product",
        exports=False,
    ),
    "left factor": Case(lambda F, a, b, c: a @ b + a @ c, SQUARES, 0.6, "common-factor"),
    "right factor": Case(lambda F, a, b, c: b @ a - c @ a / 3, SQUARES, 0.6, "common-factor"),
    "layers": Case(
        lambda F, x, a, b, c: F.linear(x, a, c) + x + 0.5 * (x @ b),
        [(4, 64, 32), (32, 32), (32, 32), (32,)],
        0.6,
        "common-factor",
    ),
    "linear attention": Case(
        lambda F, q, k, v: (q @ k.T * 0.3) @ v, [(128, 8)] * 3, 0.1, "reassociate-matmul"
    ),
    "heads": Case(
        lambda F, q, k, v: (q @ k.transpose(-1, -2) / 3) @ v, HEADS, 0.1, "reassociate-matmul"
    ),
    "normalized": Case(normalized_attention, HEADS, 0.1, "reassociate-matmul"),
}


def natively(function, data, **options):
    with Tape() as tape:
        inputs = list(map(Tensor, data))
        step = tape.freeze([function(Tensor, *inputs)], inputs=inputs, **options)
    return step.replay(data)[0].numpy()


def under_torch_compile(function, data, **options):
    torch.compiler.reset()
    with no_fallback():
        return compiled(function, options=options)(functional, *map(torch.tensor, data)).numpy()


def from_onnx(function, data, **options):
    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(functional, *inputs)

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Module(), tuple(map(torch.tensor, data)), "model.onnx", dynamo=False)
    model = zyxc.onnx.load("model.onnx")
    return natively(lambda _, *inputs: model(*inputs)[0], data, **options)


@pytest.fixture
def plans(monkeypatch, tmp_path):
    made, freeze = [], FrozenTape.__init__

    def noting(frozen, *arguments, **options):
        freeze(frozen, *arguments, **options)
        made.append(frozen._plan)

    monkeypatch.setattr(FrozenTape, "__init__", noting)
    monkeypatch.setenv("ZYXC_BACKEND", "c")
    monkeypatch.chdir(tmp_path)
    return made


def kernels_of(plan):
    return loads(plan.explanation, Explanation).kernels


def flop_of(plan):
    return sum(kernel.flop for kernel in kernels_of(plan))


@pytest.mark.parametrize(
    ("name", "run"),
    [
        pytest.param(
            name, run, marks=[] if name in ("rows", "sum") and run is natively else pytest.mark.slow
        )
        for name, case in (STRICT | FAST).items()
        for run in (natively, under_torch_compile, from_onnx)
        if case.exports or run is not from_onnx
    ],
)
def test_work_shrinks(name, run, plans):
    function, operands, share, rule, _ = (STRICT | FAST)[name]
    random = np.random.default_rng(0)
    data = [
        random.integers(x.limit, size=x.shape)
        if isinstance(x, Indices)
        else random.standard_normal(x, np.float32)
        for x in operands
    ]
    with torch.no_grad(), FlopCounterMode(display=False) as traced:
        expected = function(functional, *map(torch.tensor, data)).numpy()
    found = run(function, data, tune=0, math="fast" if name in FAST else "strict")
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())
    assert flop_of(plans[-1]) < share * traced.get_total_flops()
    if rule == "repeat-last":  # The FLOP total counts a repeated element once.
        sizes = re.findall(r"\d+×\d+×\d+", " ".join(x.description for x in kernels_of(plans[-1])))
        assert sizes in (["84×32×16"], ["16×32×84"])
    (note,) = (each for each in plans[-1].notes if each.startswith("Math:"))
    assert (rule in note) == (name in FAST)


@pytest.mark.slow
def test_the_last_token_moves_through_repeated_blocks(plans):
    def deep(F, x, *weights):
        for w in weights:
            x = x + (x.layer_norm((256,)) @ w).gelu()
        return x[-1]

    natively(deep, [np.zeros((256, 256), np.float32)] * 13, tune=0)
    assert flop_of(plans[-1]) < 12 * 2 * 256**3 / 100


def test_an_index_out_of_range_still_raises():
    h, ids = Tensor.ones(64, 64), Tensor([3, -1])
    with Tape() as tape:
        step = tape.freeze([(h @ h)[ids]], inputs=[ids], tune=0)
    assert "select-first" in step.explain()
    with pytest.raises(IndexError, match="index 64 is out of range"):
        step.replay([np.array([3, 64])])


def test_a_fast_rule_is_named_when_another_rule_rewrites_its_result(plans):
    data = [np.ones((128, 8), np.float32)] * 3
    natively(lambda F, q, k, v: ((q @ k.T * 3) @ v)[::2], data, tune=0, math="fast")
    assert "Math: fast, using reassociate-matmul." in plans[-1].notes
    assert flop_of(plans[-1]) < 2 * 8 * 8 * (128 + 128)
