"""Losses that compare a prediction with a target element by element."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.checks import check
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.tensor.functional.common import average, rounded, total
from zyxc.tensor.functional.operands import broadcast, require_choice
from zyxc.tensor.ops.mathematics import log_of_sum
from zyxc.tensor.promotion import aligned, array_node, require_float, result_type, with_rule

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

REDUCTIONS = ("mean", "sum", "none")
# PyTorch's bounds, which keep the loss and the gradient of a certain mistake finite.
_LOWEST_LOGARITHM = -100
_LOWEST_VARIANCE = 1e-12


def mse_loss(self: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    x, wanted, dtype = _broadcast_pair("mse_loss", self, target)
    error = x - wanted
    return rounded(reduced("mse_loss", error * error, reduction), dtype)


def l1_loss(self: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    x, wanted, dtype = _broadcast_pair("l1_loss", self, target)
    return rounded(reduced("l1_loss", (x - wanted).apply(Op.ABS), reduction), dtype)


def huber_loss(self: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line from there."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, got {delta}")
    x, wanted, dtype = _broadcast_pair("huber_loss", self, target)
    return rounded(reduced("huber_loss", _huber(x - wanted, delta), reduction), dtype)


def smooth_l1_loss(
    self: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The absolute error, with its corner rounded off below `beta`."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must not be negative, got {beta}")
    x, wanted, dtype = _broadcast_pair("smooth_l1_loss", self, target)
    losses = _huber(x - wanted, beta) / beta if beta else (x - wanted).apply(Op.ABS)
    return rounded(reduced("smooth_l1_loss", losses, reduction), dtype)


def binary_cross_entropy(
    self: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The loss of probabilities. `binary_cross_entropy_with_logits` is the more accurate one."""
    name = "binary_cross_entropy"
    x, wanted, dtype = _equal_pair(name, self, target)
    x = _probability(x, "input", "apply sigmoid, or use binary_cross_entropy_with_logits")
    wanted = _probability(wanted, "target", "rescale it")

    def logarithms(x: Node) -> tuple[Node, Node]:
        hit, miss = x.apply(Op.LOG), (-x).apply(Op.LOG1P)
        return hit.apply(Op.MAX, _LOWEST_LOGARITHM), miss.apply(Op.MAX, _LOWEST_LOGARITHM)

    def rule(g: Node, _: Node, x: Node, wanted: Node) -> list[Node]:
        hit, miss = logarithms(x)
        return [g * (x - wanted) / (x * (1 - x)).apply(Op.MAX, _LOWEST_VARIANCE), g * (miss - hit)]

    hit, miss = logarithms(x)
    losses = with_rule((wanted - 1) * miss - wanted * hit, [x, wanted], rule)
    return rounded(reduced(name, _scaled(name, losses, "weight", weight), reduction), dtype)


def binary_cross_entropy_with_logits(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `self.sigmoid()`, accurate for logits of any size."""
    name = "binary_cross_entropy_with_logits"
    x, wanted, dtype = _equal_pair(name, self, target)
    losses = _scaled(name, wanted, "pos_weight", pos_weight) * _softplus(-x)
    losses += (1 - wanted) * _softplus(x)
    return rounded(reduced(name, _scaled(name, losses, "weight", weight), reduction), dtype)


def kl_div(
    self: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """The divergence of log-probabilities from `target`. Its definition is "batchmean"."""
    require_choice("kl_div", "reduction", reduction, (*REDUCTIONS, "batchmean"))
    x, wanted, dtype = _pair("kl_div", self, target)
    if log_target:
        losses = wanted.apply(Op.EXP) * (wanted - x)
    else:
        losses = wanted * (build.where(wanted.equals(0), 1, wanted).apply(Op.LOG) - x)
    if reduction == "batchmean":
        batch = self.shape[0] if self.shape else 1
        return rounded(reduced("kl_div", losses, "sum") / batch, dtype)
    return rounded(reduced("kl_div", losses, reduction), dtype)


def reduced(name: str, losses: Node, reduction: str) -> Node:
    require_choice(name, "reduction", reduction, REDUCTIONS)
    if reduction == "none":
        return losses
    return (average if reduction == "mean" else total)(losses, range(len(losses.shape)))


def _pair(name: str, prediction: Tensor, target: Tensor) -> tuple[Node, Node, DType]:
    """Both in one shape and in the type to compute in, and the type of the result."""
    terms = array_node(name, prediction), array_node(name, target)
    dtype = result_type(terms)
    require_float(name, dtype)
    x, wanted = aligned(name, terms, dtype.accumulator)
    return x, wanted, dtype


def _broadcast_pair(name: str, prediction: Tensor, target: Tensor) -> tuple[Node, Node, DType]:
    x, wanted, dtype = _pair(name, prediction, target)
    if prediction.shape != target.shape:
        warnings.warn(
            f"{name} broadcasts an input of shape {prediction.shape} and a target of shape "
            f"{target.shape} to {x.shape}, which is seldom meant; give them one shape",
            stacklevel=3,
        )
    return x, wanted, dtype


def _equal_pair(name: str, prediction: Tensor, target: Tensor) -> tuple[Node, Node, DType]:
    if prediction.shape != array_node(name, target).shape:
        raise ShapeError(
            f"{name} needs an input and a target of one shape, got {prediction.shape} and "
            f"{target.shape}; reshape one"
        )
    return _pair(name, prediction, target)


def _scaled(name: str, x: Node, role: str, factor: Tensor | None) -> Node:
    if factor is None:
        return x
    return x * broadcast(name, role, build.cast(array_node(name, factor), x.dtype), x.shape)


def _probability(x: Node, role: str, remedy: str) -> Node:
    inside = (x >= 0) & (x <= 1)
    every_axis = range(len(x.shape))
    culprit = build.reduce(build.where(inside, float("-inf"), x), Op.MAX, every_axis)
    failed = build.reduce(inside ^ True, Op.MAX, every_axis)
    message = f"binary_cross_entropy needs its {role} from 0 to 1, got {{}}; {remedy}"
    return check(x, failed, ValueError, message, culprit)


def _huber(error: Node, delta: float) -> Node:
    def rule(g: Node, _: Node, error: Node) -> list[Node]:
        return [g * error.apply(Op.MAX, -delta).apply(Op.MIN, delta)]

    size = error.apply(Op.ABS)
    value = build.where(size < delta, error * error * 0.5, (size - 0.5 * delta) * delta)
    return with_rule(value, [error], rule)


def _softplus(x: Node) -> Node:
    return log_of_sum(x, x.like(0))
