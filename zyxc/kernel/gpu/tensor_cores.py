"""A contraction's panels and sums as tensor cores take them.

Their unit is a square of 8×8, which a subgroup of 32 threads holds: thread `t` has the elements
`2 * (t % 4)` and the next of row `t // 4`, as one word if they are narrow. An operand's rows run
along the depth. One instruction takes 16 rows by 16 steps of the left operand and 8 columns by 16
steps of the right, and adds to 16×8 sums.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from zyxc.kernel.computation import Fold
from zyxc.kernel.dots import narrow_source
from zyxc.kernel.gpu.grid import Thread
from zyxc.kernel.gpu.panels import Matrices, Operand, Panel, Stage
from zyxc.kernel.gpu.registers import Spread
from zyxc.kernel.index import Index
from zyxc.kernel.loops import Kind, Value

_SQUARE = 8
_BLOCK = 2 * _SQUARE  # the side of the four squares that are loaded together
_DOWN, _ACROSS = 8, 4  # a subgroup's threads, as they hold a square
_BANK_ELEMENTS = 64  # that fill every bank of a group's memory once
# The schedule in which a group is one subgroup, with one block of sums.
LEAST = {"down": _DOWN, "across": _ACROSS, "rows": 2, "columns": 4, "depth": _BLOCK}


def narrow_operands(matrices: Matrices) -> tuple[Operand, Operand] | None:
    """What both operands were widened from, if that is F16 for both or BF16 for both."""
    _, _, left, right = matrices
    first, second = narrow_source(left.value), narrow_source(right.value)
    if first and second and first.dtype is second.dtype and first.dtype.is_half:
        return replace(left, value=first), replace(right, value=second)
    return None


class CorePanel(Panel):
    """Lies in lines as its operand does, since a square can be transposed as it is loaded.

    Each line is rotated by some rows of a square, so that the rows of any square, and any eight
    that are written together, fall in different banks.
    """

    @property
    def size(self) -> int:
        return self.steps * self.extent

    @property
    def nbytes(self) -> int:
        return self.size * self.operand.value.dtype.itemsize

    @property
    def is_transposed(self) -> bool:
        return False

    @property
    def _length(self) -> int:
        return self.steps if self.operand.lies_along_depth else self.extent

    def place(self, at: Index, step: Index) -> Index:
        line, within = (at, step) if self.operand.lies_along_depth else (step, at)
        rotation = line % _SQUARE // max(1, _BANK_ELEMENTS // self._length)
        piece = (within // _SQUARE + rotation) % (self._length // _SQUARE)
        return line * self._length + piece * _SQUARE + within % _SQUARE

    def position(self, element: Index) -> tuple[Index, Index]:
        line, within = element // self._length, element % self._length
        return (line, within) if self.operand.lies_along_depth else (within, line)


class CoreTile:
    """Each subgroup sums a rectangle of the group's block."""

    def __init__(self, thread: Thread, fold: Fold, rows: Spread, columns: Spread) -> None:
        self._builder = builder = thread.builder
        subgroup = thread.number // (_DOWN * _ACROSS)
        self._member = thread.number % (_DOWN * _ACROSS)
        height, width = _DOWN * rows.each, _ACROSS * columns.each
        abreast = columns.threads // _ACROSS  # subgroups across the block
        self._tops = [subgroup // abreast * height + at for at in range(0, height, _BLOCK)]
        self._sides = [subgroup % abreast * width + at for at in range(0, width, _SQUARE)]
        zero = builder.constant(0, fold.dtype, 4)
        self._sums = [[builder.mutable(zero) for _ in self._sides] for _ in self._tops]

    def add_product(self, left: Stage, right: Stage, turn: Index) -> None:
        """Of the two panels of `turn`."""
        builder, dtype = self._builder, left.panel.operand.value.dtype
        with builder.loop("block", left.panel.steps // _BLOCK, Kind.UNROLLED) as block:
            # The instruction takes the left squares by columns, and the right ones by rows.
            odd, late = self._member // _SQUARE % 2 * _SQUARE, self._member // _BLOCK * _SQUARE
            step = block * _BLOCK
            lefts = [self._words(left, turn, top + odd, step + late) for top in self._tops]
            pairs = (self._words(right, turn, side + late, step + odd) for side in self._sides[::2])
            rights = [half for words in pairs for half in (words[:2], words[2:])]
            for rows, sums in zip(lefts, self._sums, strict=True):
                for columns, total in zip(rights, sums, strict=True):
                    builder.assign(total, builder.multiply_squares(dtype, rows + columns, total))

    def _words(self, stage: Stage, turn: Index, at: Index, step: Index) -> list[Value]:
        """Of four squares. Each eight threads name one by its corner, and each of them a line."""
        line, is_along_depth = self._member % _SQUARE, stage.panel.operand.lies_along_depth
        at, step = (at + line, step) if is_along_depth else (at, step + line)
        row = stage.access(turn, at, step, _SQUARE)
        words = self._builder.load_squares(row, transposed=not is_along_depth)
        return [self._builder.lane(words, lane) for lane in range(words.lanes)]

    def results(self) -> Iterator[tuple[Index, Index, Value]]:
        """Each vector of sums, with its row and its first column in the block."""
        builder, row, column = self._builder, self._member // _ACROSS, self._member % _ACROSS * 2
        for (top, sums), square in itertools.product(
            zip(self._tops, self._sums, strict=True), (0, 1)
        ):
            for side, total in zip(self._sides, sums, strict=True):
                pair = builder.pack([builder.lane(total, 2 * square + at) for at in (0, 1)], 2)
                yield top + square * _SQUARE + row, side + column, pair
