"""The steps that attention's two kernels for the CPU share.

A group works on one block of queries at a time, which lie side by side in the lanes of a few
vectors. Scores are therefore held as (key, query): the softmax never crosses lanes, and keys and
values are read where they are, one number at a time, whatever their sizes.
"""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from zyxc import DType
from zyxc.kernel.index import ceil_div
from zyxc.rewrites.attention.operands import Mask, Matrix, Operands, Variant


@dataclass(frozen=True)
class PerQuery:
    """A number for each query of a block, in vectors that are looked up by their column."""

    vectors: list[Any]
    lanes: int

    def __getitem__(self, column: slice) -> Any:
        return self.vectors[column.start // self.lanes]

    def __setitem__(self, column: slice, value: Any) -> None:
        if value is not self[column]:
            self[column].assign(value)


class Tiles(Operands):
    def __init__(self, match: Any, variant: Variant, vectors: int, keys_per_block: int) -> None:
        super().__init__(match, variant)
        lanes = self.kernel.lanes
        self.vectors = min(vectors, ceil_div(self.queries, lanes))
        self.block = self.vectors * lanes
        self.columns = self.slices(self.block)
        # A tile's sums take half of the registers, or three quarters.
        has_32_registers = lanes == 16 or platform.machine() in ("aarch64", "arm64")
        self.rows = 8 if self.vectors < (4 if has_32_registers else 2) else 4
        self.keys_per_block = self.whole_tiles(min(keys_per_block, self.keys))
        self._queries = self.local(self.width)
        self._mask: Any = None
        self._staged_mask: Any = None
        if variant.mask.is_input and self.inputs[3].shape[-2] > 1:
            self._staged_mask = self.local(self.keys)

    def local(self, rows: int) -> Matrix:
        """Memory with a column for each query of the block."""
        return Matrix(self.kernel.local((rows, self.block)))

    def whole_tiles(self, keys: Any) -> Any:
        return (keys + (self.rows - 1)) // self.rows * self.rows

    def slices(self, count: int) -> list[slice]:
        """Vectors that cover `count` elements."""
        lanes = self.kernel.lanes
        return [slice(at, min(at + lanes, count)) for at in range(0, count, lanes)]

    def strips(self, size: int, step: int, count: Any = None) -> Iterator[tuple[Any, int]]:
        """The start and length of each strip of an axis of `size`, or of `count` of its elements.

        A `count` is a multiple of `step` unless it reaches the axis' end.
        """
        kernel, rest = self.kernel, size % step
        count = size if count is None else count
        if size >= step:
            for start in kernel.range(0, count - (step - 1), step):
                yield start, step
        if rest and isinstance(count, int):
            yield size - rest, rest
        elif rest:
            with kernel.when((count % step > 0) & (count >= rest)):
                yield count - rest, rest

    def key_blocks(self, stop: Any) -> Iterator[tuple[Any, Any]]:
        for start in self.kernel.range(0, stop, self.keys_per_block):
            yield start, (stop - start).clamp(0, self.keys_per_block)

    def variables(self, initial: float) -> PerQuery:
        return self.each(lambda _: self.kernel.variable(initial, self.kernel.lanes))

    def each(self, function: Callable[[slice], Any]) -> PerQuery:
        return PerQuery([function(column) for column in self.columns], self.kernel.lanes)

    def product(
        self, left: Matrix, right: Matrix, rows: int, depth: Any, width: int
    ) -> Iterator[tuple[int, slice, Any]]:
        """A corner of `left @ right`, summed in registers: each vector, with its row and column."""
        kernel, columns = self.kernel, self.slices(width)
        sums = [[kernel.variable(0.0, x.stop - x.start) for x in columns] for _ in range(rows)]
        for step in kernel.range(depth):
            vectors = [right[step, column] for column in columns]
            for row, line in enumerate(sums):
                number = left[row, step]
                for total, vector in zip(line, vectors, strict=True):
                    total.assign(kernel.fma(number, vector, total))
        for row, line in enumerate(sums):
            for column, total in zip(columns, line, strict=True):
                yield row, column, total

    def begin(self, head: Sequence[Any], first: Any) -> None:
        """Stage the block of queries from `first`, and its part of the mask."""
        self._first = first
        self.transpose_in(self._queries, self.matrix(self.inputs[0], head))
        if self.variant.mask.is_input:
            self._mask = self.matrix(self.inputs[3], head)
        if self._staged_mask is not None:
            self.transpose_in(self._staged_mask, self._mask)

    def transpose_in(self, target: Matrix, source: Matrix) -> None:
        """Lanes beyond the last query repeat it."""
        kernel, lanes = self.kernel, self.kernel.lanes
        for lane in kernel.range(0, self.block, lanes):
            rows = [(self._first + lane + row).clamp(0, self.queries - 1) for row in range(lanes)]
            for start, count in self.strips(source.shape[1], lanes):
                square = [source[row, start : start + count].to(DType.F32) for row in rows]
                for offset, column in enumerate(kernel.transpose(square)):
                    target[start + offset, lane : lane + lanes] = column

    def transpose_out(self, target: Matrix, source: Matrix, factors: Matrix | None = None) -> None:
        kernel, lanes = self.kernel, self.kernel.lanes
        for lane in kernel.range(0, self.block, lanes):
            for start, count in self.strips(target.shape[1], lanes):
                square = [source[start + at, lane : lane + lanes] for at in range(count)]
                if factors is not None:
                    square = [row * factors[0, lane : lane + lanes] for row in square]
                for offset, row in enumerate(kernel.transpose(square)):
                    with kernel.when((query := self._first + lane + offset) < self.queries):
                        target[query, start : start + count] = row

    def clear(self, matrix: Matrix) -> None:
        rows, width = matrix.shape
        for row in self.kernel.range(rows):
            for start, count in self.strips(width, self.kernel.lanes):
                matrix[row, start : start + count] = 0.0

    def is_tame(self, matrix: Matrix) -> Any:
        """Whether its elements are so small that no score made from them can overflow."""
        kernel, (rows, width) = self.kernel, matrix.shape
        columns = self.slices(width)
        sums = [kernel.variable(0.0, column.stop - column.start) for column in columns]
        for row in kernel.range(rows):
            for total, column in zip(sums, columns, strict=True):
                total.assign(kernel.fma(vector := matrix[row, column], vector, total))
        return self.are_tame(sum(total.sum() for total in sums))

    def stop(self, may_skip: Any) -> Any:
        """Where the block may stop, since all later keys are hidden from it.

        A hidden key has the weight 0, and 0 times infinity is NaN, so `may_skip` must vouch for
        what is skipped.
        """
        kernel, mask = self.kernel, self.variant.mask
        if mask is Mask.CAUSAL:
            reach = self._first + self.block
        elif mask in (Mask.KEEP, Mask.FILL):
            reach = self._reach()
        else:
            return self.keys
        reach = self.whole_tiles(reach).clamp(0, self.keys)
        return kernel.where(may_skip, reach, self.keys).clamp(0, self.keys)

    def _reach(self) -> Any:
        kernel = self.kernel
        zeros = kernel.arange(kernel.lanes) * 0
        reaches = self.each(lambda _: kernel.variable(zeros))
        for key in kernel.range(self.keys):
            for at in self.columns:
                reaches[at] = kernel.where(self._is_visible(key, at), key + 1, reaches[at])
        # A row with nothing visible may be NaN for every key.
        ends = (kernel.where(reach == 0, self.keys, reach) for reach in reaches.vectors)
        return functools.reduce(lambda a, b: a.maximum(b), ends).max()

    def _is_visible(self, key: Any, column: slice) -> Any:
        """For a causal or a Bool mask."""
        if self.variant.mask is Mask.CAUSAL:
            distance = (key - self._first - column.start).to(DType.I32)
            return self.kernel.arange(self.kernel.lanes) >= distance
        flag = self._mask_at(key, column)
        return flag != 0 if self.variant.mask is Mask.KEEP else flag == 0

    def _mask_at(self, key: Any, column: slice) -> Any:
        if self._staged_mask is None:
            return self._mask[0, key].to(DType.F32)
        return self._staged_mask[key, column]

    def scores(self, target: Matrix, k: Matrix, start: Any, count: Any, peaks: PerQuery) -> None:
        """Store the masked scores of `count` keys from `start`, and raise `peaks` to them."""
        kernel, mask = self.kernel, self.variant.mask
        for offset, rows in self.strips(self.keys, self.rows, count):
            tile = self.product(k.at(start + offset), self._queries, rows, self.width, self.block)
            for row, column, product in tile:
                score, key = product * self.scale, start + offset + row
                if mask is Mask.ADD:
                    score += self._mask_at(key, column)
                target[offset + row, column] = score = self.hidden(score, key, column, -math.inf)
                # This passes over a NaN, which reaches the result through its exponential.
                peaks[column] = kernel.where(score > peaks[column], score, peaks[column])

    def hidden(self, value: Any, key: Any, column: slice, otherwise: float) -> Any:
        if not self.may_hide:
            return value
        return self.kernel.where(self._is_visible(key, column), value, otherwise)

    def shifts(self, peaks: PerQuery) -> PerQuery:
        """What to take from scores, so that where all are -inf their exponentials are 0."""
        return self.each(lambda at: self.kernel.where(peaks[at] == -math.inf, 0.0, peaks[at]))

    def exponentiate(self, scores: Matrix, count: Any, shifts: PerQuery) -> PerQuery:
        """In place. Returns their sums."""
        sums = self.variables(0.0)
        for key in self.kernel.range(count):
            for column in self.columns:
                scores[key, column] = power = (scores[key, column] - shifts[column]).exp()
                sums[column] += power
        return sums
