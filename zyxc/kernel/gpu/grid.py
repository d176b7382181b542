"""Building a GPU function: its grid of groups and threads, barriers, shuffles and MMA."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.index import Index
from zyxc.kernel.ir.loops import Access, Barrier, Intrinsic, Kind, Value
from zyxc.kernel.template import LoopModule


class GpuBuilder(Builder):
    def barrier(self) -> None:
        """All threads of a group must reach it, so it must not be in a divergent branch."""
        self.emit(Barrier())

    def shuffle_xor(self, value: Value, distance: int) -> Value:
        """`value` from the thread whose number in the subgroup is this one's XOR `distance`."""
        result = Value(value.dtype, value.lanes)
        return self._define(Intrinsic.SHUFFLE_XOR, [value], result, distance)

    def load_fragments(self, row: Access, transposed: bool) -> Value:
        op = Intrinsic.LOAD_FRAGMENTS_TRANSPOSED if transposed else Intrinsic.LOAD_FRAGMENTS
        return self._define(op, (), Value(DType.I32, 4), row)

    def mma(self, dtype: DType, words: Sequence[Value], sums: Value) -> Value:
        op = Intrinsic.MMA_F16 if dtype is DType.F16 else Intrinsic.MMA_BF16
        return self._define(op, [*words, sums], Value(sums.dtype, sums.lanes))

    def bind(self, value: Value, extent: int) -> Index:
        """Clamps in I32 where it can, since 64-bit integers are slow or missing on GPUs."""
        if value.dtype is not DType.I32 or extent > 2**31:
            return super().bind(value, extent)
        value = self.apply(Op.MAX, value, self.constant(0, DType.I32))
        return self._bind(self.apply(Op.MIN, value, self.constant(extent - 1, DType.I32)), extent)


class Thread(NamedTuple):
    """The body of a grid's loops, which every thread runs."""

    builder: GpuBuilder
    group: Index
    number: Index  # within the group
    group_size: int


@contextmanager
def grid(module: LoopModule, groups: int, threads: int) -> Iterator[Thread]:
    builder = GpuBuilder(threads)
    module.functions.append(builder.function)
    with (
        builder.loop("group", groups, Kind.GROUP) as group,
        builder.loop("thread", threads, Kind.THREAD) as number,
    ):
        yield Thread(builder, group, number, threads)
