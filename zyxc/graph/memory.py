"""Host memory for values."""

import functools
import math
from collections.abc import Callable

import numpy as np

from zyxc.graph.dtypes import Array, DType
from zyxc.graph.node import Shape

CACHE_LINE = 64
_WORTH_ALIGNING = 2048


def allocate(shape: Shape, dtype: DType) -> Array:
    """An uninitialized array. Unless it is tiny, no vector load from it straddles cache lines."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _WORTH_ALIGNING:
        return np.empty(shape, dtype.numpy)
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + nbytes].view(dtype.numpy).reshape(shape)


def allocator(shape: Shape, dtype: DType) -> Callable[[], Array]:
    """`allocate` for one form, for where a microsecond counts."""
    if math.prod(shape) * dtype.itemsize < _WORTH_ALIGNING:
        return functools.partial(np.empty, shape, dtype.numpy)
    return functools.partial(allocate, shape, dtype)


def copied(array: Array, dtype: DType) -> Array:
    """A contiguous copy in native byte order, converted to `dtype`."""
    copy = allocate(array.shape, dtype)
    with np.errstate(all="ignore"):
        np.copyto(copy, array, casting="unsafe")
    return copy
