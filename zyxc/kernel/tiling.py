"""How a contraction is cut up: its axes sorted by role, and the blocks that a schedule gives."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from zyxc.kernel.computation import Computation, Element, Expression, Fold, walk
from zyxc.kernel.index import Variable, ceil_div, volume
from zyxc.kernel.nest import Blocks
from zyxc.kernel.target import balance, stride_along
from zyxc.kernel.template import Schedule

# Values of the parameter `divide`: what threads share out when there are too few whole products.
BY_ROWS, BY_COLUMNS, BY_DEPTH = range(3)
# Values of the parameter `pack`: how the operand that is read in vectors gets into panels.
IN_PLACE, BY_BLOCK, AHEAD = range(3)


def elements_of(operand: Expression) -> list[Element]:
    return [part for part in walk([operand]) if isinstance(part, Element)]


def widest_stride(operand: Expression, axis: Variable) -> float:
    """The longest step in memory, among the operand's reads, for a step along `axis`."""
    strides = [stride_along(element, axis) for element in elements_of(operand)]
    return max((math.inf if stride is None else abs(stride) for stride in strides), default=0)


@dataclass(frozen=True)
class Roles:
    """A contraction seen as matrices: `left` is broadcast by row, `right` is read in vectors."""

    fold: Fold
    left: Expression
    right: Expression
    outer: list[Variable]
    rows: list[Variable]
    column: Variable
    depth: list[Variable]

    @classmethod
    def along(cls, computation: Computation, column: Variable) -> Roles | None:
        """The roles with vectors along `column`, if that leaves a matrix on either side."""
        (fold,) = computation.folds
        left, right = sorted(fold.factors, key=lambda factor: column in factor.axes)
        rows = [axis for axis in computation.kept if axis not in right.axes]
        if column in left.axes or not rows:
            return None
        rows.sort(key=lambda axis: -widest_stride(left, axis))
        depth = sorted(computation.reduced, key=lambda axis: -widest_stride(left, axis))
        outer = [axis for axis in computation.kept if axis not in (*rows, column)]
        outer.sort(key=lambda axis: axis not in left.axes)
        return cls(fold, left, right, outer, rows, column, depth)

    @functools.cached_property
    def is_right_steady(self) -> bool:
        elements = elements_of(self.right)
        return bool(elements) and all(element.buffer.is_steady for element in elements)

    @functools.cached_property
    def is_right_transposed(self) -> bool:
        """Whether `right` lies along the depth, so that packing it transposes squares."""
        return (
            widest_stride(self.right, self.column) > 1 == widest_stride(self.right, self.depth[-1])
        )

    @functools.cached_property
    def is_left_transposed(self) -> bool:
        """Whether `left` lies along the rows, not along the depth."""
        return (
            widest_stride(self.left, self.depth[-1]) > 1 == widest_stride(self.left, self.rows[-1])
        )


@dataclass(frozen=True)
class Tiling:
    """Tasks of a block of rows by a block of columns, each summed one block of depth at a time."""

    rows: Blocks
    columns: Blocks
    cut: int  # the depth axis that `steps` divides; a block has the later ones whole
    steps: Blocks
    depth_blocks: int
    depth_parts: int  # threads that each take some of the depth blocks
    tasks: int

    @classmethod
    def of(cls, roles: Roles, schedule: Schedule, lanes: int) -> Tiling:
        threads, divide, batch = schedule["threads"], schedule["divide"], volume(roles.outer)
        depth, cut = roles.depth, 0
        while cut + 1 < len(depth) and volume(depth[cut + 1 :]) > schedule["depth"]:
            cut += 1
        count = min(depth[cut].extent, ceil_div(volume(depth[cut:]), schedule["depth"]))
        parts = threads if divide == BY_DEPTH else 1
        count = ceil_div(count, parts) * parts if cut == 0 else count
        steps = Blocks.even(depth[cut].extent, count, lanes if cut + 1 == len(depth) else 1)
        depth_blocks = volume(depth[:cut]) * steps.number
        parts = min(parts, depth_blocks)

        height, width = volume(roles.rows), roles.column.extent
        tile_width = schedule["vectors"] * lanes
        # Sums wait in memory between depth blocks, so only then does the height need a bound.
        row_count = ceil_div(height, schedule["height"]) if depth_blocks > parts else 1
        counts = [row_count, ceil_div(width, max(schedule["width"], tile_width))]
        if divide != BY_DEPTH:
            while balance(batch * math.prod(counts), threads) < 0.94:
                counts[divide] += 1
        rows = Blocks.even(height, counts[BY_ROWS], schedule["rows"])
        columns = Blocks.even(width, counts[BY_COLUMNS], tile_width)
        tasks = parts * batch * rows.number * columns.number
        return cls(rows, columns, cut, steps, depth_blocks, parts, tasks)

    @property
    def is_summed_in_memory(self) -> bool:
        return self.depth_blocks > self.depth_parts

    def block_depth(self, roles: Roles) -> int:
        return self.steps.size * volume(roles.depth[self.cut + 1 :])
