"""The threads of a group that share a row, and how they combine what each has found."""

from collections.abc import Mapping, Sequence

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.computation import Fold
from zyxc.kernel.gpu.grid import Thread
from zyxc.kernel.index import Index, fixed
from zyxc.kernel.loops import Access, Buffer, Space, Value

_RADIX = 16  # values that one thread combines between two barriers


def shared_bytes(dtype: DType, count: int) -> int:
    """Some devices give each element of a group's memory a whole word."""
    return count * max(4, dtype.itemsize)


class Team:
    """A group holds `count` teams of `size` members, which are neighbours unless `interleaved`."""

    def __init__(self, thread: Thread, size: int, interleaved: bool) -> None:
        self.size, self.count = size, thread.group_size // size
        self._builder, self._interleaved = thread.builder, interleaved
        if interleaved:
            self.member, self.number = thread.number // self.count, thread.number % self.count
        else:
            self.member, self.number = thread.number % size, thread.number // size

    def board(self, like: Value) -> Buffer:
        """Memory in which each member of each team can post one value."""
        size = self.size * self.count * like.lanes
        return self._builder.local("board", like.dtype, size, Space.GROUP)

    def slot(self, board: Buffer, member: Index) -> Access:
        lanes = board.size // (self.size * self.count)
        if self._interleaved:
            return Access(board, (member * self.count + self.number) * lanes, lanes)
        return Access(board, (self.number * self.size + member) * lanes, lanes)

    def combined(self, totals: Mapping[Fold, Value], subgroup: int) -> dict[Fold, Value]:
        """For every member, each fold over the whole team: within subgroups, then by a tree."""
        builder, member, width = self._builder, self.member, min(subgroup, self.size)
        totals = {fold: self._butterfly(fold.combine, x, width) for fold, x in totals.items()}
        posted = self.size // width
        if posted == 1 or not totals:
            return totals
        boards = {fold: self.board(total) for fold, total in totals.items()}
        for _ in builder.when(0 - member % width):
            for fold, board in boards.items():
                builder.store(self.slot(board, member // width), totals[fold])
        builder.barrier()
        while posted > _RADIX:
            posted //= _RADIX
            for _ in builder.when(posted - 1 - member):
                sources = [member + step * posted for step in range(_RADIX)]
                for fold, board in boards.items():
                    total = self._gathered(fold.combine, board, sources)
                    builder.store(self.slot(board, member), total)
            builder.barrier()
        sources = list(map(fixed, range(posted)))
        return {fold: self._gathered(fold.combine, boards[fold], sources) for fold in boards}

    def _butterfly(self, combine: Op, value: Value, width: int) -> Value:
        for bit in range(width.bit_length() - 1):
            value = self._builder.apply(combine, value, self._builder.exchange(value, 1 << bit))
        return value

    def _gathered(self, combine: Op, board: Buffer, members: Sequence[Index]) -> Value:
        slots = (self.slot(board, member) for member in members)
        values = [self._builder.load(slot, slot.width) for slot in slots]
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [self._builder.apply(combine, *pair) for pair in pairs]
        return values[0]
