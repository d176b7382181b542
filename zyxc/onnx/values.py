"""What flows along a graph's edges.

An array is a value that is known while tracing, such as a shape. A tensor is computed by each
call. A list is a sequence of either, and None is an empty optional or an input left out.
"""

from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper

from zyxc.graph.dtypes import Array, DType, as_dtype
from zyxc.tensor.tensor import Tensor

Value: TypeAlias = Tensor | Array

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


def as_tensor(value: Value) -> Tensor:
    """An array of one number becomes a literal, which rules and patterns can see."""
    if isinstance(value, Tensor):
        return value
    bits = value.reshape(-1).view(dtype_of(value).unsigned.numpy)
    if bits.size and (bits == bits[0]).all() and (number := value.item(0)) == number:
        return Tensor.full(value.shape, number, value.dtype)
    return Tensor(value)


def as_array(value: Value) -> Array:
    """For a tensor this is a read: what is traced from here on holds for its value alone."""
    return np.asarray(value)


def as_output(value: Any) -> Any:
    """New handles, since an output may be a weight or an input, and those can be assigned."""
    if isinstance(value, list):
        return list(map(as_output, value))
    return None if value is None else as_tensor(value).clone()
