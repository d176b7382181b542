"""Memory for intermediate values, which plans share unless they run at the same time."""

import weakref
from typing import NamedTuple

from zyxc.graph.dtypes import Array, DType
from zyxc.graph.host.memory import allocate

_WORTH_SHARING = 128 << 10


class _Block(NamedTuple):
    memory: Array
    address: int


# A list's methods are atomic, so this needs no lock, which a signal handler could deadlock on.
_idle: list[_Block] = []


def _pop() -> _Block | None:
    try:
        return _idle.pop()
    except IndexError:
        return None


def _free_blocks_of(nbytes: int) -> None:
    blocks = list(iter(_pop, None))
    _idle.extend(block for block in blocks if block.memory.nbytes != nbytes)


class Arena:
    """One plan's claim. A block is as large as the largest plan that used it, and dies with it."""

    def __init__(self, nbytes: int) -> None:
        self.is_shared = nbytes >= _WORTH_SHARING
        self._nbytes = nbytes
        self._block: _Block | None = None
        if self.is_shared:
            weakref.finalize(self, _free_blocks_of, nbytes).atexit = False

    def take(self) -> int:
        """The address of memory that is this plan's alone until `give_back`."""
        block = self._block or (_pop() if self.is_shared else None)
        if block is None or block.memory.nbytes < self._nbytes:
            block = None  # It is freed before the next one is allocated.
            memory = allocate((self._nbytes,), DType.U8)
            block = _Block(memory, memory.ctypes.data)
        self._block = block
        return block.address

    def give_back(self) -> None:
        if self.is_shared and (block := self._block):
            self._block = None
            _idle.append(block)
