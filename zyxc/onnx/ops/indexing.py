"""Reading and writing by index. Negative indices count from the end, and all are checked."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np

from zyxc.graph.dtypes import DType
from zyxc.onnx.ops.axes import along, normalized
from zyxc.onnx.table import op
from zyxc.onnx.values import Sizes, Value, as_tensor
from zyxc.tensor.handle import wrap
from zyxc.tensor.ops.indexing import valid_indices
from zyxc.tensor.tensor import Tensor

_Combination: TypeAlias = Literal["none", "add", "max", "min", "mean"]


def _general(indices: Value) -> Any:
    """NumPy would fix the sizes that vary."""
    return as_tensor(indices) if isinstance(indices, Sizes) else indices


def _from_start(indices: Value, size: int) -> Tensor:
    return wrap(valid_indices("indexing", _general(indices), size, from_end=True))


@op("Gather")
def gather(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    (axis,) = normalized([axis], x.ndim)
    return x[(*[slice(None)] * axis, _general(indices))]


@op("GatherElements")
def gather_elements(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


def _rows(x: Tensor, indices: Tensor, batch_rank: int) -> tuple[Tensor, Tensor]:
    """`x` with the axes that `indices` address merged, and the row that each index tuple means."""
    end = batch_rank + indices.shape[-1]
    batch = x.shape[:batch_rank]
    inner = [1] * (indices.ndim - 1 - batch_rank)
    rows = Tensor.arange(math.prod(batch)).reshape((*batch, *inner)).expand(indices.shape[:-1])
    for size, column in zip(x.shape[batch_rank:end], indices.unbind(-1), strict=True):
        rows = rows * size + _from_start(column, size).to(DType.I64)
    return x.reshape(math.prod(x.shape[:end]), *x.shape[end:]), rows


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    table, rows = _rows(x, indices, batch_dims)
    return table[rows]


def _written(x: Tensor, axis: int, indices: Tensor, updates: Tensor, how: _Combination) -> Tensor:
    if how == "none":
        return x.scatter(axis, indices, updates)
    if how == "add":
        return x.scatter_add(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, how if how == "mean" else f"a{how}")


@op("Scatter")
@op("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Value, updates: Tensor, *, axis: int = 0, reduction: _Combination = "none"
) -> Tensor:
    return _written(x, axis, _from_start(indices, x.shape[axis]), updates, reduction)


@op("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: _Combination = "none"
) -> Tensor:
    table, rows = _rows(x, indices, 0)
    slabs = updates.reshape(rows.numel(), *table.shape[1:])
    targets = rows.reshape(rows.numel(), *[1] * (table.ndim - 1)).expand(slabs.shape)
    return _written(table, 0, targets, slabs, reduction).reshape(x.shape)


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    places = along(Tensor.arange(update.shape[axis]), axis, cache.ndim)
    if starts is not None:
        places = places + along(starts, 0, cache.ndim)
    if mode == "circular":
        places = places % cache.shape[axis]
    return cache.scatter(axis, places.expand(update.shape), update)


@op("OneHot")
def one_hot(indices: Value, depth: int, values: Value, *, axis: int = -1) -> Tensor:
    """An index out of range gives a row that is all off."""
    chosen = as_tensor(indices).to(DType.I64).unsqueeze(axis)
    chosen = Tensor.where(chosen < 0, chosen + depth, chosen)
    is_hot = chosen.eq(along(Tensor.arange(depth), axis, chosen.ndim))
    given = as_tensor(values)
    # A product with it is a gather only if the rest is known to be zero.
    is_plain = isinstance(values, np.ndarray) and not values[:1].view(np.uint8).any()
    return Tensor.where(
        is_hot, given[1], Tensor.zeros((), dtype=given.dtype) if is_plain else given[0]
    )
