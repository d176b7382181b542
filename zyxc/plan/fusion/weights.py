"""Which work on weights is kept between replays, since a kept result is one more copy of them."""

from __future__ import annotations

import enum
from collections.abc import Container, Sequence

from zyxc.graph.node import Node, TensorType, ancestors
from zyxc.graph.ops import ELEMENTWISE, TRANSCENDENTAL, VIEWS, Op
from zyxc.graph.program import Program

MOST_PREPACKED = 128 << 20  # bytes of weights. Beyond it, a second copy matters more than speed.
_LARGE = 16 << 10
_POINTWISE = (ELEMENTWISE - TRANSCENDENTAL) | VIEWS | {Op.GATHER}
_MOST_EXPANSION = 32  # from one bit to F32
_MOST_SOURCES = 16


class Prepacking(enum.Enum):
    """The weights that are packed once. The others are packed a block at a time, on each replay."""

    ALL = enum.auto()
    CONVOLUTIONS = enum.auto()  # Their weights are slow to pack, and seldom large.
    NONE = enum.auto()

    @classmethod
    def options(cls, program: Program, memory: int | None) -> list[Prepacking]:
        """Those to try, the fastest first."""
        weights = sum(TensorType(*program.inputs[at][2:4]).nbytes for at in program.invariant)
        if memory is None:
            return [cls.ALL if weights <= MOST_PREPACKED else cls.CONVOLUTIONS]
        return [cls.ALL, cls.NONE] if weights else [cls.NONE]


def weight_expansions(
    values: Sequence[Node], invariant: Container[Node], free: Container[Node]
) -> tuple[set[Node], set[Node]]:
    """Of the large values that are pointwise functions of weights: two kinds that take memory.

    The first are dequantizations, with all their steps. The second are about their sources' size.
    """
    sources: dict[Node, frozenset[Node]] = {}
    widened, copies = [], set()
    for value in values:
        if value not in invariant or value in free or value.op not in _POINTWISE:
            continue
        stored = (x for x in value.inputs if x not in free)
        behind = frozenset[Node]().union(*(sources.get(x, [x]) for x in stored))
        if not 0 < len(behind) <= _MOST_SOURCES:
            continue
        sources[value], nbytes = behind, sum(x.nbytes for x in behind)
        if value.nbytes >= max(_LARGE, 0.75 * nbytes):
            largest = max(behind, key=lambda x: (x.nbytes, x.serial))
            is_narrow = largest.dtype.itemsize < value.dtype.itemsize or (
                largest.dtype.is_integer and value.dtype.is_float
            )
            is_wider = 1.5 * nbytes <= value.nbytes <= _MOST_EXPANSION * largest.nbytes
            if is_narrow and is_wider and value.op not in VIEWS:
                widened.append(value)
            copies.add(value)
    steps = {x for x in ancestors(widened, lambda x: x not in sources) if x in sources}
    for value in sources:  # A view of one would store it too.
        if value.op in VIEWS and not steps.isdisjoint(value.inputs):
            steps.add(value)
    return steps, copies
