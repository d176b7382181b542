"""How a contraction is cut up: its axes sorted by role, and the blocks that a schedule gives."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace

from zyxc.kernel.computation import Computation, Element, Expression, Fold, walk
from zyxc.kernel.dots import WORD, Dot
from zyxc.kernel.index import Variable, ceil_div, volume
from zyxc.kernel.nest import Blocks, Span
from zyxc.kernel.site import Site
from zyxc.kernel.target import Target, balance, stride_along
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
    dot: Dot | None = None  # With one, `left` and `right` are the narrow operands.

    @classmethod
    def along(cls, computation: Computation, column: Variable) -> Roles | None:
        """The roles with vectors along `column`, if that leaves a matrix on either side."""
        (fold,) = computation.folds
        left, right = sorted(fold.factors, key=lambda factor: column in factor.axes)
        rows = [axis for axis in computation.kept if axis not in right.axes]
        if column not in right.axes - left.axes or not rows:
            return None
        rows.sort(key=lambda axis: -widest_stride(left, axis))
        depth = sorted(computation.reduced, key=lambda axis: -widest_stride(left, axis))
        outer = [axis for axis in computation.kept if axis not in (*rows, column)]
        outer.sort(key=lambda axis: axis not in left.axes)
        return cls(fold, left, right, outer, rows, column, depth)

    def using(self, dot: Dot) -> Roles:
        return replace(self, left=dot.left, right=dot.right, dot=dot)

    @property
    def per_word(self) -> int:
        """The steps along the innermost axis of depth that the tile takes at once."""
        return WORD.itemsize // self.left.dtype.itemsize if self.dot else 1

    @property
    def depth_words(self) -> list[int]:
        """The extents of the axes of depth, with the innermost counted in words."""
        *outer, innermost = (axis.extent for axis in self.depth)
        return [*outer, ceil_div(innermost, self.per_word)]

    @property
    def is_left_readable(self) -> bool:
        """Whether the tile can take `left` from where it lies."""
        left = self.left
        return isinstance(left, Element) and (
            not self.dot or stride_along(left, self.depth[-1]) == 1
        )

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
    def is_depth_outermost(self) -> bool:
        """Whether both operands lie that way, as in a weight's gradient, a sum over the batch."""
        return all(
            widest_stride(operand, self.depth[0]) > widest_stride(operand, axis)
            for operand, axis in ((self.left, self.rows[0]), (self.right, self.column))
        )

    @functools.cached_property
    def is_left_transposed(self) -> bool:
        """Whether `left` lies along the rows, not along the depth."""
        return (
            widest_stride(self.left, self.depth[-1]) > 1 == widest_stride(self.left, self.rows[-1])
        )


class Tiling:
    """Tasks of a block of rows by a block of columns, each summed one block of depth at a time."""

    def __init__(self, roles: Roles, schedule: Schedule, target: Target, lanes: int) -> None:
        self.roles, self.schedule, self.target, self.lanes = roles, schedule, target, lanes
        self.height, self.width = schedule["rows"], schedule["vectors"] * lanes  # of a tile
        threads, divide, batch = schedule["threads"], schedule["divide"], volume(roles.outer)

        # `steps` divides the depth axis numbered `cut`; a block has the later ones whole.
        depth, words, cut = roles.depth, roles.depth_words, 0
        while cut + 1 < len(depth) and math.prod(words[cut + 1 :]) > schedule["depth"]:
            cut += 1
        count = ceil_div(words[cut], schedule["depth"] // math.prod(words[cut + 1 :]))
        parts = threads if divide == BY_DEPTH else 1
        count = ceil_div(count, parts) * parts if cut == 0 else count
        self.cut = cut
        multiple, per_word = (lanes, roles.per_word) if cut + 1 == len(depth) else (1, 1)
        self.steps = Blocks.even(depth[cut].extent, count, multiple * per_word)
        self.block_depth = self.steps.size // per_word * math.prod(words[cut + 1 :])  # in words
        self.depth_block = Variable("k", volume(depth[:cut]) * self.steps.number)
        # The threads that each take some of the blocks of depth.
        self.depth_parts = min(parts, self.depth_block.extent)
        self.is_summed_in_memory = self.depth_block.extent > self.depth_parts

        # Sums wait in memory between blocks of depth, so only then does the height need a bound.
        height, width = volume(roles.rows), roles.column.extent
        row_count = ceil_div(height, schedule["height"]) if self.is_summed_in_memory else 1
        counts = [row_count, ceil_div(width, max(schedule["width"], self.width))]
        tiles = ceil_div(height, self.height), ceil_div(width, self.width)
        while divide != BY_DEPTH and balance(batch * math.prod(counts), threads) < 0.97:
            # Once there is a task for every tile one way, the other way is divided too.
            is_exhausted = counts[divide] >= tiles[divide] and math.prod(counts) < threads
            counts[1 - divide if is_exhausted else divide] += 1
        self.rows = Blocks.even(height, counts[BY_ROWS], self.height)
        self.columns = Blocks.even(width, counts[BY_COLUMNS], self.width)
        self.row_block = Variable("m", self.rows.number)
        self.column_block = Variable("n", self.columns.number)
        self.tasks = self.depth_parts * batch * self.rows.number * self.columns.number

    def rows_at(self, site: Site) -> Span:
        return self.rows.span(site.axes[self.row_block])

    def columns_at(self, site: Site) -> Span:
        return self.columns.span(site.axes[self.column_block])

    @property
    def busy(self) -> float:
        """The share of the threads' time that the tasks fill."""
        threads, blocks = self.schedule["threads"], self.depth_block.extent
        rows, columns = (
            [min(cut.size, cut.extent - start) for start in range(0, cut.extent, cut.size)]
            for cut in (self.rows, self.columns)
        )
        if self.schedule["divide"] == BY_COLUMNS:
            rows, columns = columns, rows
        if self.depth_parts > 1:
            steps = self.steps.extent * volume(self.roles.depth[: self.cut])
            return steps / (threads * ceil_div(blocks, self.depth_parts) * self.steps.size)
        if self.tasks > 64 * threads:
            return 1.0
        sizes = [one * other for one in rows for other in columns] * volume(self.roles.outer)
        ends = [len(sizes) * part // threads for part in range(threads + 1)]
        fullest = max(sum(sizes[start:stop]) for start, stop in itertools.pairwise(ends))
        return sum(sizes) / (threads * fullest)
