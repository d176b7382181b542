"""A GPU GEMM on tensor cores: swizzled shared memory, fragment loads (ldmatrix) and MMA.

A fragment is an 8×8 matrix that a warp of 32 threads holds: thread `t` has the elements
`2 * (t % 4)` and the next of row `t // 4`, as one word if they are narrow. An operand's rows run
along K. One MMA instruction has M = 16, N = 8 and K = 16.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from zyxc.kernel.dot_instructions import narrow_source
from zyxc.kernel.gpu.grid import Thread
from zyxc.kernel.gpu.register_tile import ThreadLayout
from zyxc.kernel.gpu.shared_tiles import GpuGemmView, Operand, SharedTile, TileLayout
from zyxc.kernel.ir.computation import Reduce
from zyxc.kernel.ir.index import Index
from zyxc.kernel.ir.loops import Kind, Value

_FRAGMENT = 8
_BLOCK = 2 * _FRAGMENT  # the side of the four fragments that are loaded together
_WARP_M, _WARP_N = 8, 4  # a warp's threads, as they hold a fragment
_BANK_ELEMENTS = 64  # that fill every bank of shared memory once
# The schedule in which a group is one warp, with one block of accumulators.
MIN_MMA_SCHEDULE = {"down": _WARP_M, "across": _WARP_N, "rows": 2, "columns": 4, "depth": _BLOCK}


def narrow_operands(view: GpuGemmView) -> tuple[Operand, Operand] | None:
    """A and B before they were widened, if both were F16 or both were BF16."""
    a, b = narrow_source(view.a.value), narrow_source(view.b.value)
    if a and b and a.dtype is b.dtype and a.dtype.is_half:
        return replace(view.a, value=a), replace(view.b, value=b)
    return None


class SwizzledLayout(TileLayout):
    """Keeps the operand's own order of axes, since a fragment can be transposed as it is loaded.

    Each line is rotated by a multiple of 8 elements, so that neither the rows of a fragment nor
    any eight that are written together have bank conflicts.
    """

    @property
    def size(self) -> int:
        return self.k_extent * self.extent

    @property
    def nbytes(self) -> int:
        return self.size * self.operand.value.dtype.itemsize

    @property
    def is_transposed(self) -> bool:
        return False

    @property
    def _line_length(self) -> int:
        return self.k_extent if self.operand.is_k_innermost else self.extent

    def offset(self, mn: Index, k: Index) -> Index:
        line, within = (mn, k) if self.operand.is_k_innermost else (k, mn)
        rotation = line % _FRAGMENT // max(1, _BANK_ELEMENTS // self._line_length)
        chunk = (within // _FRAGMENT + rotation) % (self._line_length // _FRAGMENT)
        return line * self._line_length + chunk * _FRAGMENT + within % _FRAGMENT

    def position(self, element: Index) -> tuple[Index, Index]:
        line, within = element // self._line_length, element % self._line_length
        return (line, within) if self.operand.is_k_innermost else (within, line)


class MmaTile:
    """A warp's accumulators: a rectangle of the group's block."""

    def __init__(self, thread: Thread, reduction: Reduce, m: ThreadLayout, n: ThreadLayout) -> None:
        self._builder = builder = thread.builder
        warp, self._lane = thread.number // (_WARP_M * _WARP_N), thread.number % (_WARP_M * _WARP_N)
        height, width = _WARP_M * m.per_thread, _WARP_N * n.per_thread
        n_warps = n.threads // _WARP_N
        self._m_starts = [warp // n_warps * height + at for at in range(0, height, _BLOCK)]
        self._n_starts = [warp % n_warps * width + at for at in range(0, width, _FRAGMENT)]
        zero = builder.constant(0, reduction.dtype, 4)
        self._sums = [[builder.mutable(zero) for _ in self._n_starts] for _ in self._m_starts]

    def add_product(self, a: SharedTile, b: SharedTile, k_tile: Index) -> None:
        builder, dtype = self._builder, a.layout.operand.value.dtype
        with builder.loop("block", a.layout.k_extent // _BLOCK, Kind.UNROLLED) as block:
            # MMA takes A's fragments in column-major order, and B's in row-major order.
            minor, major = self._lane // _FRAGMENT % 2 * _FRAGMENT, self._lane // _BLOCK * _FRAGMENT
            k = block * _BLOCK
            a_blocks = [self._fragments(a, k_tile, m + minor, k + major) for m in self._m_starts]
            pairs = (self._fragments(b, k_tile, n + major, k + minor) for n in self._n_starts[::2])
            b_blocks = [half for words in pairs for half in (words[:2], words[2:])]
            for a_words, sums in zip(a_blocks, self._sums, strict=True):
                for b_words, total in zip(b_blocks, sums, strict=True):
                    builder.assign(total, builder.mma(dtype, a_words + b_words, total))

    def _fragments(self, tile: SharedTile, k_tile: Index, mn: Index, k: Index) -> list[Value]:
        """Load four. Each eight threads pass the corner of one, and address a row of it each."""
        line, is_k_innermost = self._lane % _FRAGMENT, tile.layout.operand.is_k_innermost
        mn, k = (mn + line, k) if is_k_innermost else (mn, k + line)
        row = tile.access(k_tile, mn, k, _FRAGMENT)
        words = self._builder.load_fragments(row, transposed=not is_k_innermost)
        return [self._builder.lane(words, lane) for lane in range(words.lanes)]

    def results(self) -> Iterator[tuple[Index, Index, Value]]:
        """Each vector of accumulators, with its row and its first column in the block."""
        builder, row, column = self._builder, self._lane // _WARP_N, self._lane % _WARP_N * 2
        rows = zip(self._m_starts, self._sums, strict=True)
        for (m, sums), fragment in itertools.product(rows, (0, 1)):
            for n, total in zip(self._n_starts, sums, strict=True):
                pair = builder.pack([builder.lane(total, 2 * fragment + at) for at in (0, 1)], 2)
                yield m + fragment * _FRAGMENT + row, n + column, pair
