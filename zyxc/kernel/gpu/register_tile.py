"""A GPU GEMM's register tile: the accumulators of one thread, without tensor cores."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from zyxc.kernel.gpu.grid import Thread
from zyxc.kernel.gpu.shared_tiles import SharedTile
from zyxc.kernel.ir.computation import Reduce
from zyxc.kernel.ir.index import Index
from zyxc.kernel.ir.loops import Kind, Value
from zyxc.kernel.reductions import accumulate

_MAX_LANES = 4


class ThreadLayout(NamedTuple):
    """How threads divide a block's M or N.

    They are interleaved a vector at a time, so that adjacent threads read adjacent memory.
    """

    threads: int
    per_thread: int

    @property
    def extent(self) -> int:
        return self.threads * self.per_thread

    @property
    def lanes(self) -> int:
        return math.gcd(self.per_thread, _MAX_LANES)

    def vector_starts(self, thread: Index) -> list[Index]:
        vectors = range(self.per_thread // self.lanes)
        return [(thread + vector * self.threads) * self.lanes for vector in vectors]


class RegisterTile:
    def __init__(self, thread: Thread, reduction: Reduce, m: ThreadLayout, n: ThreadLayout) -> None:
        self._builder, self._reduction = thread.builder, reduction
        self._m, self._n = m, n
        self._m_starts = m.vector_starts(thread.number // n.threads)
        self._n_starts = n.vector_starts(thread.number % n.threads)
        zero = self._builder.constant(0, reduction.dtype, n.lanes)
        self._sums = [
            [self._builder.mutable(zero) for _ in self._n_starts] for _ in range(m.per_thread)
        ]

    def add_product(self, a: SharedTile, b: SharedTile, k_tile: Index) -> None:
        builder, reduction = self._builder, self._reduction

        def vectors(tile: SharedTile, k: Index, starts: list[Index], lanes: int) -> list[Value]:
            return [builder.load(tile.access(k_tile, at, k, lanes), lanes) for at in starts]

        with builder.loop("step", a.layout.k_extent, Kind.UNROLLED) as k:
            a_vectors = vectors(a, k, self._m_starts, self._m.lanes)
            b_vectors = vectors(b, k, self._n_starts, self._n.lanes)
            scalars = (builder.lane(x, lane) for x in a_vectors for lane in range(x.lanes))
            for scalar, sums in zip(scalars, self._sums, strict=True):
                for vector, total in zip(b_vectors, sums, strict=True):
                    builder.assign(total, accumulate(builder, reduction, total, [scalar, vector]))

    def results(self) -> Iterator[tuple[Index, Index, Value]]:
        """Each vector of accumulators, with its row and its first column in the block."""
        rows = (start + lane for start in self._m_starts for lane in range(self._m.lanes))
        for row, sums in zip(rows, self._sums, strict=True):
            for column, total in zip(self._n_starts, sums, strict=True):
                yield row, column, self._builder.snapshot(total)
