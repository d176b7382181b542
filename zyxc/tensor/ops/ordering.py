"""Scans, differences and sorting along an axis."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import AnyDType, DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import is_zero, maximum, minimum, most
from zyxc.tensor.axes import AxisError, along, axis_of, integer, require_rank, without
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.ops.creation import positions
from zyxc.tensor.ops.joining import cat
from zyxc.tensor.ops.logic import is_nan
from zyxc.tensor.ops.mathematics import log_of_sum
from zyxc.tensor.ops.reductions import summands
from zyxc.tensor.promotion import fractional

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


class Chosen(NamedTuple):
    """Elements, and their positions along the axis that they were chosen from."""

    values: Tensor
    indices: Tensor


def _chosen(values: Node, indices: Node, shape: Shape) -> Chosen:
    indices = build.cast(indices, DType.I64)
    return Chosen(wrap(build.reshape(values, shape)), wrap(build.reshape(indices, shape)))


def _running(name: str, combine: Op, self: Tensor, dim: int, dtype: AnyDType | None) -> Tensor:
    x, wanted = summands(self, dtype)
    x, axis = along(name, build.cast(x, x.dtype.accumulator), dim)
    return wrap(build.reshape(build.cast(build.scan(x, combine, axis), wanted), self.shape))


def cumsum(self: Tensor, dim: int, *, dtype: AnyDType | None = None) -> Tensor:
    return _running("cumsum", Op.ADD, self, dim, dtype)


def cumprod(self: Tensor, dim: int, *, dtype: AnyDType | None = None) -> Tensor:
    return _running("cumprod", Op.MUL, self, dim, dtype)


def _running_extreme(name: str, combine: Op, self: Tensor, dim: int) -> Chosen:
    x, axis = along(name, node_of(self), dim)
    running = build.scan(x, combine, axis)
    leaders = build.where(x.equals(running) | is_nan(x), positions(x.shape, axis), 0)
    return _chosen(running, build.scan(leaders, Op.MAX, axis), self.shape)


def cummax(self: Tensor, dim: int) -> Chosen:
    return _running_extreme("cummax", Op.MAX, self, dim)


def cummin(self: Tensor, dim: int) -> Chosen:
    return _running_extreme("cummin", Op.MIN, self, dim)


def logcumsumexp(self: Tensor, dim: int) -> Tensor:
    x, dtype = fractional(self)
    x, axis = along("logcumsumexp", x, dim)
    # No one shift suits every prefix, so this scans by doubling instead of summing exponentials.
    size, reach = x.shape[axis], 1
    while reach < most(size):
        done = minimum(reach, size)
        earlier, later = (build.narrow(x, axis, start, size - done) for start in (0, done))
        x = build.concat([build.narrow(x, axis, 0, done), log_of_sum(earlier, later)], axis)
        reach *= 2
    return wrap(build.reshape(build.cast(x, dtype), self.shape))


def diff(
    self: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    require_rank("diff", self.shape, 1)
    if integer("diff", n) < 0:
        raise ValueError(f"diff got n={n}; make it 0 or more")
    axis = axis_of("diff", dim, self.ndim)
    x = node_of(cat([part for part in (prepend, self, append) if part is not None], axis))
    for _ in range(min(n, most(x.shape[axis]))):
        count = maximum(0, x.shape[axis] - 1)
        earlier, later = (build.narrow(x, axis, start, count) for start in (0, 1))
        x = later ^ earlier if x.dtype is DType.Bool else later - earlier
    return wrap(x)


def sorting_order(x: Node, axis: int, descending: bool) -> Node:
    """The I64 positions that sort `axis`. NaN is the largest, and equals keep their order."""
    keys = build.cast(x, x.dtype.accumulator)
    if not descending:
        return build.call("argsort", [keys], x.shape, DType.I64, axis)
    backwards = build.call("argsort", [build.flip(keys, axis)], x.shape, DType.I64, axis)
    return (x.shape[axis] - 1) - build.flip(backwards, axis)


def argsort(self: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Sorting is always stable, which `stable=False` allows too."""
    x, axis = along("argsort", node_of(self), dim)
    return wrap(build.reshape(sorting_order(x, axis, descending), self.shape))


def sort(self: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Chosen:
    """Sorting is always stable, which `stable=False` allows too."""
    x, axis = along("sort", node_of(self), dim)
    order = sorting_order(x, axis, descending)
    return _chosen(build.gather(x, order, axis), order, self.shape)


def topk(self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Chosen:
    """The result is always sorted, which `sorted=False` allows too."""
    x, axis = along("topk", node_of(self), dim)
    k = integer("topk", k)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(
            f"topk cannot take {k} from dim {dim} of {self.shape}; use k from 0 to {x.shape[axis]}"
        )
    order = build.narrow(sorting_order(x, axis, largest), axis, 0, k)
    shape = order.shape if self.ndim or not k else ()
    return _chosen(build.gather(x, order, axis), order, shape)


def _one_chosen(x: Node, index: Node, axis: int, keepdim: bool) -> Chosen:
    shape = index.shape if keepdim else without(index.shape, axis)
    return _chosen(build.gather(x, index, axis), index, shape)


def kthvalue(self: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Chosen:
    x, axis = along("kthvalue", node_of(self), dim)
    k = integer("kthvalue", k)
    if not 1 <= k <= x.shape[axis]:
        raise AxisError(
            f"kthvalue got k={k} for dim {dim} of {self.shape}; use k from 1 to {x.shape[axis]}"
        )
    index = build.narrow(sorting_order(x, axis, False), axis, k - 1, 1)
    return _one_chosen(x, index, axis, keepdim and self.ndim > 0)


def median(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Chosen:
    """The lower of the middle values, or NaN if there is one. With `dim`, its index as well."""
    x = node_of(self)
    x, axis = (build.reshape(x, (x.size,)), 0) if dim is None else along("median", x, dim)
    size = x.shape[axis]
    if is_zero(size):
        raise AxisError(f"median of {self.shape} has no element to choose; give it at least one")
    order = sorting_order(x, axis, False)
    middle, last = (build.narrow(order, axis, at, 1) for at in ((size - 1) // 2, size - 1))
    index = build.where(is_nan(build.gather(x, last, axis)), last, middle)
    chosen = _one_chosen(x, index, axis, keepdim and self.ndim > 0)
    return chosen.values if dim is None else chosen
