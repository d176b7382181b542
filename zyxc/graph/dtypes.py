"""Element types."""

from __future__ import annotations

import enum
import functools
import importlib
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from zyxc.errors import DTypeError

Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = bool | int | float


class DType(enum.Enum):
    """The type of a tensor's elements."""

    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    Bool = "bool"

    def __init__(self, name: str) -> None:
        self.itemsize: int = np.dtype(name.replace("bfloat", "float")).itemsize
        self.is_float: bool = "float" in name
        self.is_integer: bool = "int" in name
        self.is_signed: bool = not name.startswith(("uint", "bool"))
        self.is_half: bool = self.is_float and self.itemsize == 2

    # Enum's own hash runs Python code, and dtypes key every hot table.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"DType.{self.name}"

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BF16:
            # This teaches NumPy the name, and takes longer than importing the rest of zyxc.
            importlib.import_module("ml_dtypes")
        return np.dtype(str(self.value))

    @property
    def accumulator(self) -> DType:
        """The type that arithmetic on this type is carried out in."""
        return DType.F32 if self.is_half else self

    @property
    def unsigned(self) -> DType:
        """The unsigned integer type of the same size."""
        return DType(f"uint{8 * self.itemsize}")

    @property
    def bounds(self) -> tuple[Scalar, Scalar]:
        """The lowest and the highest value, infinities included."""
        if self.is_integer:
            limits = np.iinfo(self.numpy)
            return int(limits.min), int(limits.max)
        return (-math.inf, math.inf) if self.is_float else (False, True)


AnyDType: TypeAlias = DType | DTypeLike

_BY_NUMPY = {dtype.numpy: dtype for dtype in DType if dtype is not DType.BF16}


def as_dtype(dtype: AnyDType) -> DType:
    """The DType for a DType or a NumPy dtype of either byte order."""
    if isinstance(dtype, DType):
        return dtype
    try:
        given = np.dtype(dtype)
        return _BY_NUMPY.get(given) or DType(given.name)
    except (ValueError, TypeError):
        names = ", ".join(member.name for member in DType)
        raise DTypeError(f"{dtype!r} is not an element type; use one of DType.{names}") from None


def to_bits(value: Scalar, dtype: DType) -> int:
    """The bit pattern of `value` in `dtype`. Unlike values, bits tell 0.0 from -0.0."""
    if dtype.is_integer:
        return int(value) % (1 << 8 * dtype.itemsize)
    return _rounded_bits(float(value).hex(), dtype)


@functools.lru_cache(maxsize=4096)
def _rounded_bits(hexadecimal: str, dtype: DType) -> int:
    with np.errstate(over="ignore"):
        value = np.array(float.fromhex(hexadecimal)).astype(dtype.numpy)
    return int(value.view(dtype.unsigned.numpy))


def from_bits(bits: int, dtype: DType) -> Array:
    """The zero-dimensional array whose bit pattern is `bits`."""
    return np.array(bits, dtype.unsigned.numpy).view(dtype.numpy)
