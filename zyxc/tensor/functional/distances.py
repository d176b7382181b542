"""Vector norms, distances and cosine similarity, and the losses built on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.tensor.axes import Ints, axes_of
from zyxc.tensor.functional.common import rounded, total
from zyxc.tensor.functional.losses import reduced
from zyxc.tensor.functional.operands import broadcast, real, require_one_dtype
from zyxc.tensor.handle import node_of, view_of
from zyxc.tensor.promotion import array_node, broadcast_shapes

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def normalize(self: Tensor, p: float = 2.0, dim: Ints = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the `p`-norm along `dim`, or by `eps` if that is larger."""
    x = real("normalize", self)
    return rounded(_unit(x, p, axes_of("normalize", dim, len(x.shape)), eps), self.dtype)


def cosine_similarity(self: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
    first, second = _alike("cosine_similarity", self, x2)
    axes = axes_of("cosine_similarity", dim, len(first.shape))
    cosine = total(_unit(first, 2, axes, eps) * _unit(second, 2, axes, eps), axes)
    return rounded(cosine, self.dtype)


def pairwise_distance(
    self: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The `p`-norm of `self - x2 + eps` along the last axis."""
    first, second = _alike("pairwise_distance", self, x2)
    distance = _distance(first, second, p, eps)
    if keepdim and first.shape:
        distance = build.reshape(distance, (*distance.shape, 1))
    return rounded(distance, self.dtype)


def cosine_embedding_loss(
    self: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """`1 - cosine` where `target` is 1, and the cosine's excess over `margin` where it is -1."""
    name = "cosine_embedding_loss"
    first, second = _alike(name, self, input2)
    if len(first.shape) not in (1, 2):
        raise ShapeError(
            f"{name} needs inputs of shape (batch, width) or (width,), got {first.shape}"
        )
    last = [len(first.shape) - 1]
    squares = (total(first * first, last) + 1e-12) * (total(second * second, last) + 1e-12)
    cosine = total(first * second, last) / squares.apply(Op.SQRT)
    sign = build.cast(array_node(name, target), cosine.dtype)
    sign = broadcast(name, "target", sign, cosine.shape)
    apart = build.where(sign.equals(-1), _at_least(cosine - margin, 0), 0)
    losses = build.where(sign.equals(1), 1 - cosine, apart)
    return rounded(reduced(name, losses, reduction), self.dtype)


def triplet_margin_loss(
    self: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """By how much `negative` fails to be `margin` further away than `positive`."""
    name = "triplet_margin_loss"
    if not margin > 0:
        raise ValueError(f"{name}: margin must be positive, got {margin}")
    anchor, near, far = _alike(name, self, positive, negative)
    away = _distance(anchor, far, p, eps)
    if swap:
        away = away.apply(Op.MIN, _distance(near, far, p, eps))
    losses = _at_least(_distance(anchor, near, p, eps) + margin - away, 0)
    return rounded(reduced(name, losses, reduction), self.dtype)


def _alike(name: str, *tensors: Tensor) -> list[Node]:
    nodes = [real(name, tensor) for tensor in tensors]
    require_one_dtype(name, *tensors)
    shape = broadcast_shapes(name, [node.shape for node in nodes])
    return [build.expand(node, shape) for node in nodes]


def _length(x: Node, p: float, axes: Sequence[int]) -> Node:
    return node_of(view_of(x).norm(p, tuple(axes) or None))


def _unit(x: Node, p: float, axes: Sequence[int], eps: float) -> Node:
    return x / build.spread(_at_least(_length(x, p, axes), eps), axes, x.shape)


def _distance(first: Node, second: Node, p: float, eps: float) -> Node:
    return _length(first - second + eps, p, range(len(first.shape))[-1:])


def _at_least(x: Node, lowest: float) -> Node:
    """A clamp. Unlike a maximum, it passes the whole gradient at a tie."""
    return build.where(x < lowest, lowest, x)
