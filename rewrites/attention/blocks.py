"""The steps that attention's two kernels for GPUs share.

A group holds one block of queries and one of keys in its memory. Its threads form a grid, and each
takes every few rows and columns of whatever is being loaded or multiplied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from zyxc.rewrites.attention.operands import Mask, Matrix, Operands, Variant

DOWN, ACROSS = 8, 16
_QUERIES_IN_A_VECTOR = 16
_MOST_SUMS = 32  # in the registers of one thread, for one product

# A row, a column, and a variable that holds the sum there.
Tile = list[tuple[Any, Any, Any]]


def block_sizes(match: Any, vectors: int, keys_per_block: int) -> tuple[int, int] | None:
    """Of queries and of keys: those asked for, or as near as memory and registers allow."""
    (*_, queries, width), (*_, keys, value_width) = (match.inputs[at].shape for at in (0, 2))
    widest, is_backward = max(width, value_width), len(match.outputs) > 1
    most_rows = _MOST_SUMS // math.ceil(widest / ACROSS) * DOWN
    rows = min(vectors * _QUERIES_IN_A_VECTOR, math.ceil(queries / DOWN) * DOWN, most_rows)
    columns = min(keys_per_block, math.ceil(keys / ACROSS) * ACROSS)
    while rows and match.threads >= DOWN * ACROSS:
        staged = (rows + columns) * (widest + 1) + rows * (columns + 1)
        words = staged * (1 + is_backward) + 4 * rows + DOWN * ACROSS
        sums = rows * columns // (DOWN * ACROSS) * (1 + is_backward)
        if 4 * words <= match.local_bytes and sums <= _MOST_SUMS:
            return rows, columns
        if columns > max(ACROSS, rows // 2):
            columns -= ACROSS
        else:
            rows -= DOWN
    return None


class Blocks(Operands):
    def __init__(self, match: Any, variant: Variant, vectors: int, keys_per_block: int) -> None:
        super().__init__(match, variant)
        sizes = block_sizes(match, vectors, keys_per_block)
        assert sizes
        self.rows, self.columns = sizes
        self._squares = self.kernel.local(DOWN * ACROSS)
        self._y: Any = None
        self._x: Any = None

    def local(self, rows: int, columns: int) -> Matrix:
        """One more column, so that a walk down the rows meets different banks."""
        return Matrix(self.kernel.local((rows, columns + 1)))

    def threads(self) -> Iterator[None]:
        for place in self.kernel.threads(DOWN, ACROSS):
            self._y, self._x = place
            yield

    def cells(self, rows: int, columns: int) -> Iterator[tuple[Any, Any]]:
        """This thread's share of a matrix, with neighbours side by side."""
        for flat in self.kernel.range(self._y * ACROSS + self._x, rows * columns, DOWN * ACROSS):
            cell = flat.clamp(0, rows * columns - 1)
            yield cell // columns, cell % columns

    def own_row(self) -> Iterator[Any]:
        """A query of the block, for as many threads as there are of those."""
        return (row for row, _ in self.cells(self.rows, 1))

    def stage(self, target: Matrix, source: Matrix, first: Any) -> None:
        """From row `first` on. Rows beyond the source's end become zeros."""
        length, width = source.shape
        for row, column in self.cells(target.shape[0], width):
            value = source[(first + row).clamp(0, length - 1), column]
            target[row, column] = self.kernel.where(first + row < length, value, 0.0)

    def zeros(self, rows: int, columns: int) -> Tile:
        """This thread's part of a result. Its columns may lie beyond the last."""
        places = itertools.product(range(0, rows, DOWN), range(0, columns, ACROSS))
        return [(self._y + y, self._x + x, self.kernel.variable(0.0)) for y, x in places]

    def add_product(self, tile: Tile, left: Matrix, right: Matrix, depth: int, width: int) -> Tile:
        across = math.ceil(width / ACROSS)
        for step in self.kernel.range(depth):
            lefts = [left[row, step] for row, _, _ in tile[::across]]
            rights = [right[step, column.minimum(width - 1)] for _, column, _ in tile[:across]]
            for (a, b), (_, _, total) in zip(itertools.product(lefts, rights), tile, strict=True):
                total.assign(self.kernel.fma(a, b, total))
        return tile

    def pairs(self, queries: Matrix, keys: Matrix, depth: int) -> Tile:
        """The product of each query's row with each key's."""
        tile = self.zeros(self.rows, self.columns)
        return self.add_product(tile, queries, keys.transposed, depth, self.columns)

    def each_inside(self, tile: Tile, target: Matrix, first: Any) -> Iterator[tuple[Any, ...]]:
        """The tile's row, the target's row and column, and the sum, wherever the target has one."""
        length, width = target.shape
        for row, column, total in tile:
            with self.kernel.when((first + row < length) & (column < width)):
                yield row, (first + row, column), total

    def is_visible(self, head: Sequence[Any], query: Any, key: Any) -> Any:
        exists, mask = key < self.keys, self.variant.mask
        if mask is Mask.CAUSAL:
            return exists & (key <= query)
        if mask in (Mask.KEEP, Mask.FILL):
            flag = self._mask_at(head, query, key)
            return exists & (flag if mask is Mask.KEEP else ~flag)
        return exists

    def score(self, product: Any, head: Sequence[Any], query: Any, key: Any) -> Any:
        score = product * self.scale
        if self.variant.mask is Mask.ADD:
            score += self._mask_at(head, query, key)
        return self.kernel.where(self.is_visible(head, query, key), score, -math.inf)

    def _mask_at(self, head: Sequence[Any], query: Any, key: Any) -> Any:
        mask = self.matrix(self.inputs[3], head)
        return mask[query.clamp(0, mask.shape[0] - 1), key.clamp(0, self.keys - 1)]

    def raise_peak(self, scores: Matrix, row: Any, peaks: Any) -> tuple[Any, Any]:
        """What to take from the row's scores, and how the sums under its earlier peak fade."""
        kernel, before = self.kernel, peaks[row]
        peak = kernel.variable(before)
        for key in kernel.range(self.columns):
            # This passes over a NaN, which reaches the result through its exponential.
            peak.assign(kernel.where((score := scores[row, key]) > peak, score, peak))
        peaks[row] = peak
        return self.shift(peak), (before - self.shift(peak)).exp()

    def shift(self, peak: Any) -> Any:
        return self.kernel.where(peak == -math.inf, 0.0, peak)

    def may_skip(self, matrices: Sequence[Matrix]) -> Any:
        """Whether the keys that a causal mask hides can be left out. Call it outside `threads`.

        A hidden key has the weight 0, and 0 times infinity is NaN, so all values must be tame.
        """
        kernel = self.kernel
        if self.variant.mask is not Mask.CAUSAL or self.keys <= self.columns:
            return None
        for _ in self.threads():
            squares = kernel.variable(0.0)
            for matrix in matrices:
                for cell in self.cells(*matrix.shape):
                    squares.assign(kernel.fma(value := matrix[cell], value, squares))
            self._squares[self._y * ACROSS + self._x] = squares
        for _ in kernel.threads(1):
            total = kernel.variable(0.0)
            for thread in kernel.range(DOWN * ACROSS):
                total += self._squares[thread]
            self._squares[0] = total
        return self.are_tame(self._squares[0])

    def stop(self, first: Any, may_skip: Any) -> Any:
        """The end of the keys for the block of queries from `first`."""
        if may_skip is None:
            return self.keys
        reach = (first + self.rows).clamp(0, self.keys)
        return self.kernel.where(may_skip, reach, self.keys).clamp(0, self.keys)
