"""Tensors made from numbers alone. Each lowering is given the dtype of its result."""

from collections.abc import Sequence

from zyxc.graph.dtypes import DType, Scalar
from zyxc.pytorch.ops.table import aten, lowers, prims
from zyxc.tensor.tensor import Tensor

lowers(aten.full)(Tensor.full)
lowers(aten.full_like)(Tensor.full_like)
lowers(aten.arange)(Tensor.arange)
lowers(aten.eye)(Tensor.eye)


@lowers(aten.scalar_tensor)
def _scalar(value: Scalar, dtype: DType) -> Tensor:
    return Tensor.full((), value, dtype)


@lowers(prims.iota)
def _iota(length: int, *, start: int, step: int, dtype: DType, requires_grad: bool) -> Tensor:
    return Tensor.arange(start, start + length * step, step, dtype)


@lowers(aten._efficientzerotensor)
def _zeros(shape: Sequence[int], dtype: DType) -> Tensor:
    return Tensor.zeros(tuple(shape), dtype=dtype)
