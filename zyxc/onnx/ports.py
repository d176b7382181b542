"""What a graph declares about its inputs and outputs, and holding given values to it."""

from typing import Any, NamedTuple

from onnx import ValueInfoProto

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import DType
from zyxc.graph.node import type_text
from zyxc.onnx.reading.refusals import Refusals
from zyxc.onnx.values import DTYPES, type_name
from zyxc.tensor.tensor import Tensor


class Port(NamedTuple):
    """An input or an output. Whatever the file leaves open is None."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None  # a string names a dimension
    is_sequence: bool = False
    is_optional: bool = False

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        element = f"{self.dtype or 'any'}[{', '.join(map(str, sizes))}]"
        return f"a list of {element}" if self.is_sequence else element


def port_of(info: ValueInfoProto, refusals: Refusals) -> Port:
    declared = info.type
    if is_optional := declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if is_sequence := declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    if (kind := declared.WhichOneof("value")) not in (None, "tensor_type"):
        refusals.add(f"the {kind} of {info.name!r}")
    element = declared.tensor_type
    if element.elem_type and element.elem_type not in DTYPES:
        refusals.add(f"the element type {type_name(element.elem_type)}")
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in element.shape.dim
    )
    shape = sizes if element.HasField("shape") else None
    return Port(info.name, DTYPES.get(element.elem_type), shape, is_sequence, is_optional)


def conformed(port: Port, value: Any, sizes: dict[str, tuple[int, str]]) -> Any:
    """`value` as tensors. `sizes` has each named dimension so far, and the input that set it."""
    if value is None and port.is_optional:
        return None
    if not port.is_sequence:
        return _tensor(port, value, sizes)
    if not isinstance(value, list | tuple):
        raise DTypeError(f"input {port.name!r} is {port}, got {type(value).__name__}; give a list")
    return [_tensor(port, item, {}) for item in value]


def _tensor(port: Port, value: Any, sizes: dict[str, tuple[int, str]]) -> Tensor:
    tensor = value if isinstance(value, Tensor) else _converted(port, value)
    if port.dtype not in (None, tensor.dtype):
        raise DTypeError(f"{_mismatch(port, tensor)}; cast it to {port.dtype}")
    if port.shape is None:
        return tensor
    if len(port.shape) != tensor.ndim:
        raise ShapeError(f"{_mismatch(port, tensor)}; give it {len(port.shape)} axes")
    for declared, size in zip(port.shape, tensor.shape, strict=True):
        if isinstance(declared, int) and declared != size:
            raise ShapeError(f"{_mismatch(port, tensor)}; only named dimensions may vary")
        # Exporters also write "?", "None" and formulas, which promise nothing.
        if isinstance(declared, str) and declared.isidentifier() and declared != "None":
            first, setter = sizes.setdefault(declared, (size, port.name))
            if first != size:
                raise ShapeError(
                    f"{_mismatch(port, tensor)}, but {declared} is {first} in {setter!r}; "
                    "give a named dimension one size"
                )
    return tensor


def _converted(port: Port, value: Any) -> Tensor:
    """Python's numbers have no width, so they take the declared one unless that drops fractions."""
    try:
        tensor = Tensor(value)
        if hasattr(value, "dtype") or port.dtype is None:
            return tensor
        drops_fractions = tensor.dtype.is_float and not port.dtype.is_float and tensor.numel()
        return tensor if drops_fractions else Tensor(value, port.dtype)
    except (DTypeError, ShapeError) as error:
        raise type(error)(f"input {port.name!r}: {error}") from None


def _mismatch(port: Port, tensor: Tensor) -> str:
    return f"input {port.name!r} is {port}, got {type_text(tensor.shape, tensor.dtype)}"
