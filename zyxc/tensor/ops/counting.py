"""Binary search, bucketing, histograms and unique values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import constant
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import most
from zyxc.tensor.axes import require_rank, shape_of
from zyxc.tensor.handle import Handle, node_of, wrap
from zyxc.tensor.ops.indexing import valid_indices
from zyxc.tensor.ops.logic import is_nan
from zyxc.tensor.promotion import Operand, array_node, conformed, result_type, term_of

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def searchsorted(self: Tensor, values: Operand, *, right: bool = False) -> Tensor:
    """Where each value would go along the last axis, which is sorted, to keep it so."""
    require_rank("searchsorted", self.shape, 1)
    edges, given = node_of(self), term_of("searchsorted", values)
    dtype, shape, size = result_type([edges, given]), getattr(given, "shape", ()), self.shape[-1]
    if self.ndim > 1 and shape[:-1] != self.shape[:-1]:
        raise ShapeError(
            f"searchsorted got values {shape} for sequences {self.shape}; "
            "make all sizes but the last equal, or give one sequence"
        )
    sought, edges = conformed(given, shape, dtype), build.cast(edges, dtype)
    if self.ndim == 1:
        sought = build.reshape(sought, (sought.size,))
    # A binary search, with every value taking the same number of steps.
    found, last = constant(0, sought.shape, DType.I64), self.ndim - 1
    for bit in reversed(range(most(size).bit_length())):
        further = found + (1 << bit)
        edge = build.gather(edges, further.apply(Op.MIN, size) - 1, last)
        is_past = (edge <= sought if right else edge < sought) | is_nan(sought)
        found = build.where(is_past & (further <= size), further, found)
    return wrap(build.reshape(found, shape))


def bucketize(self: Tensor, boundaries: Tensor, *, right: bool = False) -> Tensor:
    edges = array_node("bucketize", boundaries)
    if len(edges.shape) != 1:
        raise ShapeError(f"bucketize needs a vector of boundaries, got {edges.shape}; flatten it")
    return searchsorted(wrap(edges), self, right=right)


def bincount(self: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """The largest value fixes the shape, so it is read at once."""
    amounts = None if weights is None else array_node("bincount", weights)
    if self.ndim != 1 or (amounts and amounts.shape != self.shape):
        raise ShapeError(
            f"bincount got values {self.shape} and weights {amounts and amounts.shape}; "
            "give a vector, and a weight for each element or none"
        )
    needed = int(self.max()) + 1 if self.numel() else 0
    size = max(needed, *shape_of("bincount", minlength))
    bins = valid_indices("bincount", self, size)
    if amounts is None:
        amounts = constant(1, self.shape, DType.I64)
    elif amounts.dtype is not DType.F32:
        amounts = build.cast(amounts, DType.F64)
    return wrap(build.scatter(constant(0, (size,), amounts.dtype), bins, amounts, 0, Op.ADD))


def unique(self: Tensor, *, return_inverse: bool = False, return_counts: bool = False) -> Any:
    """The distinct values, ascending. Their count is read at once."""
    values = self.to(self.dtype.accumulator).numpy()
    distinct, inverse, counts = np.unique(
        values.ravel(), return_inverse=True, return_counts=True, equal_nan=False
    )
    wanted = [(distinct, self.dtype)]
    if return_inverse:
        wanted.append((inverse.reshape(self.shape), DType.I64))
    if return_counts:
        wanted.append((counts, DType.I64))
    results = tuple(Handle._tensor_class(*part, self._node.device) for part in wanted)
    return results if len(results) > 1 else results[0]
