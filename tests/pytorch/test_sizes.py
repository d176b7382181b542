"""Sizes that PyTorch traces as symbols: one plan serves them up to a bound."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.pytorch.harness import compiled, no_fallback, outcome
from zyxc import FrozenTape, ZyxcWarning
from zyxc.plan import varying
from zyxc.pytorch import segment
from zyxc.pytorch.ops.table import LOWERINGS, aten


def _assert_like_eager(function, run, shapes):
    parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
    for shape in shapes:
        inputs = [torch.randn(shape, requires_grad=True)]
        with no_fallback():
            found = outcome(run, inputs, parameters)
        expected = outcome(function, inputs, parameters)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        assert [each.stride() for each in found[0]] == [each.stride() for each in expected[0]]


class _Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(2, 4, 3, stride=2), nn.BatchNorm1d(4)

    def forward(self, x):
        y = functional.dropout(self.norm(self.convolution(x)), 0.25)
        y = functional.dropout(y.flatten(1) + torch.arange(y[0].numel()), 0.5)
        return y[:, 1:] / y.shape[1] ** 0.5


@pytest.mark.parametrize(("dynamic", "count"), [(None, 4), (True, 4), (False, 8)])
def test_shapes_after_the_first_share_a_forward_and_a_backward_plan(dynamic, count, plans):
    model, shapes = _Varied(), [(6, 2, 9), (5, 2, 12), (4, 2, 7), (6, 2, 15), (5, 2, 12)]
    _assert_like_eager(model, compiled(model, dynamic=dynamic), shapes)
    assert len(plans) == count


def _written(x):
    y = x.clone()
    y[:, 1:-1] = x[:, 2:] * 2
    y[:, -1] = x[:, 0]
    return y


_FUNCTIONS = {
    "sizes as numbers": lambda x: x * x.shape[1] + torch.arange(x.shape[1])[:, None] / x.numel(),
    "transposed": lambda x: (x.transpose(0, 1) * 2, x[:, -1].exp()),
    "written": _written,
    "halved": lambda x: x[:, : x.shape[1] // 2].cumsum(1),
    "resized": lambda x: functional.interpolate(x.mT, scale_factor=2),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "loss": lambda x: functional.cross_entropy(x.flatten(0, 1), x.argmin(2).flatten()),
}


@pytest.mark.parametrize("name", _FUNCTIONS)
def test_a_length_stays_symbolic(name, plans):
    function = _FUNCTIONS[name]
    _assert_like_eager(function, compiled(function), [(3, n, 4) for n in (8, 9, 13, 6)])
    assert len(plans) == 4


def test_a_last_partial_batch_costs_one_plan(plans):
    function = compiled(lambda x: x.sum(0))
    for batch in (100, 100, 7, 100, 100, 33):
        assert function(torch.ones(batch, 2)).tolist() == [batch] * 2
    assert len(plans) == 2


def test_a_size_that_keeps_growing_takes_few_plans(plans):
    function = compiled(lambda x: x + 1, dynamic=True)
    for size in range(2, 300):
        assert function(torch.zeros(size)).sum() == size
    assert len(plans) <= 5


def test_an_integer_that_serves_as_a_size_or_a_subscript(plans):
    def function(x, count):
        return x[:count].sum() + torch.ones(count).sum() * x[count]

    run, x = compiled(function), torch.arange(12.0)
    for count in (5, 3, 9, 2, 11, 7):
        assert run(x, count) == function(x, count)
    assert len(plans) == 3  # PyTorch's graph for the first does not show its value.


def test_an_op_that_needs_a_size_s_value_gets_exact_plans_and_is_named(monkeypatch):
    def function(x):
        return x.sin()

    monkeypatch.setitem(LOWERINGS, aten.sin, lambda x: x.reshape(int(x.shape[0])).sin())
    run = compiled(function, dynamic=True)
    with pytest.warns(ZyxcWarning, match=r"aten.sin.*test_sizes.py:\d+ needs a size") as caught:
        for size in range(3, 20):
            torch.testing.assert_close(run(x := torch.randn(size)), function(x))
    assert sum(each.category is ZyxcWarning for each in caught) == 1


def _feed_forward():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.LayerNorm(8))


def test_saved_tensors_stay_in_their_padded_buffers(native, monkeypatch):
    model, cropped, copy_of = _feed_forward(), [], varying.copied
    run = compiled(model)
    _assert_like_eager(model, run, [(3, 9, 8), (3, 6, 8)])
    monkeypatch.setattr(varying, "copied", lambda *x: cropped.append(x[0].size) or copy_of(*x))
    _assert_like_eager(model, run, [(3, 11, 8)])
    assert cropped == [3 * 11 * 8] * 2  # the result, and the input's gradient
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        _assert_like_eager(model, run, [(3, 7, 8)])


def test_a_backward_pass_after_the_bound_has_grown(native):
    model = _feed_forward()
    inputs = [torch.randn(2, length, 8) for length in (5, 7, 40)]
    found, expected = (
        torch.autograd.grad(sum(run(x).sin().mean() for x in inputs), list(model.parameters()))
        for run in (compiled(model), model)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_growing_cache_and_new_prompts_need_no_plan_and_follow_the_weights(native, plans):
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, **sizes)).eval()
    twin = copy.deepcopy(model)
    twin.forward = compiled(twin.forward)
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    for length in (6, 9, 3, 14):
        prompt = torch.randint(1, 50, (1, length))
        with no_fallback():
            found, expected = (each.generate(prompt, **options).logits for each in (twin, model))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        for each in (twin, model):
            each.transformer.h[0].mlp.c_fc.weight.data.mul_(2)
    assert len(plans) == 4  # for the prompt and for a token, each exact and then general


@torch.no_grad()
def test_a_weight_at_an_odd_address_is_read_in_place(native, monkeypatch):
    memory, seen, replay = np.zeros(1 + 4 * 32 * 48, np.uint8), [], FrozenTape.replay
    weight = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(32, 48).normal_()
    weight = nn.Parameter(weight)
    monkeypatch.setattr(FrozenTape, "replay", lambda *x: seen.extend(x[1]) or replay(*x))
    x = torch.randn(5, 32)
    torch.testing.assert_close(compiled(lambda x, w: x @ w)(x, weight), x @ weight)
    assert seen[1]._node.value.ctypes.data == weight.data_ptr()


def test_a_plan_is_searched_once_it_has_run_for_long_enough(monkeypatch):
    budgets, freeze = [], FrozenTape.__init__
    monkeypatch.delenv("ZYXC_TUNE")
    monkeypatch.setattr(
        FrozenTape,
        "__init__",
        lambda *x, **more: budgets.append(more["tune"]) or freeze(*x, **more),
    )
    function = compiled(lambda x: x + 1)
    for seconds, expected in ((1e9, [0]), (0, [0, None])):
        monkeypatch.setattr(segment, "_SECONDS_BEFORE_SEARCH", seconds)
        assert [function(torch.ones(1)).item() for _ in range(3)] == [2] * 3
        assert budgets == expected
