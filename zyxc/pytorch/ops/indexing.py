"""Reading and writing by index, and embeddings."""

from collections.abc import Sequence
from typing import Any

from zyxc.graph.dtypes import DType, Scalar
from zyxc.pytorch.ops.table import as_methods, aten, lowers, pulled_back
from zyxc.tensor.tensor import Tensor

as_methods("take index_select index_add index_copy index_fill scatter_add scatter_reduce")

lowers(aten.scatter.src, aten.scatter.value)(Tensor.scatter)

_MASKS = DType.Bool, DType.U8


@lowers(aten.gather)
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    return x.gather(dim, index)


def _subscript(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in _MASKS for index in indices):
        raise NotImplementedError("the elements that a mask selects are not known in advance")
    # A scalar in a subscript would count as an integer, but these ops broadcast it like any index.
    if any(index is not None and index.ndim for index in indices):
        indices = [None if i is None else i.reshape(i.shape or (1,)) for i in indices]
    return tuple(slice(None) if index is None else index for index in indices)


@lowers(aten.index.Tensor, aten._unsafe_index)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_subscript(indices)]


@lowers(aten.index_put, aten._unsafe_index_put)
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    (axis, index), *others = (each for each in enumerate(indices) if each[1] is not None)
    assert index is not None
    if others or index.dtype not in _MASKS or values.numel() != 1:
        return x.index_put(_subscript(indices), values, accumulate)
    mask = index.bool().reshape(*index.shape, *[1] * (x.ndim - axis - index.ndim))
    value = values.reshape(()).to(x.dtype)
    return Tensor.where(mask, x + value if accumulate else value, x)


@lowers(aten.put)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@lowers(aten.masked_scatter)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = Tensor.where(mask, x, x).shape
    flags = mask.expand(shape).flatten()
    taken = source.flatten()[Tensor.where(flags, flags.cumsum(0) - 1, 0)]
    return Tensor.where(mask, taken.reshape(shape), x)


@lowers(aten.masked_scatter_backward)
def _masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    source = gradient.new_zeros(shape)
    return pulled_back(gradient, lambda s: _masked_scatter(gradient, mask, s), source)[0]


@lowers(aten.searchsorted.Tensor)
def _searchsorted(
    boundaries: Tensor, x: Tensor, *, out_int32: bool, right: bool, side: str, sorter: Tensor | None
) -> Tensor:
    boundaries = boundaries if sorter is None else boundaries.gather(-1, sorter)
    places = boundaries.searchsorted(x, right=right or side == "right")
    return places.to(DType.I32 if out_int32 else DType.I64)


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(x: Tensor | Scalar, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return Tensor(x).bucketize(boundaries, right=right).to(DType.I32 if out_int32 else DType.I64)


@lowers(aten.embedding)
def _embedding(table: Tensor, ids: Tensor, *about_gradients: Any) -> Tensor:
    return ids.embedding(table)


@lowers(aten.embedding_dense_backward)
def _embedding_backward(
    gradient: Tensor, ids: Tensor, rows: int, padding: int, scale_by_frequency: bool
) -> Tensor:
    if scale_by_frequency:
        counts = ids.new_zeros(rows).index_put((ids,), 1, accumulate=True)
        gradient = gradient / counts[ids].unsqueeze(-1)
    table = gradient.new_zeros(rows, gradient.shape[-1])
    skipped = None if padding < 0 else padding
    return pulled_back(gradient, lambda table: ids.embedding(table, skipped), table)[0]
