"""Laying the kernels out as a graph.

The graph has a fixed number of columns and grows downwards in about the order of the run, so that
a plan of any size is read by scrolling one way. Long edges keep to the gaps between the columns.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from zyxc.report.plan_report import KernelReport

WIDTH, HEIGHT = 164, 38
_COLUMNS = 4
_GAP, _ROW_GAP = 26, 24
_LANES = 5
_NEAR = 2  # rows


class Box(NamedTuple):
    kernel: KernelReport
    x: int
    y: int
    heat: float  # from 0 to 1, for the slowest kernel


class Edge(NamedTuple):
    source: int  # kernel numbers
    target: int
    path: str
    is_long: bool


class Graph(NamedTuple):
    boxes: list[Box]
    edges: list[Edge]
    width: int
    height: int


def laid_out(kernels: Sequence[KernelReport]) -> Graph:
    cells = _cells(kernels)
    slowest = max((kernel.seconds for kernel in kernels if not kernel.is_prepack), default=0)
    boxes = []
    for kernel in kernels:
        row, column = cells[kernel.number - 1]
        heat = 0 if kernel.is_prepack else math.sqrt(kernel.seconds / slowest)
        boxes.append(
            Box(kernel, _GAP + column * (WIDTH + _GAP), 4 + row * (HEIGHT + _ROW_GAP), heat)
        )
    edges = [_edge(boxes[at], box) for box in boxes for at in box.kernel.info.producers]
    bottom = max((box.y for box in boxes), default=0) + HEIGHT
    return Graph(boxes, edges, _COLUMNS * (WIDTH + _GAP) + _GAP, bottom + 4)


def _cells(kernels: Sequence[KernelReport]) -> dict[int, tuple[int, int]]:
    """The row and column of each kernel: below its producers, and as near to them as is free."""
    cells: dict[int, tuple[int, int]] = {}
    taken: set[tuple[int, int]] = set()
    lowest = 0
    for kernel in sorted(kernels, key=lambda kernel: not kernel.is_prepack):
        above = [cells[at] for at in kernel.info.producers]
        first = max([lowest - 1, 0, *(row + 1 for row, _ in above)])
        near = [column for row, column in above if row >= first - _NEAR]
        middle = statistics.fmean(near or [(_COLUMNS - 1) / 2])
        columns = sorted(range(_COLUMNS), key=lambda column: abs(column - middle))
        choices = ((row, column) for row in itertools.count(first) for column in columns)
        cell = cells[kernel.number - 1] = next(itertools.filterfalse(taken.__contains__, choices))
        taken.add(cell)
        lowest = max(lowest, cell[0])
    return cells


def _edge(source: Box, target: Box) -> Edge:
    x1, y1, x2, y2 = source.x + WIDTH // 2, source.y + HEIGHT, target.x + WIDTH // 2, target.y

    def bend(from_x: int, y: int, to_x: int) -> str:
        middle = y + _ROW_GAP // 2
        return f"C{from_x} {middle} {to_x} {middle} {to_x} {y + _ROW_GAP}"

    is_long = y2 - y1 > _ROW_GAP
    if is_long:
        gap = source.x + WIDTH if x2 > x1 else source.x - _GAP
        lane = gap + 5 + 4 * (source.kernel.number % _LANES)
        path = f"{bend(x1, y1, lane)}V{y2 - _ROW_GAP}{bend(lane, y2 - _ROW_GAP, x2)}"
    else:
        path = bend(x1, y1, x2)
    return Edge(source.kernel.number, target.kernel.number, f"M{x1} {y1}{path}", is_long)
