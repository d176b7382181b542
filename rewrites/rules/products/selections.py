"""Selections of a tensor's elements, and how they commute with each op.

A selection is a few picks. Each reads some axes at a vector of indices, as `x[i, :, j]` does. The
selected tensor has a leading axis for each pick, then what the picks leave of every axis. A pick
may read only a factor of an axis, which lets it pass through reshapes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import ELEMENTWISE, Op

PLAIN_VIEWS = frozenset({Op.RESHAPE, Op.PERMUTE, Op.EXPAND})
_ALONG_AN_AXIS = frozenset({Op.SLICE, Op.PAD, Op.WINDOW, Op.SCAN, Op.CONCAT, Op.GATHER})
_MAX_SLOPE_DEPTH = 12


class Digit(NamedTuple):
    """Of `size` places that are `stride` apart on `axis`, index i reads `i // divisor % size`."""

    divisor: int
    size: int
    axis: int
    stride: int = 1


class Pick(NamedTuple):
    indices: range | Node  # a vector, which is clamped to below `limit`
    limit: int
    digits: tuple[Digit, ...]  # by ascending divisor; none if the tensor is broadcast along it

    @classmethod
    def along(cls, shape: Shape, axis: int, indices: range | Node | None = None) -> Pick:
        """By default, all of the axis."""
        size = shape[axis]
        digits = (Digit(1, size, axis),) if size > 1 else ()
        return cls(range(size) if indices is None else indices, size, digits)

    @property
    def length(self) -> int:
        if not self.digits:
            return 1
        return len(self.indices) if isinstance(self.indices, range) else self.indices.size

    @property
    def span(self) -> int:
        """The number of places that it picks from."""
        return math.prod(digit.size for digit in self.digits)


Selection: TypeAlias = tuple[Pick, ...]


def axes_of(selection: Iterable[Pick]) -> set[int]:
    return {digit.axis for pick in selection for digit in pick.digits}


def lengths(selection: Selection) -> Shape:
    return tuple(pick.length for pick in selection)


def remainder(shape: Shape, selection: Selection) -> Shape:
    """What `selection` leaves of each axis."""
    sizes = list(shape)
    for pick in selection:
        for digit in pick.digits:
            sizes[digit.axis] //= digit.size
    return tuple(sizes)


def operand_selections(node: Node, selection: Selection) -> list[Selection] | None:
    """What a selection of `node` reads of each operand. None if it does not commute with the op."""
    op, attr = node.op, node.attr
    if op is Op.RESHAPE:
        picks = [_reshaped(pick, node.shape, node.inputs[0].shape) for pick in selection]
        return None if None in picks else [tuple(filter(None, picks))]
    if op in ELEMENTWISE:
        return [selection] * len(node.inputs)
    if op in _ALONG_AN_AXIS:
        own = {attr if isinstance(attr, int) else attr.axis, len(node.inputs[0].shape)}
        return None if own & axes_of(selection) else [selection] * len(node.inputs)
    # For each operand, the axis of the result that each of its own becomes.
    labels: Sequence[Sequence[int]]
    if op is Op.CONTRACT:
        labels = attr
    elif op is Op.PERMUTE:
        labels = [[attr.index(axis) for axis in range(len(attr))]]
    elif op is Op.EXPAND:
        labels = [[axis if size > 1 else -1 for axis, size in enumerate(node.inputs[0].shape)]]
    elif op is Op.REDUCE:
        kept, every = iter(range(len(node.shape))), range(len(node.inputs[0].shape))
        labels = [[-1 if axis in attr.axes else next(kept) for axis in every]]
    else:
        return None
    return [tuple(_relabelled(pick, own) for pick in selection) for own in labels]


def _relabelled(pick: Pick, labels: Sequence[int]) -> Pick:
    digits = (x._replace(axis=labels.index(x.axis)) for x in pick.digits if x.axis in labels)
    return pick._replace(digits=tuple(digits))


def _reshaped(pick: Pick, shape: Shape, target: Shape) -> Pick | None:
    """The same elements in the shape `target`, unless a digit straddles axes unevenly."""
    flat: list[Digit] = []
    for divisor, size, axis, stride in pick.digits:
        stride *= math.prod(shape[axis + 1 :])
        last = flat[-1] if flat else None
        if last and (divisor, stride) == (last.divisor * last.size, last.stride * last.size):
            flat[-1] = last._replace(size=last.size * size)
        else:
            flat.append(Digit(divisor, size, 0, stride))
    digits = []
    for divisor, size, _, stride in flat:
        for axis in reversed(range(len(target))):
            step = math.prod(target[axis + 1 :])
            starts, ends = (stride, step), (stride * size, step * target[axis])
            low, high = max(starts), min(ends)
            if low < high:
                if low % min(starts) or high % low or max(ends) % high:
                    return None
                digits.append(Digit(divisor * low // stride, high // low, axis, low // step))
    return pick._replace(digits=tuple(digits))


def batched(node: Node, operands: Sequence[Node], leading: Shape, shape: Shape) -> Node:
    """The op of `node` with the result `(*leading, *shape)`. Operands broadcast along `leading`."""
    op, attr, count, full = node.op, node.attr, len(leading), (*leading, *shape)
    if op is Op.CONTRACT:
        sides = []
        for x, labels in zip(operands, attr, strict=True):
            own = [at for at in range(count) if x.shape[at] > 1]
            squeezed = build.reshape(x, (*(leading[at] for at in own), *x.shape[count:]))
            sides.append((squeezed, [*((at,) for at in own), *labels]))
        result = [*((at,) for at in range(count) if leading[at] > 1), *range(len(shape))]
        return build.reshape(build.contract(*sides[0], *sides[1], result), full)
    if op is Op.EXPAND:
        return build.expand(operands[0], full)
    inputs = tuple(build.expand(x, (*leading, *x.shape[count:])) for x in operands)
    if op is Op.RESHAPE:
        return build.reshape(inputs[0], full)
    if op is Op.PERMUTE:
        attr = (*range(count), *(axis + count for axis in attr))
    elif op is Op.REDUCE:
        attr = attr._replace(axes=tuple(axis + count for axis in attr.axes))
    elif op in _ALONG_AN_AXIS:
        attr = attr + count if isinstance(attr, int) else attr._replace(axis=attr.axis + count)
    return Node(op, inputs, full, node.dtype if op in ELEMENTWISE else inputs[0].dtype, attr)


def selected(x: Node, selection: Selection) -> Node:
    """The selection of `x`, by views and gathers. Broadcasts stay last, where they can be seen."""
    leading, shape = lengths(selection), remainder(x.shape, selection)
    if x.op is Op.CONSTANT:
        return Node(x.op, (), (*leading, *shape), x.dtype, x.attr)
    source = x
    while source.op in (Op.RESHAPE, Op.PERMUTE):
        source = source.inputs[0]
    if source.op is Op.EXPAND and (inner := operand_selections(x, selection)):
        return batched(x, [selected(x.inputs[0], inner[0])], leading, shape)

    factors: list[int] = []  # of the axes, with each digit as one of them
    place: dict[Digit, int] = {}
    digits = [digit for pick in selection for digit in reversed(pick.digits)]
    for axis, left in enumerate(x.shape):
        for digit in sorted((d for d in digits if d.axis == axis), key=lambda d: -d.stride):
            outer, left = left // (digit.stride * digit.size), digit.stride
            factors += [outer] * (outer > 1)
            place[digit] = len(factors)
            factors.append(digit.size)
        factors += [left] * (left > 1)
    order = [place[digit] for digit in digits]
    order += [at for at in range(len(factors)) if at not in order]
    x = build.permute(build.reshape(x, tuple(factors)), order)
    x = build.reshape(x, (*(pick.span for pick in selection), *shape))
    for axis, pick in enumerate(selection):
        x = _indexed(x, axis, pick) if pick.digits else x
    return x


def _indexed(x: Node, axis: int, pick: Pick) -> Node:
    """`x` at the indices of `pick`, all of whose digits have been merged into `axis`."""
    indices, is_whole = pick.indices, pick.span == pick.limit
    weights = [math.prod(d.size for d in pick.digits[:at]) for at in range(len(pick.digits))]
    terms = list(zip(pick.digits, weights, strict=True))
    if isinstance(indices, range):
        if is_whole:
            return build.narrow(x, axis, indices.start, len(indices), indices.step)
        given = np.arange(indices.start, indices.stop, indices.step)
        places = np.sum([given // d.divisor % d.size * weight for d, weight in terms], axis=0)
        step, *others = np.unique(np.diff(places)).tolist() or [1]
        if step and not others:
            return build.narrow(x, axis, int(places[0]), len(places), step)
        indices = build.iota((len(indices),), 0, DType.I64) * indices.step + indices.start
    if not is_whole:
        whole = clamped(indices, pick.limit)
        parts = [(whole / d.divisor).apply(Op.REM, d.size) * weight for d, weight in terms]
        indices = sum(parts[1:], parts[0])
    shape = build.resized(x.shape, axis, indices.size)
    return build.gather(x, build.broadcast_along(indices, [axis], shape), axis)


def clamped(indices: Node, size: int) -> Node:
    """The positions that a gather from an axis of `size` reads, in I64."""
    last = min(size - 1, indices.dtype.bounds[1])
    return build.cast(indices.apply(Op.MAX, 0).apply(Op.MIN, last), DType.I64)


def first_along(x: Node, picks: Selection) -> Node:
    """`x` at the first index of each pick."""
    return selected(x, tuple(pick._replace(indices=range(1)) for pick in picks))


def slope(x: Node, pick: Pick, depth: int = _MAX_SLOPE_DEPTH) -> int | None:
    """By how much `x` grows from one index to the next: 0 if it is broadcast, None if unknown."""
    if not pick.digits or x.op is Op.CONSTANT:
        return 0
    if x.op is Op.IOTA:
        if x.attr not in axes_of([pick]):
            return 0
        (digit, *_), wraps = pick.digits, x.dtype not in (DType.I32, DType.I64)
        return None if wraps or digit.size < pick.limit else digit.stride
    inner = operand_selections(x, (pick,)) if depth else None
    if not inner or x.op not in PLAIN_VIEWS | ELEMENTWISE:
        return None
    slopes = []
    for source, (own,) in zip(x.inputs, inner, strict=True):
        if (found := slope(source, own, depth - 1)) is None:
            return None
        slopes.append(found)
    if not any(slopes) or x.op in PLAIN_VIEWS or _widens_iota(x):
        return slopes[0]
    return _SLOPES[x.op](*slopes) if x.op in _SLOPES else None


_SLOPES: dict[Op, Callable[..., int]] = {
    Op.ADD: int.__add__,
    Op.SUB: int.__sub__,
    Op.NEG: int.__neg__,
}


def _widens_iota(x: Node) -> bool:
    """Any other integer may have wrapped around before it is widened."""
    return x.op is Op.CAST and x.dtype is DType.I64 and x.inputs[0].op is Op.IOTA
