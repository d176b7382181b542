"""Losses over classes. PyTorch's decompositions serve for the others."""

from collections.abc import Callable
from typing import Any

from zyxc.pytorch.ops.table import aten, lowers, pulled_back, widened
from zyxc.tensor.tensor import Tensor

_REDUCTIONS = "none", "mean", "sum"


def _loss(
    function: Callable[..., Tensor],
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
) -> Tensor:
    return function(scores, labels, weight, ignore_index=ignored, reduction=_REDUCTIONS[reduction])


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(
    scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    loss = _loss(Tensor.nll_loss, scores, labels, weight, reduction, ignored)
    if _REDUCTIONS[reduction] == "none" and scores.ndim > 1:
        return loss, loss.new_zeros(())
    # The second result is the labels' total weight, which is the summed loss of scores of -1.
    ones = widened(scores).ones_like()
    return loss, (-ones).nll_loss(labels, weight, ignore_index=ignored, reduction="sum")


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_loss_backward(gradient: Tensor, scores: Tensor, *rest: Any) -> Tensor:
    *options, _total_weight = rest
    return pulled_back(gradient, lambda x: _loss(Tensor.nll_loss, x, *options), scores)[0]


# ATen has no op for these two. `rewriting.join_cross_entropy` puts them into graphs.


def cross_entropy(logits: Tensor, *options: Any) -> Tensor:
    return _loss(Tensor.cross_entropy, logits, *options)


def cross_entropy_backward(gradient: Tensor, logits: Tensor, *options: Any) -> Tensor:
    return pulled_back(gradient, lambda logits: cross_entropy(logits, *options), logits)[0]


lowers(cross_entropy)(cross_entropy)
lowers(cross_entropy_backward)(cross_entropy_backward)
