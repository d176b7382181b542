"""Tensors made from a formula. None takes memory until something needs it stored."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import AnyDType, DType, Scalar, as_dtype
from zyxc.graph.node import Node, Shape, constant
from zyxc.graph.sizes.symbols import Real, Size, is_zero, maximum, most, symbols_in, value_of
from zyxc.tensor.axes import Ints, shape_of
from zyxc.tensor.handle import Handle
from zyxc.tensor.ops.conversion import placed
from zyxc.tensor.promotion import Operand, conformed, in_range, result_type, scalar_of, term_of

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def dtype_or(dtype: AnyDType | None, default: DType) -> DType:
    return default if dtype is None else as_dtype(dtype)


def device_like(tensor: Tensor, device: str | None) -> str | None:
    return device or tensor._node.device


def positions(shape: Shape, axis: int) -> Node:
    """Each element's position along `axis`, in the narrowest of I32 and I64 that holds it."""
    return build.iota(shape, axis, DType.I32 if most(shape[axis]) < 2**31 else DType.I64)


def full(
    size: Ints, fill_value: Operand, dtype: AnyDType | None = None, device: str | None = None
) -> Tensor:
    fill = term_of("full", fill_value)
    wanted = dtype_or(dtype, result_type([fill]))
    if not isinstance(fill, Node):
        in_range("full", fill, wanted)
    return placed(conformed(fill, shape_of("full", size), wanted), device)


def zeros(*size: Ints, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    return placed(constant(0, shape_of("zeros", size), dtype_or(dtype, DType.F32)), device)


def ones(*size: Ints, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    return placed(constant(1, shape_of("ones", size), dtype_or(dtype, DType.F32)), device)


def full_like(
    self: Tensor, fill_value: Operand, dtype: AnyDType | None = None, device: str | None = None
) -> Tensor:
    return new_full(self, self.shape, fill_value, dtype, device)


def zeros_like(self: Tensor, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    return full_like(self, 0, dtype, device)


def ones_like(self: Tensor, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    return full_like(self, 1, dtype, device)


def new_full(
    self: Tensor,
    size: Ints,
    fill_value: Operand,
    dtype: AnyDType | None = None,
    device: str | None = None,
) -> Tensor:
    return full(size, fill_value, dtype_or(dtype, self.dtype), device_like(self, device))


def new_zeros(
    self: Tensor, *size: Ints, dtype: AnyDType | None = None, device: str | None = None
) -> Tensor:
    return new_full(self, shape_of("new_zeros", size), 0, dtype, device)


def new_ones(
    self: Tensor, *size: Ints, dtype: AnyDType | None = None, device: str | None = None
) -> Tensor:
    return new_full(self, shape_of("new_ones", size), 1, dtype, device)


def new_tensor(
    self: Tensor, data: object, dtype: AnyDType | None = None, device: str | None = None
) -> Tensor:
    return Handle._tensor_class(data, dtype_or(dtype, self.dtype), device_like(self, device))


def eye(
    n: int, m: int | None = None, dtype: AnyDType | None = None, device: str | None = None
) -> Tensor:
    shape = shape_of("eye", (n, n if m is None else m))
    on_diagonal = positions(shape, 0).equals(positions(shape, 1))
    return placed(build.cast(on_diagonal, dtype_or(dtype, DType.F32)), device)


def arange(
    start: Scalar = 0,
    end: Scalar | None = None,
    step: Scalar = 1,
    dtype: AnyDType | None = None,
    device: str | None = None,
) -> Tensor:
    """For an integer `dtype`, `start` and `step` are truncated first, and for I64 `end` too."""
    given = (0, start, step) if end is None else (start, end, step)
    start, end, step = bounds = [scalar_of("arange", value) for value in given]
    is_whole = not any(isinstance(value, float | Real) for value in bounds)
    is_finite = all(math.isfinite(value_of(each)) for each in bounds)
    if not is_finite or is_zero(step) or (end < start if step > 0 else end > start):
        raise ShapeError(
            f"arange cannot go from {start} to {end} in steps of {step}; "
            "give finite bounds and a step that leads from one to the other"
        )
    wanted = dtype_or(dtype, DType.I64 if is_whole else DType.F32)
    count: Any = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    if wanted.is_integer and not is_whole:
        if not int(step):
            raise ShapeError(
                f"arange cannot count in {wanted} in steps of {step}; "
                "give a whole step, or count in floats and cast the result"
            )
        start, step = int(start), int(step)
        if wanted is DType.I64:
            count = len(range(start, int(end), step))
    if most(count):
        in_range("arange", start, wanted)
        in_range("arange", start + (count - 1) * step, wanted)
    has_fractions = any(isinstance(each, Real) or each % 1 for each in (start, step))
    is_large = any(
        abs(most(x) if isinstance(x, Size) else value_of(x)) >= 2**31 for x in (start, end)
    )
    if has_fractions or (wanted.is_float and is_large):
        exact = DType.F64
    else:
        exact = wanted if wanted.is_integer else DType.I32
    values = build.iota((count,), 0, exact)
    values = values if _is_constant(step, 1) else values * step
    return placed(build.cast(values if _is_constant(start, 0) else values + start, wanted), device)


def _is_constant(value: Scalar, wanted: int) -> bool:
    return not symbols_in(value) and value == wanted


def linspace(
    start: Scalar, end: Scalar, steps: int, dtype: AnyDType | None = None, device: str | None = None
) -> Tensor:
    start, end = scalar_of("linspace", start), scalar_of("linspace", end)
    (count,) = shape = shape_of("linspace", steps)
    wanted = dtype_or(dtype, DType.F32)
    in_range("linspace", start, wanted)
    in_range("linspace", end, wanted)
    if wanted.is_integer:
        start, end = int(start), int(end)
    step = (end - start) / maximum(1, count - 1)
    at = build.iota(shape, 0, DType.F64)
    # Each half counts from its own end, so that both ends are exact.
    values = build.where(at < count / 2, at * step + start, (at - (count - 1)) * step + end)
    return placed(build.cast(values, wanted), device)
