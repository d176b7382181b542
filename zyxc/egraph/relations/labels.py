"""Computed relations on the axis labels of contractions."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from zyxc.egraph.relations.shapes import tensor
from zyxc.egraph.relations.table import relation
from zyxc.graph import build
from zyxc.graph.node import Shape
from zyxc.graph.ops import Contraction

Labels: TypeAlias = tuple[int, ...]


def _result(left: Labels, right: Labels) -> range:
    return range(max((*left, *right, -1)) + 1)


@relation
def _contracted(first: Shape, left: Labels, second: Shape, right: Labels) -> tuple[Shape] | None:
    repeats = len(set(left)) < len(left) or len(set(right)) < len(right)
    if repeats or any(label < 0 for label in set(left) ^ set(right)):
        return None
    node = build.contract(tensor(first), left, tensor(second), right, _result(left, right))
    return (node.shape,) if node.attr == (left, right) else None


@relation
def _swapped(left: Labels, right: Labels) -> tuple[Labels, Labels]:
    return Contraction.of(right, left, _result(left, right))


@relation
def _operand_unpermuted(order: Shape, left: Labels, right: Labels) -> tuple[Labels, Labels]:
    before = [left[order.index(axis)] for axis in range(len(order))]
    return Contraction.of(before, right, _result(left, right))


@relation
def _result_permuted(order: Shape, left: Labels, right: Labels) -> tuple[Labels, Labels]:
    return Contraction.of(left, right, order)


@relation
def _summed_labels(shape: Shape, axes: Shape) -> tuple[Labels]:
    every = range(len(shape))
    return Contraction.of(every, every, [axis for axis in every if axis not in axes])[:1]


@relation
def _unbroadcast(
    small: Shape, shape: Shape, left: Labels, right: Labels
) -> tuple[Shape, Labels, Labels] | None:
    # Summing the other operand first would lose the NaN of inf - inf, so summed axes must stay.
    kept = [
        axis for axis, label in enumerate(left) if not (small[axis] == 1 and 0 <= label in right)
    ]
    if any(small[axis] != shape[axis] for axis in kept):
        return None
    return tuple(small[axis] for axis in kept), tuple(left[axis] for axis in kept), right


@relation
def _regrouped(
    a_shape: Shape,
    b_shape: Shape,
    c_shape: Shape,
    inner_left: Labels,
    inner_right: Labels,
    ab: Labels,
    c: Labels,
) -> tuple[Labels, ...] | None:
    # A dot product of rows is often subtracted from its own terms, as in softmax's gradient,
    # and cancels exactly only while it is computed from them.
    if not any(Contraction(ab, c).free):
        return None
    a, b = (
        [ab[label] if label >= 0 else label - len(ab) for label in labels]
        for labels in (inner_left, inner_right)
    )
    sizes = dict(zip((*a, *b, *c), (*a_shape, *b_shape, *c_shape), strict=True))

    def work(*operands: Sequence[int]) -> int:
        return math.prod(sizes[label] for label in set().union(*operands))

    # C's new axes take the place of the first one summed away, as in a product of matrices.
    survives = [label >= 0 or label in a for label in b]
    place = [*survives, False].index(False)
    bc = [label for label, survived in zip(b, survives, strict=True) if survived]
    bc[place:place] = [label for label in c if label not in b]
    if work(b, c) + work(a, bc) >= work(a, b) + work(ab, c):
        return None
    return (*Contraction.of(b, c, bc), *Contraction.of(a, bc, _result(ab, c)))


@relation
def _weight_layout(
    scale: Shape, weights: Shape, left: Labels, right: Labels
) -> tuple[Shape] | None:
    """The shape that lines a scale of the result up with the right operand's axes."""
    varying = [axis for axis, size in enumerate(scale) if size != 1]
    if [label for label in right if label in varying] != varying:
        return None
    pairs = zip(right, weights, strict=True)
    return (tuple(size if label in varying else 1 for label, size in pairs),)


@relation
def _scale_before_reshape(scale: Shape, shape: Shape, source: Shape) -> tuple[Shape] | None:
    """The shape of a scale along one axis, if that axis is a run of whole axes of `source`."""
    (axis,) = (axis for axis, size in enumerate(scale) if size != 1)
    first, last = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
    before = tuple(
        size if first <= math.prod(source[:at]) < last else 1 for at, size in enumerate(source)
    )
    starts = {math.prod(source[:at]) for at in range(len(source) + 1)}
    return (before,) if {first, last} <= starts else None
