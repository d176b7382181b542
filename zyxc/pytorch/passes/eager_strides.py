"""Giving each traced result the strides that it has in eager PyTorch.

Tracing predicts strides by meta kernels and decompositions, which some real kernels contradict.
Strides decide what `view` accepts, what `reshape` shares and where each random number lands. So
the real kernel is asked, on zeros, and a result that it lays out otherwise gets a copy. Within a
plan that copy costs nothing.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from zyxc.kernel.ir.index import strides_of
from zyxc.pytorch.nodes import hinted, hinted_strides, shape_of
from zyxc.pytorch.ops.table import prims
from zyxc.pytorch.random import draws
from zyxc.tensor.strides import dense_strides, span_of, stride_order

# A larger tensor may fit in memory only because a plan never stores it.
_LARGEST_BYTES = 2**30
_CALLS_REMEMBERED = 1024

# The ops within a decomposition have no counterpart in eager PyTorch.
_is_nested = contextvars.ContextVar("is_nested", default=False)


class _TensorType(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: torch.Tensor) -> "_TensorType":
        return cls(shape_of(x), hinted_strides(x), x.dtype)

    def is_row_major(self) -> bool:
        return self.strides == tuple(strides_of(self.shape))

    def zeros(self) -> torch.Tensor:
        memory = torch.zeros(span_of(self.shape, self.strides), dtype=self.dtype, device="cpu")
        return memory.as_strided(self.shape, self.strides)


def corrected(op: Any, decomposition: Callable[..., Any] | None) -> Callable[..., Any]:
    """A decomposition of `op` with eager's strides. Given none, `op` stays whole."""

    def trace(*arguments: Any, **options: Any) -> Any:
        if _is_nested.get():
            return decomposition(*arguments, **options) if decomposition else NotImplemented
        token = _is_nested.set(True)
        try:
            return _laid_out(op(*arguments, **options), op, arguments, options)
        finally:
            _is_nested.reset(token)

    return trace


def _laid_out(result: Any, op: Any, arguments: Any, options: Any) -> Any:
    if op in draws.IN_PLACE:
        return draws.like_target(result, arguments[0])
    operands, call = tree_flatten((arguments, options))
    results, structure = tree_flatten(result)
    tensors = [each for each in (*operands, *results) if isinstance(each, torch.Tensor)]
    if not all(map(_can_make, tensors)) or all(_TensorType.of(x).is_row_major() for x in tensors):
        return result
    described = (_TensorType.of(x) if isinstance(x, torch.Tensor) else hinted(x) for x in operands)
    for at, real in _real_results(op, call, *described).items():
        if not isinstance(traced := results[at], torch.Tensor):
            continue
        found, order = _TensorType.of(traced), stride_order(real.shape, real.strides)
        if found.shape == real.shape and order != stride_order(found.shape, found.strides):
            results[at] = prims.copy_strided(traced, dense_strides(traced.shape, order))
    return tree_unflatten(results, structure)


def _can_make(x: torch.Tensor) -> bool:
    if x.device.type != "cpu" or x.layout is not torch.strided:
        return False
    shape, strides, dtype = _TensorType.of(x)
    return bool(0 < span_of(shape, strides) * dtype.itemsize <= _LARGEST_BYTES)


@functools.lru_cache(_CALLS_REMEMBERED, typed=True)
def _real_results(op: Any, call: Any, *operands: Any) -> dict[int, _TensorType]:
    """The tensors that the real kernel returns, by position."""
    with _disable_current_modes(), no_python_dispatcher():
        made = [each.zeros() if isinstance(each, _TensorType) else each for each in operands]
        arguments, options = tree_unflatten(made, call)
        try:
            results = tree_leaves(op(*arguments, **options))
        except (RuntimeError, IndexError):  # Such as a division by zero. The prediction stands.
            return {}
    return {at: _TensorType.of(x) for at, x in enumerate(results) if isinstance(x, torch.Tensor)}
