"""Reductions and scans."""

import math
from collections.abc import Callable
from typing import TypeAlias

from zyxc.graph.dtypes import DType
from zyxc.onnx.ops.axes import normalized
from zyxc.onnx.table import op
from zyxc.tensor.tensor import Tensor

_Reduction: TypeAlias = Callable[[Tensor, list[int]], Tensor]


def _real(x: Tensor) -> Tensor:
    return x.to(x.dtype.accumulator if x.dtype.is_float else DType.F64)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.dtype.is_float:
        return x.mean(axes)
    return x.sum(axes).div(math.prod(x.shape[axis] for axis in axes) or 1, rounding_mode="trunc")


def _extreme(x: Tensor, axes: list[int], *, is_largest: bool) -> Tensor:
    if all(x.shape[axis] for axis in axes):
        return x.amax(axes) if is_largest else x.amin(axes)
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    lowest, highest = x.dtype.bounds
    return Tensor.full(kept, lowest if is_largest else highest, x.dtype)


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": lambda x, axes: x.abs().sum(axes),
    "ReduceL2": lambda x, axes: _real(x).norm(2, axes),
    "ReduceLogSum": lambda x, axes: _real(x).sum(axes).log(),
    "ReduceLogSumExp": lambda x, axes: _real(x).logsumexp(axes),
    "ReduceMax": lambda x, axes: _extreme(x, axes, is_largest=True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: _extreme(x, axes, is_largest=False),
    "ReduceProd": Tensor.prod,
    "ReduceSum": Tensor.sum,
    "ReduceSumSquare": lambda x, axes: x.to(x.dtype.accumulator).square().sum(axes),
}


def _enter_reduction(name: str, function: _Reduction) -> None:
    @op(name)
    def reduce(
        x: Tensor,
        axes: list[int] | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        axes = normalized(axes or ([] if noop_with_empty_axes else None), x.ndim)
        # Over no axes, an op still does the rest of its work, such as squaring.
        result = function(x, sorted({*axes})) if axes else function(x.unsqueeze(0), [0])
        if keepdims:
            result = result.reshape([1 if at in axes else n for at, n in enumerate(x.shape)])
        return result.to(x.dtype)


def _enter_position(name: str, function: Callable[[Tensor, int, bool], Tensor]) -> None:
    @op(name)
    def position(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        found = function(x.flip(axis) if select_last_index else x, axis, bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found


def _enter_scan(name: str, function: Callable[[Tensor, int], Tensor], start: int) -> None:
    @op(name)
    def scan(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        terms = (x.flip(axis) if reverse else x).movedim(axis, -1)
        if exclusive:
            terms = terms.pad((1, 0), value=start)[..., :-1]
        result = function(terms, -1).to(x.dtype).movedim(-1, axis)
        return result.flip(axis) if reverse else result


for _name in _REDUCTIONS:
    _enter_reduction(_name, _REDUCTIONS[_name])
_enter_position("ArgMax", Tensor.argmax)
_enter_position("ArgMin", Tensor.argmin)
_enter_scan("CumSum", Tensor.cumsum, start=0)
_enter_scan("CumProd", Tensor.cumprod, start=1)


@op("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return x.logcumsumexp(axis)
