"""Saving and loading tensors by name."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from zyxc.errors import DTypeError, FormatError, ZyxcError
from zyxc.files import saving
from zyxc.graph.encoded import encoding_of
from zyxc.io.blocks import joined, own_bits
from zyxc.io.checkpoints import tensors_in
from zyxc.io.formats import FORMAT, FORMAT_KEY, QUANTIZED_KEY, VERSION, VERSION_KEY
from zyxc.nn.state import as_tensor
from zyxc.tensor import eager
from zyxc.tensor.handle import view_of
from zyxc.tensor.tensor import Tensor

# Reading this much takes milliseconds, and leaves the tensors independent of their file.
_BYTES_READ_AT_ONCE = 16 << 20


def save_weights(path: str | os.PathLike[str], weights: Any) -> None:
    """Write a module, an optimizer or a dict of tensors as safetensors, wholly or not at all.

    A dict may hold modules, optimizers and other dicts; their names are joined with dots.
    """
    if Path(path).suffix.lower() in (".npy", ".npz", ".gguf"):
        raise FormatError(
            f"save_weights writes only safetensors, but {os.fspath(path)} is named as another "
            "format; end the name in .safetensors"
        )
    if not isinstance(weights, Mapping) and not hasattr(weights, "state_dict"):
        raise DTypeError(
            f"save_weights takes a module, an optimizer or a dict of tensors by name, got "
            f'{type(weights).__name__}; write {{"name": tensor}}'
        )
    tensors: dict[str, Tensor] = {}
    for name, tensor in _named("", weights):
        if name in tensors or name == "__metadata__":
            raise FormatError(f"save_weights: the name {name!r} is already taken; rename it")
        tensors[name] = tensor
    eager.realize(list(tensors.values()))
    arrays, quantized = {}, {}
    for name, tensor in tensors.items():
        if (encoded := encoding_of(tensor._node)) and (bits := own_bits(encoded)):
            arrays[name], quantized[name] = joined(encoded), (bits, tensor.dtype.name, tensor.shape)
        else:
            arrays[name] = tensor.numpy()
    metadata = {FORMAT_KEY: FORMAT, VERSION_KEY: str(VERSION if quantized else 1)}
    metadata |= {QUANTIZED_KEY: json.dumps(quantized)} if quantized else {}
    try:
        with saving(Path(path)) as temporary:
            safetensors.numpy.save_file(arrays, temporary, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"save_weights could not write {os.fspath(path)}: {error}") from None


def _named(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    if isinstance(value, Mapping):
        for key, item in value.items():
            if not isinstance(key, str):
                raise DTypeError(f"save_weights: names must be text, got {key!r}; use str()")
            yield from _named(f"{name}.{key}" if name else key, item)
        return
    if isinstance(value, float):
        value = np.float64(value)  # with all its digits
    try:
        yield name, as_tensor(value)
    except ZyxcError as error:
        raise type(error)(f"save_weights: {name}: {error}") from None


def load_weights(path: str | os.PathLike[str], prefix: str = "") -> dict[str, Tensor]:
    """The tensors of a safetensors, .npy, .npz or GGUF file, each read when it is first needed.

    `path` may also be the index of a sharded checkpoint, or a model's folder.
    With a `prefix`, only the tensors whose names start with it, named without it.
    """
    found = tensors_in(Path(path))
    chosen = {name: tensor for name, tensor in found.items() if name.startswith(prefix)}
    if prefix and not chosen:
        starts = ", ".join(sorted({repr("".join(name.partition(".")[:2])) for name in found})[:8])
        raise FormatError(
            f"load_weights: no name in {os.fspath(path)} starts with {prefix!r}; "
            f"names there start with {starts}"
        )
    distinct = dict.fromkeys(chosen.values())  # Tied names share one tensor.
    is_small = sum(each.nbytes for each in distinct) <= _BYTES_READ_AT_ONCE
    loaded = {each: view_of(each.node(is_small)) for each in distinct}
    return {name.removeprefix(prefix): loaded[each] for name, each in chosen.items()}
