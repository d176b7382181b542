"""One block of a tiled kernel: its graph, and where its values lie in the whole tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.graph import build
from zyxc.graph.dtypes import Scalar
from zyxc.graph.node import Node, Shape
from zyxc.graph.sizes.masks import Limits, holds
from zyxc.kernel.ir.index import ZERO, Index, Parameter, ceil_div, fixed, flatten, unflatten
from zyxc.kernel.lower.digits import Digit
from zyxc.kernel.lower.indexing import Position
from zyxc.kernel.tiled.axes import Axis


class Cut(NamedTuple):
    """An axis in blocks of `size`. If that does not divide it, the first two blocks overlap."""

    axis: Axis
    size: int
    number: Parameter

    @classmethod
    def of(cls, axis: Axis, size: int) -> Cut:
        return cls(axis, size, Parameter("block", ceil_div(axis.extent, size)))

    @property
    def overlap(self) -> int:
        return -self.axis.extent % self.size

    @property
    def start(self) -> Index:
        return (self.number.index * self.size - self.overlap).clamped(0, self.axis.extent)

    def live_count(self, size: Index | None) -> Index:
        """Of the blocks that reach into the first `size` elements, or by default all."""
        blocks = size and (size + (self.overlap + self.size - 1)) // self.size
        return blocks.at_most(self.number.extent) if blocks else fixed(self.number.extent)

    @property
    def length(self) -> Index:
        """Without what the next block has too."""
        return self.number.index.at_most(1) * self.overlap + (self.size - self.overlap)


class _Factor(NamedTuple):
    extent: int
    size: int
    cut: Cut | None = None


class Window:
    """The part of a tensor that belongs to one block."""

    def __init__(self, shape: Shape, digits: Iterable[tuple[Cut, Digit]]) -> None:
        self._factors = [[_Factor(size, size)] for size in shape]
        for cut, (axis, stride) in sorted(digits, key=lambda each: -each[1].stride):
            if axis >= 0:
                outer = self._factors[axis].pop().extent // (stride * cut.axis.extent)
                own = _Factor(cut.axis.extent, cut.size, cut)
                self._factors[axis] += [_Factor(outer, outer), own, _Factor(stride, stride)]
        self.shape = tuple(math.prod(x.size for x in factors) for factors in self._factors)

    def position(self, local: Position) -> Position:
        def index(at: Index, factors: Sequence[_Factor]) -> Index:
            digits = zip(unflatten(at, [x.size for x in factors]), factors, strict=True)
            moved = [digit + (x.cut.start if x.cut else ZERO) for digit, x in digits]
            return flatten(moved, [x.extent for x in factors])

        return tuple(map(index, local, self._factors))

    def length(self, cut: Cut) -> Index | None:
        """Of the axis that has `cut`, less the overlap. None if the overlap is not at its end."""
        factors = next(each for each in self._factors if any(x.cut is cut for x in each))
        first, *inner = (x for x in factors if x.size > 1)
        return cut.length * math.prod(x.size for x in inner) if first.cut is cut else None


class Block:
    """The core with a block's shapes. Its inputs, the `entries`, are windows on the other nodes."""

    def __init__(
        self,
        core: Iterable[Node],
        cuts: Sequence[Cut],
        columns: Axis | None,
        live: Mapping[Node, Limits],
    ) -> None:
        self._live = live
        self.own: dict[Node, Node] = {}  # for each node of the core
        self.whole: dict[Node, Node] = {}  # the reverse, for entries too
        self.windows: dict[Node, Window] = {}
        self.entries: set[Node] = set()
        self.columns: dict[Node, int] = {}  # the axis of a node's loops that they are
        self.has_plain_columns = columns is not None
        self._cuts, self._columns = cuts, columns
        self._entry = functools.cache(self._new_entry)
        for node in core:
            operands = tuple(self._operand(node, at) for at in range(len(node.inputs)))
            window = Window(node.shape, [(cut, cut.axis.loops[node]) for cut in cuts])
            dtype = node.dtype.accumulator if self.is_accumulated(node) else node.dtype
            self.own[node] = own = Node(node.op, operands, window.shape, dtype, node.attr)
            self.whole[own], self.windows[own] = node, window
            if columns and node in columns.loops:
                self.columns[own] = columns.loops[node].axis

    def is_accumulated(self, node: Node) -> bool:
        return any(cut.axis.loops[node].axis < 0 for cut in self._cuts)

    def _operand(self, node: Node, at: int) -> Node:
        operand, columns = node.inputs[at], self._columns
        column = columns.reads.get((node, at)) if columns else None
        if columns and column:
            self.has_plain_columns &= operand.shape[column.axis] == columns.extent
        if operand in self.own:
            return self.own[operand]
        reads = ((cut, cut.axis.reads.get((node, at))) for cut in self._cuts)
        return self._entry(operand, tuple((cut, digit) for cut, digit in reads if digit), column)

    def _new_entry(
        self, node: Node, digits: tuple[tuple[Cut, Digit], ...], column: Digit | None
    ) -> Node:
        return self._entry_at(node, Window(node.shape, digits), column)

    def limits(self, node: Node) -> Limits:
        return self._live.get(self.whole.get(node, node), ())

    def masked(self, value: Node, like: Node, fill: Scalar) -> Node:
        """`value`, which has the shape of `like`, with `fill` beyond the limits on that."""
        for limit in self.limits(like):
            is_inside = holds(limit, self.whole[like].shape)
            value = build.where(self._entry_at(is_inside, self.windows[like], None), value, fill)
        return value

    def _entry_at(self, node: Node, window: Window, column: Digit | None) -> Node:
        entry = build.placeholder(len(self.entries), window.shape, node.dtype)
        self.entries.add(entry)
        self.whole[entry], self.windows[entry] = node, window
        if column:
            self.columns[entry] = column.axis
        return entry

    def lengths(self, node: Node) -> Mapping[int, Index | None]:
        """For the loops of an accumulated node, which must not count an overlap twice."""
        found = {}
        for cut in (cut for cut in self._cuts if cut.overlap):
            at = next(at for at in range(len(node.inputs)) if (node, at) in cut.axis.reads)
            operand = self.own[node].inputs[at]
            found[cut.axis.loops[node].axis] = self.windows[operand].length(cut)
        return found
