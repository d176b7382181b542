"""A GPU GEMM's operands A and B, and the cooperative loading of their tiles into shared memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.kernel.cpu.tiling import elements_of, max_stride
from zyxc.kernel.emitter import Emitter
from zyxc.kernel.gpu.grid import Thread
from zyxc.kernel.gpu.group_reduce import shared_bytes
from zyxc.kernel.gpu.live_space import LiveSpace
from zyxc.kernel.gpu.template import outermost_first
from zyxc.kernel.ir.computation import Computation, Expression, Reduce
from zyxc.kernel.ir.index import Index, Variable, ceil_div, fixed
from zyxc.kernel.ir.loops import Access, Space, Value

_PADDING = 4  # elements, so that a column of a tile has no bank conflicts
_WARP_K = 8  # steps of K that a warp loads from each row; with that padding, more would conflict
_MAX_UNROLLED_LOADS = 2


@dataclass(frozen=True)
class Operand:
    value: Expression
    axes: list[Variable]  # M for A, N for B
    k_axes: list[Variable]

    @functools.cached_property
    def is_k_innermost(self) -> bool:
        return max_stride(self.value, self.k_axes[-1]) < max_stride(self.value, self.axes[-1])

    @functools.cached_property
    def contiguous_elements(self) -> int:
        axis = (self.k_axes if self.is_k_innermost else self.axes)[-1]
        return axis.extent if max_stride(self.value, axis) == 1 else 1


class GpuGemmView(NamedTuple):
    """A contraction as A[M, K] @ B[K, N]. Of M and N, N is the inner one in the result."""

    reduction: Reduce
    batch_axes: list[Variable]
    a: Operand
    b: Operand

    @classmethod
    def of(cls, computation: Computation) -> GpuGemmView | None:
        """None unless the computation is one GEMM with an epilogue."""
        if not (reduction := computation.contraction):
            return None
        parallel = outermost_first(computation.parallel_axes, computation.accesses[:1])
        factors = reduction.factors
        loads = [element for factor in factors for element in elements_of(factor)]
        k_axes = outermost_first(computation.reduction_axes, loads)
        operands = [
            Operand(own, [axis for axis in parallel if axis in own.axes - other.axes], k_axes)
            for own, other in (factors, factors[::-1])
        ]
        if not all(operand.axes for operand in operands):
            return None
        a, b = sorted(operands, key=lambda operand: parallel.index(operand.axes[-1]))
        return cls(reduction, [axis for axis in parallel if axis not in (*a.axes, *b.axes)], a, b)


@dataclass(frozen=True)
class TileLayout:
    """The layout in shared memory of an operand's tile, with K outermost.

    An element is at `(mn, k)`, where `mn` counts along M for A and along N for B.
    """

    operand: Operand
    extent: int  # along M or N
    k_extent: int
    vector: int  # the most elements for a thread to load at once

    @property
    def size(self) -> int:
        return self.k_extent * (self.extent + (_PADDING if self.operand.is_k_innermost else 0))

    @property
    def nbytes(self) -> int:
        return shared_bytes(self.operand.value.dtype, self.size)

    @property
    def is_transposed(self) -> bool:
        """Relative to the operand's layout in global memory."""
        return self.operand.is_k_innermost

    @property
    def lanes(self) -> int:
        length = self.k_extent if self.operand.is_k_innermost else self.extent
        return math.gcd(self.vector, length, self.operand.contiguous_elements)

    def loads(self, threads: int) -> int:
        """How many each of a group's threads makes to fill the tile."""
        return ceil_div(self.extent * self.k_extent, self.lanes * threads)

    def offset(self, mn: Index, k: Index) -> Index:
        return k * (self.size // self.k_extent) + mn

    def position(self, element: Index) -> tuple[Index, Index]:
        """`(mn, k)` of an element, numbered in the order of loading, so that loads coalesce."""
        if not self.operand.is_k_innermost:
            return element % self.extent, element // self.extent
        run = min(self.k_extent, _WARP_K)
        line = element // run
        return line % self.extent, line // self.extent * run + element % run


class SharedTile:
    """Shared memory for `copies` tiles of an operand, from row or column `first` on."""

    def __init__(
        self,
        layout: TileLayout,
        copies: int,
        thread: Thread,
        emitter: Emitter,
        first: Index,
        spaces: tuple[LiveSpace, LiveSpace],
    ) -> None:
        """`spaces` number M or N, and K."""
        self._spaces = spaces
        self.layout, self._copies, self._thread, self._first = layout, copies, thread, first
        self._builder = thread.builder
        self._emitter = Emitter(thread.builder, layout.lanes, emitter.axes)
        self._load_count = layout.loads(thread.group_size)
        dtype = layout.operand.value.dtype
        self._buffer = self._builder.local("panel", dtype, copies * layout.size, Space.SHARED)

    def access(self, k_tile: Index, mn: Index, k: Index, width: int) -> Access:
        index = k_tile % self._copies * self.layout.size + self.layout.offset(mn, k)
        return Access(self._buffer, index, width)

    def fill(self, k_tile: Index, k_start: Index) -> None:
        """Copy a tile from global memory, with zeros for what is outside the operand."""
        for load in self._load_loop():
            in_tile, mn, k = self._position(load)
            for _ in self._builder.when(in_tile):
                self._store(k_tile, mn, k, self._load(mn, k_start + k))

    def prefetch(self, k_start: Index) -> list[Value]:
        """The first half of `fill`: this thread's part of the tile goes to its registers."""
        positions = (self._position(fixed(load)) for load in range(self._load_count))
        return [self._load(mn, k_start + k, in_tile) for in_tile, mn, k in positions]

    def commit(self, k_tile: Index, prefetched: Sequence[Value]) -> None:
        for load, value in enumerate(prefetched):
            in_tile, mn, k = self._position(fixed(load))
            for _ in self._builder.when(in_tile):
                self._store(k_tile, mn, k, value)

    def _load_loop(self) -> Iterator[Index]:
        if self._load_count <= _MAX_UNROLLED_LOADS:
            yield from map(fixed, range(self._load_count))
            return
        with self._builder.loop("trip", self._load_count) as load:
            yield load

    def _position(self, load: Index) -> tuple[Index, Index, Index]:
        """For this thread's load number `load`: the condition that it is needed, `mn` and `k`."""
        layout, item = self.layout, load * self._thread.group_size + self._thread.number
        count = layout.extent * layout.k_extent // layout.lanes
        return count - 1 - item, *layout.position(item * layout.lanes)

    def _load(self, mn: Index, k: Index, *conditions: Index) -> Value:
        builder, operand, lanes = self._builder, self.layout.operand, self.layout.lanes
        mn, block, (side, depth) = self._first + mn, self._emitter, self._spaces
        conditions += side.count - 1 - mn, depth.count - 1 - k
        if operand.is_k_innermost:
            emitter = depth.at(side.at(block, mn), k, lanes)
        else:
            emitter = side.at(depth.at(block, k), mn, lanes)
        if not depth.count.terms and all(condition.low >= 0 for condition in conditions):
            return emitter.vector(operand.value)
        value = builder.mutable(zero := builder.constant(0, operand.value.dtype, lanes))
        for _ in builder.when(*conditions):
            builder.assign(value, depth.where_live(emitter, emitter.vector(operand.value), zero))
        return builder.snapshot(value)

    def _store(self, k_tile: Index, mn: Index, k: Index, value: Value) -> None:
        builder = self._builder
        if not self.layout.is_transposed:
            builder.store(self.access(k_tile, mn, k, value.lanes), value)
            return
        for lane in range(value.lanes):
            builder.store(self.access(k_tile, mn, k + lane, 1), builder.lane(value, lane))
