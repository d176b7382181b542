"""Reductions: sums, extrema, variances and norms over axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from zyxc.graph import build
from zyxc.graph.build import where
from zyxc.graph.dtypes import AnyDType, DType, as_dtype
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import is_zero, maximum
from zyxc.tensor.axes import AxisError, Ints, along, axes_of, axis_of
from zyxc.tensor.handle import Handle, node_of, wrap
from zyxc.tensor.ops import logic
from zyxc.tensor.ops.arithmetic import power
from zyxc.tensor.ops.creation import positions
from zyxc.tensor.ops.logic import is_infinite, is_nan
from zyxc.tensor.promotion import fractional, require_float, with_rule

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


class _Reduction(NamedTuple):
    """The input shape and reduction axes of an op, and whether they are kept with size one."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    keepdim: bool

    @classmethod
    def of(cls, name: str, tensor: Tensor, dim: Ints | None, keepdim: bool) -> _Reduction:
        axes = () if dim is None else axes_of(name, dim, tensor.ndim)
        return cls(tensor.shape, axes or tuple(range(tensor.ndim)), keepdim)

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def reduce(self, x: Node, combine: Op) -> Node:
        return build.reduce(x, combine, self.axes)

    def spread(self, reduced: Node) -> Node:
        return build.spread(reduced, self.axes, self.shape)

    def result(self, reduced: Node, dtype: DType | None = None) -> Tensor:
        reduced = build.cast(reduced, dtype or reduced.dtype)
        if self.keepdim:
            kept = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
            reduced = build.reshape(reduced, tuple(kept))
        return wrap(reduced)

    def require_elements(self, name: str) -> None:
        if is_zero(self.length):
            raise AxisError(
                f"{name} over dims {self.axes} of {self.shape} has no element to choose; "
                "reduce only axes that are not empty"
            )


def summands(self: Tensor, dtype: AnyDType | None) -> tuple[Node, DType]:
    """The operand of a sum or product, and the result's dtype: I64 for narrower integers."""
    x = node_of(self)
    if dtype is None:
        wanted = x.dtype if x.dtype.is_float or x.dtype is DType.U64 else DType.I64
    else:
        wanted = as_dtype(dtype)
    x = build.cast(x, wanted)
    return build.cast(x, DType.I64) if wanted is DType.Bool else x, wanted


def sum(
    self: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: AnyDType | None = None
) -> Tensor:
    reduction, (x, wanted) = _Reduction.of("sum", self, dim, keepdim), summands(self, dtype)
    return reduction.result(reduction.reduce(x, Op.ADD), wanted)


def prod(
    self: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: AnyDType | None = None
) -> Tensor:
    reduction, (x, wanted) = _Reduction.of("prod", self, dim, keepdim), summands(self, dtype)
    return reduction.result(reduction.reduce(build.cast(x, x.dtype.accumulator), Op.MUL), wanted)


def _floats(name: str, self: Tensor, dtype: AnyDType | None = None) -> tuple[Node, DType]:
    wanted = self.dtype if dtype is None else as_dtype(dtype)
    require_float(name, wanted)
    return build.cast(node_of(self), wanted.accumulator), wanted


def mean(
    self: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: AnyDType | None = None
) -> Tensor:
    reduction, (x, wanted) = _Reduction.of("mean", self, dim, keepdim), _floats("mean", self, dtype)
    return reduction.result(reduction.reduce(x, Op.ADD) / reduction.length, wanted)


def nansum(
    self: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: AnyDType | None = None
) -> Tensor:
    reduction, (x, wanted) = _Reduction.of("nansum", self, dim, keepdim), summands(self, dtype)
    return reduction.result(reduction.reduce(where(is_nan(x), 0, x), Op.ADD), wanted)


def nanmean(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    reduction, (x, wanted) = _Reduction.of("nanmean", self, dim, keepdim), _floats("nanmean", self)
    count = build.cast(reduction.reduce(build.cast(x.equals(x), DType.I64), Op.ADD), x.dtype)
    return reduction.result(reduction.reduce(where(is_nan(x), 0, x), Op.ADD) / count, wanted)


def count_nonzero(self: Tensor, dim: Ints | None = None) -> Tensor:
    reduction = _Reduction.of("count_nonzero", self, dim, False)
    return wrap(reduction.reduce(build.cast(node_of(self).apply(Op.NE, 0), DType.I64), Op.ADD))


def _truth(name: str, combine: Op, self: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    axes = tuple(range(self.ndim)) if dim is None else axes_of(name, dim, self.ndim)
    reduction = _Reduction(self.shape, axes, keepdim)
    return reduction.result(reduction.reduce(build.cast(node_of(self), DType.Bool), combine))


def any(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return _truth("any", Op.MAX, self, dim, keepdim)


def all(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return _truth("all", Op.MIN, self, dim, keepdim)


def _extreme(name: str, combine: Op, self: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    reduction = _Reduction.of(name, self, dim, keepdim)
    reduction.require_elements(name)
    return reduction.result(reduction.reduce(node_of(self), combine))


def amax(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """The largest value. Ties share its gradient."""
    return _extreme("amax", Op.MAX, self, dim, keepdim)


def amin(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return _extreme("amin", Op.MIN, self, dim, keepdim)


def first_extreme(x: Node, combine: Op, axis: int) -> Node:
    """The position along `axis` of the first NaN, or else of the first MAX or MIN."""
    attains = x.equals(build.spread(build.reduce(x, combine, [axis]), [axis], x.shape))
    attains = attains | is_nan(x) if x.dtype.is_float else attains
    candidates = where(attains, positions(x.shape, axis), x.shape[axis] - 1)
    return build.reduce(candidates, Op.MIN, [axis])


def _first(name: str, combine: Op, self: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    """The maximum or minimum; along one dim, with its indices."""
    if dim is None or isinstance(dim, Sequence):
        return _extreme(name, combine, self, dim, keepdim)
    from zyxc.tensor.extremes import Extremes  # It extends Tensor, which imports this module.

    values = (_first_value if self.ndim else _extreme)(name, combine, self, dim, keepdim)
    return Extremes(values, _position(name, combine, self, dim, keepdim))


def _first_value(name: str, combine: Op, self: Tensor, dim: int, keepdim: bool) -> Tensor:
    """The maximum or minimum, with the whole gradient going to the first of tied elements."""
    reduction, axis = _Reduction.of(name, self, dim, keepdim), axis_of(name, dim, self.ndim)
    reduction.require_elements(name)

    def rule(g: Node, _: Node, x: Node) -> list[Node]:
        winner = reduction.spread(first_extreme(x, combine, axis))
        return [where(positions(x.shape, axis).equals(winner), reduction.spread(g), 0)]

    x = node_of(self)
    return reduction.result(with_rule(reduction.reduce(x, combine), [x], rule))


def max(self: Tensor, dim: Ints | Tensor | None = None, keepdim: bool = False) -> Tensor:
    """The largest, with `.values` and `.indices` along one dim. Of two tensors, `maximum`."""
    if isinstance(dim, Handle):
        return logic.maximum(self, dim)
    return _first("max", Op.MAX, self, dim, keepdim)


def min(self: Tensor, dim: Ints | Tensor | None = None, keepdim: bool = False) -> Tensor:
    """The smallest, with `.values` and `.indices` along one dim. Of two tensors, `minimum`."""
    if isinstance(dim, Handle):
        return logic.minimum(self, dim)
    return _first("min", Op.MIN, self, dim, keepdim)


def _position(name: str, combine: Op, self: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x = node_of(self)
    x, axis = (build.reshape(x, (x.size,)), 0) if dim is None else along(name, x, dim)
    reduction = _Reduction.of(name, self, dim, keepdim)
    reduction.require_elements(name)
    return reduction.result(first_extreme(x, combine, axis), DType.I64)


def argmax(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position("argmax", Op.MAX, self, dim, keepdim)


def argmin(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position("argmin", Op.MIN, self, dim, keepdim)


def _root(x: Node) -> Node:
    """A square root whose gradient at zero is zero, by the convention for norms."""

    def rule(g: Node, y: Node, _: Node) -> list[Node]:
        return [where(y.equals(0), 0, g / (where(y.equals(0), 1, y) * 2))]

    return with_rule(x.apply(Op.SQRT), [x], rule)


def _freedom(length: int, correction: float) -> Any:
    """`length - correction`, or 0 if that is negative."""
    if isinstance(correction, int):
        return maximum(0, length - correction)
    return length - correction if length > correction else 0


def _variance(
    name: str,
    self: Tensor,
    dim: Ints | None,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
) -> tuple[_Reduction, Node]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise ValueError(f"{name} got both unbiased and correction; give only correction")
    reduction, (x, _) = _Reduction.of(name, self, dim, keepdim), _floats(name, self)
    freedom = _freedom(reduction.length, correction)

    def centred(x: Node) -> Node:
        return x - reduction.spread(reduction.reduce(x, Op.ADD) / reduction.length)

    def rule(g: Node, _: Node, x: Node) -> list[Node]:
        return [reduction.spread(g * 2 / freedom) * centred(x)]

    deviation = centred(x)
    variance = reduction.reduce(deviation * deviation, Op.ADD) / freedom
    return reduction, with_rule(variance, [x], rule)


def var(
    self: Tensor,
    dim: Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    reduction, variance = _variance("var", self, dim, unbiased, keepdim, correction)
    return reduction.result(variance, self.dtype)


def std(
    self: Tensor,
    dim: Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    reduction, variance = _variance("std", self, dim, unbiased, keepdim, correction)
    return reduction.result(_root(variance), self.dtype)


def _general_norm(x: Node, p: float, reduction: _Reduction) -> Node:
    def rule(g: Node, y: Node, x: Node) -> list[Node]:
        ratio = where(x.equals(0), 1, x.apply(Op.ABS) / reduction.spread(where(y.equals(0), 1, y)))
        slope = reduction.spread(g) * power(ratio, p - 1)
        return [where(x.equals(0), 0, where(x < 0, -slope, slope))]

    return with_rule(power(reduction.reduce(power(x.apply(Op.ABS), p), Op.ADD), 1 / p), [x], rule)


def norm(
    self: Tensor,
    p: float | str | None = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    dtype: AnyDType | None = None,
) -> Tensor:
    """The vector p-norm of the elements along `dim`."""
    reduction, (x, wanted) = _Reduction.of("norm", self, dim, keepdim), _floats("norm", self, dtype)
    if p is None or p in ("fro", 2):
        length = _root(reduction.reduce(power(x, 2), Op.ADD))
    elif isinstance(p, str):
        raise ValueError(f"norm got p={p!r}; use a number or 'fro'")
    elif p == 0:
        length = reduction.reduce(build.cast(x.apply(Op.NE, 0), x.dtype), Op.ADD)
    elif p == 1:
        length = reduction.reduce(x.apply(Op.ABS), Op.ADD)
    elif math.isinf(p):
        reduction.require_elements("norm")
        length = reduction.reduce(x.apply(Op.ABS), Op.MAX if p > 0 else Op.MIN)
    else:
        length = _general_norm(x, p, reduction)
    return reduction.result(length, wanted)


def logsumexp(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    reduction, (x, dtype) = _Reduction.of("logsumexp", self, dim, keepdim), fractional(self)

    def parts(x: Node) -> tuple[Node, Node, Node]:
        maximum = build.detach(reduction.reduce(x, Op.MAX))
        shift = where(is_infinite(maximum), 0, maximum)
        terms = (x - reduction.spread(shift)).apply(Op.EXP)
        return shift, terms, reduction.reduce(terms, Op.ADD)

    def rule(g: Node, _: Node, x: Node) -> list[Node]:
        # exp(x - result) would be as short, but for large x the result has lost the low digits.
        _, terms, total = parts(x)
        return [terms * reduction.spread(g / total)]

    shift, _, total = parts(x)
    return reduction.result(with_rule(total.apply(Op.LOG) + shift, [x], rule), dtype)
