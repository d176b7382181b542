"""Host memory allocation, and the base class of arrays that are stored in another way."""

import abc
import collections
import functools
import math
import sys
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from zyxc.graph.dtypes import Array, DType
from zyxc.graph.limits import require_memory
from zyxc.graph.node import Shape

CACHE_LINE = 64
_WORTH_ALIGNING = 2048
_BLOCKS_KEPT = 3  # A loop holds a step's inputs and outputs, and often the previous step's.


class Resident(abc.ABC):
    """An array in a device's memory, or in another form. `np.asarray` fetches a copy of it."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype.numpy
        self.nbytes = math.prod(shape) * dtype.itemsize

    @abc.abstractmethod
    def read(self) -> Array: ...

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        return self.read()


Contents: TypeAlias = Array | Resident


def allocate(shape: Shape, dtype: DType) -> Array:
    """An uninitialized array. Unless it is tiny, no vector load from it straddles cache lines."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _WORTH_ALIGNING:
        return np.empty(shape, dtype.numpy)
    return np.ndarray(shape, dtype.numpy, *_aligned_block(nbytes))


def _aligned_block(nbytes: int) -> tuple[Array, int]:
    require_memory(nbytes, "an array")
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    return raw, -raw.ctypes.data % CACHE_LINE


def allocator(shape: Shape, dtype: DType) -> Callable[[], Array]:
    """`allocate` for one shape and dtype, which reuses blocks that are no longer referenced.

    The system's allocator would unmap large blocks, and each page would then fault again.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _WORTH_ALIGNING:
        return functools.partial(np.empty, shape, dtype.numpy)
    recent = collections.deque[tuple[Array, int]](maxlen=_BLOCKS_KEPT)

    def allocate_again() -> Array:
        block = next((block for block in recent if _refcount(block) == _UNUSED), None)
        if block is None:
            recent.append(block := _aligned_block(nbytes))
        return np.ndarray(shape, dtype.numpy, *block)

    return allocate_again


def _refcount(block: tuple[Array, int]) -> int:
    """Every array or view that is made from a block refers to it."""
    return sys.getrefcount(block[0])


_UNUSED = _refcount((np.empty(0), 0))


def copied(array: Array, dtype: DType) -> Array:
    """A contiguous copy in native byte order, converted to `dtype`."""
    copy = allocate(array.shape, dtype)
    with np.errstate(all="ignore"):
        np.copyto(copy, array, casting="unsafe")
    return copy
