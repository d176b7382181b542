"""Comparing a function or a module under `backend="zyxc"` with eager PyTorch."""

import copy
import warnings
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from zyxc import ZyxcWarning
from zyxc.pytorch import backend


def compiled(function, **arguments):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | arguments)


@contextmanager
def no_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ZyxcWarning)
        yield


def outcome(function, inputs, parameters=()):
    """The results, and the gradients of a random weighting of them."""
    inputs = tree_map_only(torch.Tensor, _own_copy, inputs)
    torch.manual_seed(1)
    results = [each for each in tree_leaves(function(*inputs)) if isinstance(each, torch.Tensor)]
    targets = [each for each in results if each.requires_grad]
    leaves = [*tree_leaves(inputs), *parameters]
    sources = [each for each in leaves if getattr(each, "requires_grad", False)]
    if not targets:
        return results, []
    torch.manual_seed(2)
    weights = [torch.randn(each.shape, dtype=each.dtype) for each in targets]
    return results, torch.autograd.grad(targets, sources, weights, materialize_grads=True)


def _own_copy(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def assert_like_eager(function, *inputs, tolerance=1e-4, **arguments):
    """Results, gradients and buffers agree, and no op falls back."""
    is_module = isinstance(function, torch.nn.Module)
    twin = copy.deepcopy(function) if is_module else function
    states = [
        (f.parameters(), list(f.buffers())) if is_module else ((), []) for f in (function, twin)
    ]
    expected = outcome(function, inputs, states[0][0]), states[0][1]
    with no_fallback():
        found = outcome(compiled(twin, **arguments), inputs, states[1][0]), states[1][1]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
