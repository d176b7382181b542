"""Ops that fold axes away."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from zyxc.graph import build
from zyxc.graph.build import where
from zyxc.graph.dtypes import AnyDType, DType, as_dtype
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.tensor import logic
from zyxc.tensor.arithmetic import power
from zyxc.tensor.axes import AxisError, Ints, along, axes_of, axis_of
from zyxc.tensor.creation import positions
from zyxc.tensor.handle import Handle, node_of, wrap
from zyxc.tensor.logic import is_infinite, is_nan
from zyxc.tensor.promotion import fractional, require_float, with_rule

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


class _Folding(NamedTuple):
    """Which axes of which shape an op folds, and whether they stay with size one."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    keepdim: bool

    @classmethod
    def of(cls, name: str, tensor: Tensor, dim: Ints | None, keepdim: bool) -> _Folding:
        axes = () if dim is None else axes_of(name, dim, tensor.ndim)
        return cls(tensor.shape, axes or tuple(range(tensor.ndim)), keepdim)

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def fold(self, x: Node, combine: Op) -> Node:
        return build.reduce(x, combine, self.axes)

    def spread(self, folded: Node) -> Node:
        return build.spread(folded, self.axes, self.shape)

    def result(self, folded: Node, dtype: DType | None = None) -> Tensor:
        folded = build.cast(folded, dtype or folded.dtype)
        if self.keepdim:
            kept = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
            folded = build.reshape(folded, tuple(kept))
        return wrap(folded)

    def require_elements(self, name: str) -> None:
        if not self.length:
            raise AxisError(
                f"{name} over dims {self.axes} of {self.shape} has no element to choose; "
                "reduce only axes that are not empty"
            )


def summands(self: Tensor, dtype: AnyDType | None) -> tuple[Node, DType]:
    """What a sum or product runs over, and the result's dtype: I64 for narrower integers."""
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
    folding, (x, wanted) = _Folding.of("sum", self, dim, keepdim), summands(self, dtype)
    return folding.result(folding.fold(x, Op.ADD), wanted)


def prod(
    self: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: AnyDType | None = None
) -> Tensor:
    folding, (x, wanted) = _Folding.of("prod", self, dim, keepdim), summands(self, dtype)
    return folding.result(folding.fold(build.cast(x, x.dtype.accumulator), Op.MUL), wanted)


def _floats(name: str, self: Tensor, dtype: AnyDType | None = None) -> tuple[Node, DType]:
    wanted = self.dtype if dtype is None else as_dtype(dtype)
    require_float(name, wanted)
    return build.cast(node_of(self), wanted.accumulator), wanted


def mean(
    self: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: AnyDType | None = None
) -> Tensor:
    folding, (x, wanted) = _Folding.of("mean", self, dim, keepdim), _floats("mean", self, dtype)
    return folding.result(folding.fold(x, Op.ADD) / folding.length, wanted)


def nansum(
    self: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: AnyDType | None = None
) -> Tensor:
    folding, (x, wanted) = _Folding.of("nansum", self, dim, keepdim), summands(self, dtype)
    return folding.result(folding.fold(where(is_nan(x), 0, x), Op.ADD), wanted)


def nanmean(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    folding, (x, wanted) = _Folding.of("nanmean", self, dim, keepdim), _floats("nanmean", self)
    count = build.cast(folding.fold(build.cast(x.equals(x), DType.I64), Op.ADD), x.dtype)
    return folding.result(folding.fold(where(is_nan(x), 0, x), Op.ADD) / count, wanted)


def count_nonzero(self: Tensor, dim: Ints | None = None) -> Tensor:
    folding = _Folding.of("count_nonzero", self, dim, False)
    return wrap(folding.fold(build.cast(node_of(self).apply(Op.NE, 0), DType.I64), Op.ADD))


def _truth(name: str, combine: Op, self: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    axes = tuple(range(self.ndim)) if dim is None else axes_of(name, dim, self.ndim)
    folding = _Folding(self.shape, axes, keepdim)
    return folding.result(folding.fold(build.cast(node_of(self), DType.Bool), combine))


def any(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return _truth("any", Op.MAX, self, dim, keepdim)


def all(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return _truth("all", Op.MIN, self, dim, keepdim)


def _extreme(name: str, combine: Op, self: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    folding = _Folding.of(name, self, dim, keepdim)
    folding.require_elements(name)
    return folding.result(folding.fold(node_of(self), combine))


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
    """The extreme along one dim, where only the first of ties has a gradient."""
    if dim is None or isinstance(dim, Sequence) or not self.ndim:
        return _extreme(name, combine, self, dim, keepdim)
    folding, axis = _Folding.of(name, self, dim, keepdim), axis_of(name, dim, self.ndim)
    folding.require_elements(name)

    def rule(g: Node, _: Node, x: Node) -> list[Node]:
        winner = folding.spread(first_extreme(x, combine, axis))
        return [where(positions(x.shape, axis).equals(winner), folding.spread(g), 0)]

    x = node_of(self)
    return folding.result(with_rule(folding.fold(x, combine), [x], rule))


def max(self: Tensor, dim: Ints | Tensor | None = None, keepdim: bool = False) -> Tensor:
    """The largest value, without its index. Given a tensor, the same as `maximum`."""
    if isinstance(dim, Handle):
        return logic.maximum(self, dim)
    return _first("max", Op.MAX, self, dim, keepdim)


def min(self: Tensor, dim: Ints | Tensor | None = None, keepdim: bool = False) -> Tensor:
    """The smallest value, without its index. Given a tensor, the same as `minimum`."""
    if isinstance(dim, Handle):
        return logic.minimum(self, dim)
    return _first("min", Op.MIN, self, dim, keepdim)


def _position(name: str, combine: Op, self: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x = node_of(self)
    x, axis = (build.reshape(x, (x.size,)), 0) if dim is None else along(name, x, dim)
    folding = _Folding.of(name, self, dim, keepdim)
    folding.require_elements(name)
    return folding.result(first_extreme(x, combine, axis), DType.I64)


def argmax(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position("argmax", Op.MAX, self, dim, keepdim)


def argmin(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position("argmin", Op.MIN, self, dim, keepdim)


def _root(x: Node) -> Node:
    """A square root whose gradient at zero is zero, as a length's is taken to be."""

    def rule(g: Node, y: Node, _: Node) -> list[Node]:
        return [where(y.equals(0), 0, g / (where(y.equals(0), 1, y) * 2))]

    return with_rule(x.apply(Op.SQRT), [x], rule)


def _variance(
    name: str,
    self: Tensor,
    dim: Ints | None,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
) -> tuple[_Folding, Node]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise ValueError(f"{name} got both unbiased and correction; give only correction")
    folding, (x, _) = _Folding.of(name, self, dim, keepdim), _floats(name, self)
    freedom = builtins.max(0, folding.length - correction)

    def centred(x: Node) -> Node:
        return x - folding.spread(folding.fold(x, Op.ADD) / folding.length)

    def rule(g: Node, _: Node, x: Node) -> list[Node]:
        return [folding.spread(g * 2 / freedom) * centred(x)]

    deviation = centred(x)
    return folding, with_rule(folding.fold(deviation * deviation, Op.ADD) / freedom, [x], rule)


def var(
    self: Tensor,
    dim: Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    folding, variance = _variance("var", self, dim, unbiased, keepdim, correction)
    return folding.result(variance, self.dtype)


def std(
    self: Tensor,
    dim: Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    folding, variance = _variance("std", self, dim, unbiased, keepdim, correction)
    return folding.result(_root(variance), self.dtype)


def _general_norm(x: Node, p: float, folding: _Folding) -> Node:
    def rule(g: Node, y: Node, x: Node) -> list[Node]:
        ratio = where(x.equals(0), 1, x.apply(Op.ABS) / folding.spread(where(y.equals(0), 1, y)))
        slope = folding.spread(g) * power(ratio, p - 1)
        return [where(x.equals(0), 0, where(x < 0, -slope, slope))]

    return with_rule(power(folding.fold(power(x.apply(Op.ABS), p), Op.ADD), 1 / p), [x], rule)


def norm(
    self: Tensor,
    p: float | str | None = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    dtype: AnyDType | None = None,
) -> Tensor:
    """The vector p-norm of the elements along `dim`."""
    folding, (x, wanted) = _Folding.of("norm", self, dim, keepdim), _floats("norm", self, dtype)
    if p is None or p in ("fro", 2):
        length = _root(folding.fold(power(x, 2), Op.ADD))
    elif isinstance(p, str):
        raise ValueError(f"norm got p={p!r}; use a number or 'fro'")
    elif p == 0:
        length = folding.fold(build.cast(x.apply(Op.NE, 0), x.dtype), Op.ADD)
    elif p == 1:
        length = folding.fold(x.apply(Op.ABS), Op.ADD)
    elif math.isinf(p):
        folding.require_elements("norm")
        length = folding.fold(x.apply(Op.ABS), Op.MAX if p > 0 else Op.MIN)
    else:
        length = _general_norm(x, p, folding)
    return folding.result(length, wanted)


def logsumexp(self: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    folding, (x, dtype) = _Folding.of("logsumexp", self, dim, keepdim), fractional(self)

    def parts(x: Node) -> tuple[Node, Node, Node]:
        peak = build.detach(folding.fold(x, Op.MAX))
        shift = where(is_infinite(peak), 0, peak)
        terms = (x - folding.spread(shift)).apply(Op.EXP)
        return shift, terms, folding.fold(terms, Op.ADD)

    def rule(g: Node, _: Node, x: Node) -> list[Node]:
        # exp(x - result) would be as short, but for large x the result has lost the low digits.
        _, terms, total = parts(x)
        return [terms * folding.spread(g / total)]

    shift, _, total = parts(x)
    return folding.result(with_rule(total.apply(Op.LOG) + shift, [x], rule), dtype)
