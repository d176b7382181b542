"""Operands that a dtype cannot hold. zyxc's own ops widen for them, but PyTorch's do not."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from zyxc.errors import DTypeError
from zyxc.graph.dtypes import DType
from zyxc.graph.sizes.symbols import symbols_in
from zyxc.tensor.promotion import result_type, term_of
from zyxc.tensor.tensor import Tensor

# PyTorch checks the range of a scalar argument that has one of these names, each op in its own way.
_CHECKED = {"alpha", "exponent", "fill_value", "max", "max_val", "min", "min_val", "value"}


def require_in_range(name: str, value: Any, result: Any) -> None:
    """Raise unless the argument `name` fits the dtype of `result`, so that PyTorch runs the op."""
    if name not in _CHECKED or type(value) not in (int, float) or not math.isfinite(value):
        return
    if isinstance(result, torch.Tensor) and (dtype := result.dtype) is not torch.bool:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        if not limits.min <= value <= limits.max:
            raise DTypeError(f"{name}={value} does not fit in {dtype}; choose a wider dtype")


def narrowing(op: Callable[..., Tensor], *, scales: bool = False) -> Callable[..., Tensor]:
    """`op`, with both operands first cast to their joint dtype: as a U8, -1 is 255.

    An op that `scales` a half-precision tensor by a scalar keeps the scalar as it is.
    """

    def lowering(x: Any, other: Any, **options: Any) -> Tensor:
        dtype = result_type([term_of(op.__name__, each) for each in (x, other)])
        if not (scales and dtype.is_half and not getattr(other, "shape", ())):
            other = _cast(other, dtype)
        return op(_cast(x, dtype), other, **options)

    return lowering


def _cast(operand: Any, dtype: DType) -> Any:
    if isinstance(operand, Tensor):
        return operand if operand.dtype is dtype else operand.to(dtype)
    if symbols_in(operand) and (dtype.is_float or dtype is DType.I64):
        return operand
    if symbols_in(operand):
        return Tensor.full((), operand, DType.I64).to(dtype)
    with np.errstate(over="ignore"):
        return np.asarray(operand).astype(dtype.numpy).item()
