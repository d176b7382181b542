"""Random ops give eager PyTorch's values for a seed, and the backward pass sees the same ones."""

import pytest
import torch
from torch._functorch import config as functorch_config
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.pytorch.harness import assert_like_eager, compiled, outcome
from zyxc.pytorch.random import bernoulli

_LAYOUTS = {
    "row-major": lambda x: x,
    "transposed": lambda x: x.mT,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "with-gaps": lambda x: x.transpose(1, 3)[:, ::2],
}


def _seeded(function, *inputs):
    """The results, and the next draw, which shows how far the generator has come."""
    torch.manual_seed(0)
    return function(*inputs), torch.rand(2)


def test_dropout_of_a_transposed_matrix():
    def function(x):
        return functional.dropout(x, 0.5)

    x = torch.ones(2, 3).T
    torch.testing.assert_close(_seeded(compiled(function), x), _seeded(function, x))


@pytest.mark.parametrize("layout", _LAYOUTS)
def test_every_draw_in_any_layout(layout):
    def function(base):
        def fresh():
            return _LAYOUTS[layout](base * 1)

        return (
            functional.dropout(fresh(), 0.3),
            functional.dropout(fresh(), 0.3, inplace=True),
            functional.dropout(fresh(), 1.0),
            functional.dropout(fresh().roll(1, 2), 0.3),
            functional.dropout2d(fresh(), 0.5),
            functional.alpha_dropout(fresh(), 0.3, training=True),
            functional.gumbel_softmax(fresh()),
            fresh().bernoulli_(0.4),
            fresh().bernoulli_(fresh()),
            fresh().bernoulli(),
            torch.bernoulli(fresh(), 0.4),
            fresh().normal_(1, 2),
            fresh().uniform_(),
            fresh().exponential_(),
            fresh().cauchy_(),
            fresh().geometric_(0.2),
            fresh().log_normal_(),
            torch.rand_like(fresh()),
            torch.randn_like(fresh()),
            torch.randint_like(fresh(), 9),
            torch.normal(fresh(), 2.0),
            torch.poisson(fresh()),
        )

    x = torch.rand(2, 3, 4, 5)
    with pytest.warns(UserWarning, match="aten.poisson"):
        found = _seeded(compiled(function), x)
    torch.testing.assert_close(found, _seeded(function, x), rtol=1e-4, atol=1e-5)


def test_dropout_of_transposed_tensors_whose_sizes_vary():
    def function(x):
        return functional.dropout(x.mT.exp(), 0.5).sin()

    run = compiled(function, dynamic=True)
    for shape in (3, 4), (5, 2):
        inputs = [torch.randn(shape, requires_grad=True)]
        torch.testing.assert_close(outcome(run, inputs), outcome(function, inputs))


@pytest.mark.parametrize("budget", [0.0, 0.2, 0.5])
def test_a_memory_budget_keeps_the_draws(budget):
    def block(x, w):
        return functional.dropout((x @ w).T.tanh(), 0.5).T * torch.empty_like(x).normal_()

    def function(x, w):
        x = checkpoint(block, block(x, w) * torch.rand(8), w, use_reentrant=False)
        return checkpoint(block, x, w, use_reentrant=False) @ w

    x, w = torch.randn(16, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    with functorch_config.patch(activation_memory_budget=budget):
        assert_like_eager(function, x, w, tolerance=1e-3)


@pytest.mark.parametrize("p", [0.0, 0.1, 0.9, 1.0])
@pytest.mark.parametrize("words_before", [0, 1, 623, 624])
def test_a_large_mask_has_pytorchs_values_and_leaves_its_generator_alike(p, words_before):
    if not bernoulli._kernel():
        pytest.skip("this PyTorch draws masks in another way")
    outcomes = []
    for draw in (bernoulli.bernoulli_, torch.Tensor.bernoulli_):
        torch.manual_seed(5)
        torch.rand(words_before)
        mask = draw(torch.empty(3, 7001, dtype=torch.bool), p)
        outcomes.append((mask, torch.get_rng_state(), torch.randn(3)))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_dropout_of_a_large_tensor_draws_its_mask_in_c(monkeypatch):
    masks, draw = [], bernoulli._draw
    is_available = bool(bernoulli._kernel())
    monkeypatch.setattr(bernoulli, "_draw", lambda *x: masks.append(x[1]) or draw(*x))
    assert_like_eager(lambda x: torch.dropout(x, 0.3, True), torch.randn(150, 150))
    assert len(masks) == is_available
