"""Making tensors that persist, and filling them from a state dict."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from zyxc.errors import DTypeError, FormatError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import AnyDType, DType, as_dtype
from zyxc.graph.encoded import Encoded
from zyxc.graph.host.memory import allocate
from zyxc.graph.node import Shape, type_text
from zyxc.graph.ops import Op
from zyxc.tensor.handle import as_state, from_array, node_of, view_of
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import note_read, thread

_NAMES_SHOWN = 8
_SCALE = re.compile(r"(?P<of>.*weight)[._]scale(_inv)?")  # in INT8 and FP8 checkpoints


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


def as_tensor(value: Any) -> Tensor:
    """A value of a state dict. PyTorch's may track gradients, be on a GPU or have no NumPy type."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.dtype is torch.bfloat16:
            value = value.view(torch.int16).numpy().view(DType.BF16.numpy)
        elif value.is_floating_point() and value.element_size() == 1:
            value = value.float()
    return value if isinstance(value, Tensor) else Tensor(value)


def conformed(caller: str, name: str, value: Any, target: Tensor) -> Tensor:
    """`value` in the dtype and on the device of `target`, ready to be assigned to it."""
    if isinstance(value, int | float | list | tuple):
        value = np.asarray(value)  # Python floats keep all their digits
    try:
        tensor = as_tensor(value)
    except DTypeError as error:
        raise DTypeError(f"{caller}: {name}: {error}") from None
    if tensor.shape != target.shape:
        raise ShapeError(
            f"{caller}: {name} has shape {target.shape}, but the value given for it has shape "
            f"{tensor.shape}; build the model with the sizes that it was saved with"
        )
    if tensor.dtype.is_float and not target.dtype.is_float:
        raise DTypeError(
            f"{caller}: {name} is {type_text(target.shape, target.dtype)}, but the value given "
            f"for it is {tensor.dtype}; cast it first if rounding is meant"
        )
    if target.dtype.is_float and tensor.dtype in (DType.I8, DType.U8):
        raise DTypeError(
            f"{caller}: {name} is {type_text(target.shape, target.dtype)}, but the value given "
            f"for it is {tensor.dtype}, as a quantized weight is. Load that into the module "
            "that zyxc.quantize returns, or cast it with .float() if the bytes are the values"
        )
    # If its file cannot be read, fail before anything changes.
    if tensor._node.op is Op.DATA and isinstance(stored := build.stored(tensor._node), Encoded):
        _ = stored.parts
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


def unmatched_keys(
    state: Mapping[str, Any], targets: Mapping[str, Tensor], needed: Iterable[str]
) -> tuple[list[str], list[str]]:
    """The missing names and the unexpected ones. Tied weights need only one of their names."""
    matched = [name for name in targets if name in state]
    filled = {id(targets[name]) for name in matched}
    used = {id(state[name]) for name in matched if isinstance(state[name], Tensor)}
    unexpected = [name for name in state if name not in targets and id(state[name]) not in used]
    for name in unexpected:
        if (scale := _SCALE.fullmatch(str(name))) and scale["of"] in matched:
            raise FormatError(
                f"load_state_dict: {scale['of']} is quantized, since the state also has {name!r}, "
                "which this module would ignore. Load a state from zyxc.quantize into the module "
                "that it returns, or multiply the weight by its scale and remove that key"
            )
    return [name for name in needed if id(targets[name]) not in filled], unexpected


def require_keys(missing: Iterable[str], unexpected: Iterable[str], remedy: str) -> None:
    lists = {"missing": list(missing), "unexpected": list(unexpected)}
    if faults := [f"{kind} keys {_listed(names)}" for kind, names in lists.items() if names]:
        raise MismatchedKeys(f"load_state_dict: {'; '.join(faults)}. Nothing was loaded; {remedy}")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
