"""Losses over classes. A label is selected by comparison, so nothing gathers or scatters."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.checks import checked_indices
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape, constant
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import maximum, value_of
from zyxc.tensor.axes import without
from zyxc.tensor.functional.common import laid_along, rounded, total
from zyxc.tensor.functional.losses import REDUCTIONS, reduced
from zyxc.tensor.functional.operands import coefficients, real, require_choice
from zyxc.tensor.functional.softmaxes import log_probabilities, probabilities, shifted_logits
from zyxc.tensor.handle import Handle, peek
from zyxc.tensor.ops.views import out_of_range
from zyxc.tensor.promotion import array_node, with_rule

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def cross_entropy(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits (batch, classes, ...) for class indices or for class probabilities."""
    name = "cross_entropy"
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{name}: label_smoothing must be from 0 to 1, got {label_smoothing}")
    x, axis, weights = _scores(name, self, weight, reduction)
    evenly = label_smoothing / maximum(1, x.shape[axis])
    if array_node(name, target).dtype.is_float:
        wanted = _class_probabilities(target, x, ignore_index)
        if label_smoothing:
            wanted = wanted * (1 - label_smoothing) + evenly
        losses = -total(_weighted(log_probabilities(x, [axis]), weights) * wanted, [axis])
        return rounded(reduced(name, losses, reduction), self.dtype)

    labels = _Labels.of(name, target, x.shape, axis, ignore_index)
    shifted, log_total = shifted_logits(x, [axis])

    def rule(g: Node, _: Node, x: Node, is_label: Node) -> list[Node | None]:
        predicted = probabilities(x, [axis])
        error = build.where(is_label, predicted - 1, predicted)
        return [error * build.spread(g, [axis], x.shape), None]

    losses = with_rule(log_total - labels.pick(shifted), [x, labels.is_label], rule)
    shares = None if weights is None else labels.pick(weights)
    losses = _weighted(losses, shares)
    if label_smoothing:
        over_all = total(_weighted(log_probabilities(x, [axis]), weights), [axis])
        losses = losses * (1 - label_smoothing) - over_all * evenly
    return rounded(labels.reduced(name, losses, shares, reduction), self.dtype)


def nll_loss(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The loss of log-probabilities (batch, classes, ...) for class indices."""
    x, axis, weights = _scores("nll_loss", self, weight, reduction)
    labels = _Labels.of("nll_loss", target, x.shape, axis, ignore_index)
    shares = None if weights is None else labels.pick(weights)
    losses = _weighted(-labels.pick(x), shares)
    return rounded(labels.reduced("nll_loss", losses, shares, reduction), self.dtype)


class _Labels(NamedTuple):
    axis: int
    is_label: Node  # for each score
    counts: Node  # for each sample: false if it is ignored

    @classmethod
    def of(cls, name: str, target: Tensor, shape: Shape, axis: int, ignored: int) -> _Labels:
        labels, counts = _checked(name, target, shape[axis], ignored)
        samples = without(shape, axis)
        if labels.shape != samples:
            raise ShapeError(
                f"{name} needs labels of shape {samples} for scores of shape {shape}, got "
                f"{labels.shape}; classes go on axis {axis}, so transpose or flatten the scores"
            )
        classes = build.iota(shape, axis, labels.dtype)
        return cls(axis, classes.equals(build.spread(labels, [axis], shape)), counts)

    def pick(self, scores: Node) -> Node:
        return total(build.where(self.is_label, scores, 0), [self.axis])

    def reduced(self, name: str, losses: Node, shares: Node | None, reduction: str) -> Node:
        """A mean is weighted, and leaves out the ignored samples."""
        losses = build.where(self.counts, losses, 0)
        if reduction != "mean":
            return reduced(name, losses, reduction)
        counted = build.where(self.counts, shares or losses.like(1), 0)
        return reduced(name, losses, "sum") / reduced(name, counted, "sum")


def _checked(name: str, target: Tensor, classes: int, ignored: int) -> tuple[Node, Node]:
    """The labels, range-checked now if known and on every replay, and which are not ignored."""
    labels = array_node(name, target)
    if not labels.dtype.is_integer:
        raise DTypeError(f"{name} needs integer labels, got {labels.dtype}; cast with .long()")
    known = peek(target) if isinstance(target, Handle) else target
    if known is not None:
        outside = known[((known < 0) | (known >= value_of(classes))) & (known != ignored)]
        if outside.size:
            raise out_of_range(name, int(outside.max()), classes, 0)
    lowest, highest = labels.dtype.bounds
    counts = constant(True, labels.shape, DType.Bool)
    if lowest <= ignored <= highest:
        counts = labels.apply(Op.NE, ignored)
        labels = build.where(counts, labels, 0)
    return checked_indices(labels, classes, name, wrap=False), counts


def _scores(
    name: str, scores: Tensor, weight: Tensor | None, reduction: str
) -> tuple[Node, int, Node | None]:
    """The scores, their axis of classes, and the weight of each score."""
    require_choice(name, "reduction", reduction, REDUCTIONS)
    x = real(name, scores)
    if not x.shape:
        raise ShapeError(f"{name} needs scores of shape (batch, classes, ...), got a scalar")
    axis = min(1, len(x.shape) - 1)
    if weight is None:
        return x, axis, None
    by_class = coefficients(name, "weight", weight, (x.shape[axis],), x)
    return x, axis, laid_along(by_class, axis, x.shape)


def _class_probabilities(target: Tensor, x: Node, ignore_index: int) -> Node:
    if target.shape != x.shape:
        raise ShapeError(
            f"cross_entropy takes a float target as class probabilities, which need the shape of "
            f"the logits, {x.shape}, got {target.shape}; cast class indices to an integer dtype"
        )
    if ignore_index >= 0:
        raise ValueError(
            f"cross_entropy: ignore_index={ignore_index} needs class indices as the target, "
            "not probabilities"
        )
    return build.cast(real("cross_entropy", target), x.dtype)


def _weighted(x: Node, weights: Node | None) -> Node:
    return x if weights is None else x * weights
