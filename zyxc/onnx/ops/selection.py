"""Ops that choose elements by their values. But for TopK, the values decide the result's shape."""

from typing import Literal

import numpy as np

from zyxc.graph.dtypes import Array
from zyxc.onnx.table import op
from zyxc.onnx.values import Value, as_array, constant
from zyxc.tensor.tensor import Tensor


@op("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    return tuple(x.topk(k, axis, largest=bool(largest)))


@op("NonZero", selects=True)
def non_zero(x: Tensor) -> Value:
    return constant(np.argwhere(as_array(x)).T.astype(np.int64, order="C"))


@op("Compress", selects=True)
def compress(x: Tensor, condition: Array, *, axis: int | None = None) -> Tensor:
    source = x.flatten() if axis is None else x
    return source.index_select(axis or 0, np.flatnonzero(condition))


@op("Unique", selects=True)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    source = x.flatten() if axis is None else x
    _, firsts, inverse, counts = np.unique(
        as_array(source), return_index=True, return_inverse=True, return_counts=True, axis=axis
    )
    if not sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    facts = (constant(each.reshape(-1).astype(np.int64)) for each in (firsts, inverse, counts))
    return source.index_select(axis or 0, firsts), *facts


@op("NonMaxSuppression", selects=True)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int | None = None,
    overlap_limit: float | None = None,
    score_limit: float | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Value:
    """A row of (sample, class, box) for each box that is kept."""
    first, second = np.split(as_array(boxes), 2, axis=-1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high, ratings = np.minimum(first, second), np.maximum(first, second), as_array(scores)
    kept = []
    for sample, label in np.ndindex(ratings.shape[:2]):
        rating = ratings[sample, label]
        waiting = np.argsort(-rating, kind="stable")
        if score_limit is not None:
            waiting = waiting[rating[waiting] > score_limit]
        for _ in range(most or 0):
            if not waiting.size:
                break
            best, waiting = waiting[0], waiting[1:]
            kept.append((sample, label, best))
            overlaps = _overlaps(low[sample], high[sample], best, waiting)
            waiting = waiting[overlaps <= (overlap_limit or 0)]
    return constant(np.array(kept, np.int64).reshape(-1, 3))


def _overlaps(low: Array, high: Array, box: int, others: Array) -> Array:
    """The intersection over the union of one box with each of the others."""
    sides = np.minimum(high[box], high[others]) - np.maximum(low[box], low[others])
    shared = sides.clip(min=0).prod(-1)
    union = (high[box] - low[box]).prod() + (high[others] - low[others]).prod(-1) - shared
    ratios: Array = np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
    return ratios
