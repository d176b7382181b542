"""Attention, written as its definition: product, scale, mask, softmax, product."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.sizes.symbols import maximum
from zyxc.tensor.functional.common import product, rounded
from zyxc.tensor.functional.operands import broadcast, real, require_one_dtype
from zyxc.tensor.functional.softmaxes import probabilities
from zyxc.tensor.handle import node_of, view_of
from zyxc.tensor.promotion import array_node, broadcast_shapes
from zyxc.tensor.tracing.subroutine import composite

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    self: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attend from queries (..., heads, length, width) to keys and values.

    A Bool mask is true where attention is allowed, and a float mask is added to the scores. A query
    that may attend to nothing gives zeros. With `enable_gqa`, neighbouring heads of the queries
    share a head of the keys and values.
    """
    attend = _attended if dropout_p else _attended_without_draws
    return attend(self, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _attended(
    self: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    q, k, v = real(_NAME, self), real(_NAME, key), real(_NAME, value)
    require_one_dtype(_NAME, self, key, value)
    _require_shapes(q, k, v, enable_gqa)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{_NAME}: dropout_p must be from 0 to 1, got {dropout_p}")
    scores = _by_head(q, "qe", k, "ke", "qk", enable_gqa)
    scores *= 1 / maximum(1, q.shape[-1]) ** 0.5 if scale is None else scale
    last = len(scores.shape) - 1
    if attn_mask is not None:
        scores = _masked(scores, array_node(_NAME, attn_mask))
    if is_causal:
        row, column = (build.iota(scores.shape, axis, DType.I32) for axis in (last - 1, last))
        scores = build.where(column <= row, scores, -math.inf)
    weights = probabilities(scores, [last], masked=attn_mask is not None)
    if dropout_p:
        weights = node_of(view_of(weights).dropout(dropout_p))
    return rounded(_by_head(weights, "qk", v, "ke", "qe", enable_gqa), self.dtype)


_attended_without_draws = composite(_attended)


def _require_shapes(q: Node, k: Node, v: Node, grouped: bool) -> None:
    found = f"{q.shape}, {k.shape} and {v.shape}"
    own = 3 if grouped else 2
    if (
        min(len(q.shape), len(k.shape), len(v.shape)) < own
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
    ):
        raise ShapeError(
            f"{_NAME} needs queries (..., heads, L, E), keys (..., heads, S, E) and values "
            f"(..., heads, S, V), got {found}"
        )
    if grouped and any(not x.shape[-3] or q.shape[-3] % x.shape[-3] for x in (k, v)):
        raise ShapeError(
            f"{_NAME}: the heads of the keys and values must divide those of the queries, "
            f"got {found}"
        )
    try:
        broadcast_shapes(_NAME, [q.shape[:-own], k.shape[:-own], v.shape[:-own]])
    except ShapeError:
        raise ShapeError(
            f"{_NAME} needs batch and head axes that broadcast, got {found}"
            + ("" if grouped else "; for fewer heads of keys and values, pass enable_gqa=True")
        ) from None


def _by_head(
    left: Node, left_labels: str, right: Node, right_labels: str, labels: str, grouped: bool
) -> Node:
    """A batched product. If `grouped`, each head of `right` serves several heads of `left`."""
    if grouped and left.shape[-3] != right.shape[-3]:
        heads, shared = left.shape[-3], right.shape[-3]
        left = build.reshape(left, (*left.shape[:-3], shared, heads // shared, *left.shape[-2:]))
        result = _by_head(left, "hg" + left_labels, right, "h" + right_labels, "hg" + labels, False)
        return build.reshape(result, (*result.shape[:-4], heads, *result.shape[-2:]))
    left_batch = range(len(left_labels) - len(left.shape), 0)
    right_batch = range(len(right_labels) - len(right.shape), 0)
    return product(
        left,
        [*left_batch, *left_labels],
        right,
        [*right_batch, *right_labels],
        [*max(left_batch, right_batch, key=len), *labels],
    )


def _masked(scores: Node, mask: Node) -> Node:
    if mask.dtype.is_integer:
        raise DTypeError(
            f"{_NAME} needs a Bool or float attn_mask, got {mask.dtype}; "
            "for a mask of ones and zeros, pass mask != 0"
        )
    if mask.dtype is DType.Bool:
        return build.where(broadcast(_NAME, "mask", mask, scores.shape), scores, -math.inf)
    return scores + broadcast(_NAME, "mask", build.cast(mask, scores.dtype), scores.shape)
