"""Reductions, scans, sorting and products."""

from collections.abc import Callable, Sequence
from typing import Any

from zyxc.graph.dtypes import DType, Scalar
from zyxc.pytorch.ops.table import as_methods, aten, lowers, widened
from zyxc.tensor.tensor import Tensor

as_methods("""
    sum mean prod amax amin argmax argmin logsumexp
    cumsum cumprod cummax cummin logcumsumexp sort topk kthvalue
    mm bmm mv dot addmm
""")

lowers(aten.max.default)(Tensor.max)
lowers(aten.min.default)(Tensor.min)
lowers(aten.median)(Tensor.median)


@lowers(aten.max.dim)
def _max(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return x.amax(dim, keepdim), x.argmax(dim, keepdim)


@lowers(aten.min.dim)
def _min(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)


def _logical(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, *options: Any) -> Tensor:
        return reduction(x, *options).to(DType.U8 if x.dtype is DType.U8 else DType.Bool)

    return lowering


lowers(aten.any)(_logical(Tensor.any))
lowers(aten.all)(_logical(Tensor.all))


@lowers(aten.var.correction)
def _var(x: Tensor, dim: Sequence[int] | None, *, correction: Any, keepdim: bool) -> Tensor:
    return x.var(dim, keepdim=keepdim, correction=correction)


@lowers(aten.var_mean.correction)
def _var_mean(
    x: Tensor, dim: Sequence[int] | None, *, correction: Any, keepdim: bool
) -> tuple[Tensor, Tensor]:
    return _var(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@lowers(aten.linalg_vector_norm)
def _vector_norm(
    x: Tensor, order: Scalar, dim: Sequence[int] | None, keepdim: bool, *, dtype: DType
) -> Tensor:
    return widened(x.to(dtype)).norm(order, dim, keepdim)
