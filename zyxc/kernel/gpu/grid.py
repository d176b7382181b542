"""Writing a function for a grid of groups of threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.builder import Builder
from zyxc.kernel.index import Index
from zyxc.kernel.loops import Access, Barrier, Intrinsic, Kind, Value
from zyxc.kernel.template import Built


class GpuBuilder(Builder):
    def barrier(self) -> None:
        """All threads of a group must reach it, so it belongs in no branch that they differ on."""
        self.emit(Barrier())

    def exchange(self, value: Value, distance: int) -> Value:
        """`value` in the subgroup's thread whose number differs in the bit `distance`."""
        return self._define(Intrinsic.EXCHANGE, [value], Value(value.dtype, value.lanes), distance)

    def load_squares(self, row: Access, transposed: bool) -> Value:
        op = Intrinsic.LOAD_SQUARES_TRANSPOSED if transposed else Intrinsic.LOAD_SQUARES
        return self._define(op, (), Value(DType.I32, 4), row)

    def multiply_squares(self, dtype: DType, words: Sequence[Value], sums: Value) -> Value:
        op = Intrinsic.MMA_F16 if dtype is DType.F16 else Intrinsic.MMA_BF16
        return self._define(op, [*words, sums], Value(sums.dtype, sums.lanes))

    def bind(self, value: Value, extent: int) -> Index:
        """As on a CPU, but 64-bit integers are slow here, or missing."""
        if value.dtype is not DType.I32 or extent > 2**31:
            return super().bind(value, extent)
        value = self.apply(Op.MAX, value, self.constant(0, DType.I32))
        return self._bound(self.apply(Op.MIN, value, self.constant(extent - 1, DType.I32)), extent)


class Thread(NamedTuple):
    """The place inside a grid's loops: what is written here, every thread runs."""

    builder: GpuBuilder
    group: Index
    number: Index  # within the group
    group_size: int


@contextmanager
def grid(built: Built, groups: int, threads: int) -> Iterator[Thread]:
    builder = GpuBuilder(threads)
    built.functions.append(builder.function)
    with (
        builder.loop("group", groups, Kind.GROUP) as group,
        builder.loop("thread", threads, Kind.THREAD) as number,
    ):
        yield Thread(builder, group, number, threads)
