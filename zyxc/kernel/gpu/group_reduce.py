"""Reductions across a group's threads: subgroup shuffles, then a tree in shared memory."""

from collections.abc import Mapping, Sequence

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.gpu.grid import Thread
from zyxc.kernel.ir.computation import Reduce
from zyxc.kernel.ir.index import Index, fixed
from zyxc.kernel.ir.loops import Access, Buffer, Space, Value

_RADIX = 16  # values that one thread combines between two barriers


def shared_bytes(dtype: DType, count: int) -> int:
    """Some devices give each element of shared memory a whole word."""
    return count * max(4, dtype.itemsize)


class Team:
    """The `size` threads that reduce a row, adjacent unless `interleaved`. A group has `count`."""

    def __init__(self, thread: Thread, size: int, interleaved: bool) -> None:
        self.size, self.count = size, thread.group_size // size
        self._builder, self._interleaved = thread.builder, interleaved
        if interleaved:
            self.member, self.number = thread.number // self.count, thread.number % self.count
        else:
            self.member, self.number = thread.number % size, thread.number // size

    def shared_slots(self, like: Value) -> Buffer:
        """Shared memory with a slot for each member of each team."""
        size = self.size * self.count * like.lanes
        return self._builder.local("board", like.dtype, size, Space.SHARED)

    def slot(self, shared: Buffer, member: Index) -> Access:
        lanes = shared.size // (self.size * self.count)
        if self._interleaved:
            return Access(shared, (member * self.count + self.number) * lanes, lanes)
        return Access(shared, (self.number * self.size + member) * lanes, lanes)

    def all_reduce(self, totals: Mapping[Reduce, Value], subgroup: int) -> dict[Reduce, Value]:
        """Reduce each total over the whole team. Every member gets the results."""
        builder, member, width = self._builder, self.member, min(subgroup, self.size)
        totals = {each: self._butterfly(each.combine, x, width) for each, x in totals.items()}
        remaining = self.size // width
        if remaining == 1 or not totals:
            return totals
        buffers = {reduction: self.shared_slots(total) for reduction, total in totals.items()}
        for _ in builder.when(0 - member % width):
            for reduction, shared in buffers.items():
                builder.store(self.slot(shared, member // width), totals[reduction])
        builder.barrier()
        while remaining > _RADIX:
            remaining //= _RADIX
            for _ in builder.when(remaining - 1 - member):
                sources = [member + step * remaining for step in range(_RADIX)]
                for reduction, shared in buffers.items():
                    total = self._reduce_slots(reduction.combine, shared, sources)
                    builder.store(self.slot(shared, member), total)
            builder.barrier()
        sources = list(map(fixed, range(remaining)))
        return {each: self._reduce_slots(each.combine, buffers[each], sources) for each in buffers}

    def _butterfly(self, combine: Op, value: Value, width: int) -> Value:
        for bit in range(width.bit_length() - 1):
            value = self._builder.apply(combine, value, self._builder.shuffle_xor(value, 1 << bit))
        return value

    def _reduce_slots(self, combine: Op, shared: Buffer, members: Sequence[Index]) -> Value:
        slots = (self.slot(shared, member) for member in members)
        values = [self._builder.load(slot, slot.width) for slot in slots]
        return self._builder.reduce_pairwise(combine, values)
