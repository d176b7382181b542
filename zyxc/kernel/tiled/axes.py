"""Following one axis through a graph, to find those along which all of it can be cut."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.sizes.masks import Limits
from zyxc.kernel.lower.digits import Digit, Straddles, mixed_axes, operand_labels, reshaped

# The ops that end a loop nest. What depends on one of them is a graph's core.
STAGE_OPS = frozenset({Op.REDUCE, Op.CONTRACT, Op.SCAN, Op.SCATTER})


@dataclass(eq=False)
class Axis:
    """One index that runs through many nodes. Reshapes may join it with others."""

    extent: int
    loops: dict[Node, Digit]  # where it is in each node's loops
    reads: dict[tuple[Node, int], Digit]  # and in each of that node's operands

    @property
    def reduced_by(self) -> list[Node]:
        return [node for node, digit in self.loops.items() if digit.axis < 0]


class Division(NamedTuple):
    """Axes along which a graph falls into blocks, outermost first. They share only sums."""

    batch: list[Axis]
    rows: list[Axis]
    rows_per_index: int  # of the first matmul, along the axes that cannot be cut
    columns: Axis | None  # that matmul's other side

    @property
    def accumulated(self) -> set[Node]:
        """The outputs to which more than one block adds, such as a weight's gradient."""
        return {node for axis in (*self.batch, *self.rows) for node in axis.reduced_by}


def core_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """The nodes that depend on a stage op, in order, and the users of each among them."""
    core: dict[Node, list[Node]] = {}
    for node in nodes:
        sources = [source for source in dict.fromkeys(node.inputs) if source in core]
        if sources or node.op in STAGE_OPS:
            core[node] = []
            for source in sources:
                core[source].append(node)
    return core


def divisions(
    core: Mapping[Node, Sequence[Node]], live: Mapping[Node, Limits] = {}
) -> list[Division]:
    """By either side of the first large matmul. The one with less to accumulate comes first."""
    sources = (node for node in core if core.keys().isdisjoint(node.inputs))
    source = max(sources, key=lambda node: (node.size, node.op is Op.CONTRACT))
    every = [axis for axis, size in enumerate(source.shape) if size > 1]
    batch, sides = every[:-2], (every[-2:-1], every[-1:])
    if source.op is Op.CONTRACT:
        batch, sides = source.attr.batch, source.attr.free

    def follow(axes: Sequence[int]) -> list[Axis]:
        digits = (
            x for at in every if at in axes for x in _digits(source, at, live.get(source, ()))
        )
        found = (_axes(core, source, *each) for each in digits)
        return [axis for each in found for axis in each]

    def cuttable(axes: Sequence[Axis]) -> list[Axis]:
        whole = (axis for axis in axes if len(axis.loops) == len(core))
        return [axis for axis in whole if not any(core[node] for node in axis.reduced_by)]

    batches, followed, found = cuttable(follow(batch)), list(map(follow, sides)), []
    for side, own, other in zip(sides, followed, reversed(followed), strict=True):
        rows, size = cuttable(own), math.prod(source.shape[axis] for axis in side)
        per_index = size // math.prod(axis.extent for axis in rows)
        found.append(Division(batches, rows, per_index, other[0] if len(other) == 1 else None))
    found = [each for each in found if each.rows] or found[: bool(batches)]
    return sorted(found, key=lambda each: sum(node.size for node in each.accumulated))


def _digits(node: Node, axis: int, limits: Limits) -> Iterator[tuple[Digit, int]]:
    """With their extents, outermost first. Each size that varies has one of its own."""
    ends = {end for x in limits if x.axis == axis for end in (x.stride, x.stride * x.extent)}
    for outer, inner in itertools.pairwise(sorted({1, node.shape[axis], *ends}, reverse=True)):
        yield Digit(axis, inner), outer // inner


def _axes(
    core: Mapping[Node, Sequence[Node]], source: Node, digit: Digit, extent: int
) -> Iterator[Axis]:
    """The digit as one axis, or as several if reshapes split it. None of it if an op mixes it."""
    try:
        if axis := _followed(core, source, digit, extent):
            yield axis
    except Straddles as straddling:
        (inner,) = straddling.args
        yield from _axes(core, source, Digit(digit.axis, digit.stride * inner), extent // inner)
        yield from _axes(core, source, digit, inner)


def _followed(
    core: Mapping[Node, Sequence[Node]], source: Node, digit: Digit, extent: int
) -> Axis | None:
    axis, waiting = Axis(extent, {source: digit}, {}), [source]
    for node in waiting:
        own = axis.loops[node]
        if own.axis in mixed_axes(node):
            return None
        neighbours: list[tuple[Node, Digit | None]] = []
        for at, operand in enumerate(node.inputs):
            if node.op is Op.RESHAPE:
                read = reshaped(own, extent, node.shape, operand.shape)
            elif own.axis in (labels := operand_labels(node, at)):
                read = Digit(labels.index(own.axis), own.stride)
            else:
                continue
            axis.reads[node, at] = read or own
            neighbours += [(operand, read)] if operand in core else []
        for user in core[node] if own.axis >= 0 else ():
            for at in (at for at, operand in enumerate(user.inputs) if operand is node):
                if user.op is Op.RESHAPE:
                    neighbours.append((user, reshaped(own, extent, node.shape, user.shape)))
                else:
                    label = operand_labels(user, at)[own.axis]
                    neighbours.append((user, None if label is None else Digit(label, own.stride)))
        for other, found in neighbours:
            if found is None or axis.loops.get(other, found) != found:
                return None
            waiting += [] if other in axis.loops else [other]
            axis.loops[other] = found
    return axis
