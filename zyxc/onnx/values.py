"""What flows along a graph's edges.

An array is a value that is known while tracing, such as a shape, and `Sizes` is one that holds
sizes that vary. A tensor is computed by each call. A list is a sequence of those, and None is an
empty optional or an input left out.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper

from zyxc.graph.dtypes import Array, DType, as_dtype
from zyxc.graph.node import Shape
from zyxc.graph.sizes.symbols import Size, bounds, fixed, is_zero
from zyxc.tensor.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Sizes:
    entries: tuple[Any, ...]
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        numbers = list(map(fixed, self.entries))
        return np.array(numbers, dtype or self.dtype.numpy).reshape(self.shape)


class NotKnown(Exception):
    """Tracing needs a value that depends on the values `names`, or if none, on a random draw."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


Known: TypeAlias = np.ndarray | Sizes
Value: TypeAlias = Tensor | Known

_read_check = ContextVar[Callable[[Tensor], None] | None]("read_check", default=None)

# Constants of more elements stay tensors, so that a plan may fuse them instead of storing them.
LARGEST_KNOWN = 4096

DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}


def type_name(code: int) -> str:
    """What ONNX calls an element type."""
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code) if known else str(code)


def dtype_of(value: Value) -> DType:
    return as_dtype(value.dtype)


def constant(array: Array) -> Value:
    return array if array.size <= LARGEST_KNOWN else Tensor(array)


def known(entries: Sequence[Any], shape: Shape, dtype: DType) -> Known | None:
    """None if `dtype` may not hold one of the entries exactly."""
    if any(each is None for each in entries):
        return None
    if dtype is DType.Bool:
        return np.array([not is_zero(each) for each in entries], bool).reshape(shape)
    limit = 2 ** (11 if dtype is DType.F16 else 8 if dtype.is_half else 24)
    least, greatest = (-limit, limit) if dtype.is_float else dtype.bounds
    if not all(least <= low and high <= greatest for low, high in map(bounds, entries)):
        return None
    if any(isinstance(each, Size) for each in entries):
        return Sizes(tuple(entries), shape, dtype)
    return np.array(entries, dtype.numpy).reshape(shape)


def entries_of(value: Value) -> list[Any]:
    """The elements in order. Floats that are whole become integers, as sizes are."""
    if isinstance(value, Sizes):
        return list(value.entries)
    numbers = as_array(value).reshape(-1).tolist()
    return [int(each) if each % 1 == 0 else each for each in numbers]


def as_tensor(value: Value) -> Tensor:
    """An array of one number becomes a literal, which rules and patterns can see."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Sizes):
        scalars = [Tensor.full((), each, value.dtype) for each in value.entries]
        return Tensor.stack(scalars).reshape(value.shape)
    bits = value.reshape(-1).view(dtype_of(value).unsigned.numpy)
    if bits.size and (bits == bits[0]).all() and (number := value.item(0)) == number:
        return Tensor.full(value.shape, number, value.dtype)
    return Tensor(value)


def as_array(value: Value) -> Array:
    """For a tensor this is a read: what is traced from here on holds for its value alone."""
    if isinstance(value, Tensor) and (check := _read_check.get()):
        check(value)
    return np.asarray(value)


def as_known(value: Value) -> Known:
    return value if isinstance(value, Sizes) else as_array(value)


@contextlib.contextmanager
def checking_reads(check: Callable[[Tensor], None]) -> Iterator[None]:
    """Within it, `check` may raise NotKnown before a tensor is read."""
    token = _read_check.set(check)
    try:
        yield
    finally:
        _read_check.reset(token)


def as_output(value: Any) -> Any:
    """New handles, since an output may be a weight or an input, and those can be assigned."""
    if isinstance(value, list):
        return list(map(as_output, value))
    return None if value is None else as_tensor(value).clone()
