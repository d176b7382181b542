"""Making tensors that persist, and filling them from a state dict."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from zyxc.errors import DTypeError, FormatError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import AnyDType, as_dtype
from zyxc.graph.memory import allocate
from zyxc.graph.node import Shape, form
from zyxc.graph.ops import Op
from zyxc.tensor.handle import as_state, from_array, node_of, view_of
from zyxc.tensor.recording import note_read, thread
from zyxc.tensor.tensor import Tensor

_NAMES_SHOWN = 8


class MismatchedKeys(FormatError, KeyError):
    """A state dict lacks names that are needed, or has names that are not."""

    __str__ = FormatError.__str__  # KeyError would quote the whole message


def Parameter(data: Any, dtype: AnyDType | None = None, device: str | None = None) -> Tensor:
    """A copy of `data` that keeps what is assigned to it, even if it is made on an open tape."""
    return kept(Tensor(data, dtype, device))


def kept(tensor: Tensor) -> Tensor:
    """`tensor` as state. On an open tape that takes its value, which no replay computes again."""
    if thread.open:
        note_read(node_of(tensor), is_copy=True)
    return as_state(tensor)


def filled_state(value: float, shape: Shape, dtype: AnyDType, device: str | None = None) -> Tensor:
    """A constant as state. It is made without ops, so an open tape records nothing."""
    array = allocate(shape, as_dtype(dtype))
    array[...] = value
    return as_state(from_array(array, device))


def conformed(caller: str, name: str, value: Any, target: Tensor) -> Tensor:
    """`value` in the dtype and on the device of `target`, ready to be assigned to it."""
    if isinstance(value, int | float | list | tuple):
        value = np.asarray(value)  # Python floats keep all their digits
    try:
        tensor = value if isinstance(value, Tensor) else Tensor(value)
    except DTypeError as error:
        raise DTypeError(f"{caller}: {name}: {error}") from None
    if tensor.shape != target.shape:
        raise ShapeError(
            f"{caller}: {name} has shape {target.shape}, but the value given for it has shape "
            f"{tensor.shape}; build the model with the sizes that it was saved with"
        )
    if tensor.dtype.is_float and not target.dtype.is_float:
        raise DTypeError(
            f"{caller}: {name} is {form(target.shape, target.dtype)}, but the value given for it "
            f"is {tensor.dtype}; cast it first if rounding is meant"
        )
    if tensor._node.op is Op.DATA:
        build.contents(tensor._node)  # If its file cannot be read, fail before anything changes.
    device = target._node.device
    if tensor.dtype is target.dtype and device in (None, tensor._node.device):
        return view_of(node_of(tensor))
    return Tensor(tensor, target.dtype, device)


def require_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise DTypeError(
            f"load_state_dict takes a dict of tensors by name, got {type(state).__name__}; "
            "zyxc.load_weights(path) reads one from a file"
        )


def require_keys(missing: Iterable[str], unexpected: Iterable[str], remedy: str) -> None:
    lists = {"missing": list(missing), "unexpected": list(unexpected)}
    if faults := [f"{kind} keys {_listed(names)}" for kind, names in lists.items() if names]:
        raise MismatchedKeys(f"load_state_dict: {'; '.join(faults)}. Nothing was loaded; {remedy}")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
