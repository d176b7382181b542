"""Softmax and its logarithm, shifted by the maximum and given their closed-form gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from zyxc.graph import build
from zyxc.graph.dtypes import AnyDType
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.tensor.axes import axes_of
from zyxc.tensor.functional.common import rounded, total
from zyxc.tensor.functional.operands import real
from zyxc.tensor.promotion import with_rule
from zyxc.tensor.tracing.subroutine import composite

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


@composite
def softmax(self: Tensor, dim: int | None = None, dtype: AnyDType | None = None) -> Tensor:
    """`exp(self)`, scaled to sum to one along `dim`, after a cast to `dtype`."""
    self = self if dtype is None else self.to(dtype=dtype)
    x = real("softmax", self)
    return rounded(probabilities(x, _axes("softmax", dim, x)), self.dtype)


@composite
def log_softmax(self: Tensor, dim: int | None = None, dtype: AnyDType | None = None) -> Tensor:
    """The logarithm of `softmax`, finite even where that underflows."""
    self = self if dtype is None else self.to(dtype=dtype)
    x = real("log_softmax", self)
    return rounded(log_probabilities(x, _axes("log_softmax", dim, x)), self.dtype)


def probabilities(x: Node, axes: Sequence[int], *, masked: bool = False) -> Node:
    """The softmax of `x`. If `masked`, a row that is all -inf gives zeros instead of NaN."""
    maximum = build.reduce(x, Op.MAX, axes)
    if masked:
        hidden = maximum.equals(float("-inf"))
        maximum = build.where(hidden, 0, maximum)
    powers = (x - build.spread(maximum, axes, x.shape)).apply(Op.EXP)
    share = 1 / total(powers, axes)
    if masked:
        share = build.where(hidden, 0, share)

    def rule(g: Node, y: Node, _: Node) -> list[Node]:
        return [y * (g - build.spread(total(g * y, axes), axes, y.shape))]

    return with_rule(powers * build.spread(share, axes, x.shape), [x], rule)


def log_probabilities(x: Node, axes: Sequence[int]) -> Node:
    shifted, log_total = shifted_logits(x, axes)

    def rule(g: Node, y: Node, _: Node) -> list[Node]:
        return [g - y.apply(Op.EXP) * build.spread(total(g, axes), axes, y.shape)]

    return with_rule(shifted - build.spread(log_total, axes, x.shape), [x], rule)


def shifted_logits(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """`x` less its maximum, and the logarithm of the sum of the exponentials of that."""
    shifted = x - build.spread(build.reduce(x, Op.MAX, axes), axes, x.shape)
    return shifted, total(shifted.apply(Op.EXP), axes).apply(Op.LOG)


def _axes(name: str, dim: int | None, x: Node) -> tuple[int, ...]:
    if dim is None:  # PyTorch's guess at where the channels are.
        dim = 0 if len(x.shape) in (0, 1, 3) else 1
    return axes_of(name, dim, len(x.shape))
