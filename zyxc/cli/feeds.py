"""The inputs of an ONNX model, as the command line gives them."""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
from typer import Option

from zyxc.errors import FormatError, ZyxcError, ZyxcWarning
from zyxc.graph.dtypes import Array

if TYPE_CHECKING:
    from zyxc.onnx import Model
    from zyxc.onnx.ports import Port

Inputs = Annotated[
    list[str] | None,
    Option("--input", "-i", metavar="NAME=FILE.npy", help="An input of an ONNX model."),
]
Dimensions = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=SIZE", help="A named dimension of an ONNX model's inputs."),
]


class Feeds(NamedTuple):
    inputs: Sequence[str] | None = None
    dimensions: Sequence[str] | None = None

    def given(self, model: Model) -> dict[str, Array]:
        """The arrays in the files. A model's only input needs no name."""
        names = [port.name for port in model.inputs]
        texts = [_with_name(text, names) for text in self.inputs or ()]
        pairs = _pairs("--input", "NAME=FILE.npy", texts, names)
        return {name: _read_array(Path(file).expanduser()) for name, file in pairs}

    def completed(self, model: Model) -> dict[str, Array]:
        """Those arrays, and zeros for the other inputs, of which a plan needs only the shapes."""
        arrays, sizes = self.given(model), self._sizes(model)
        for port in model.inputs:
            if port.name in arrays:
                named = zip(port.shape or (), arrays[port.name].shape, strict=False)
                sizes = {name: size for name, size in named if isinstance(name, str)} | sizes
        missing = [port for port in model.inputs if port.name not in arrays]
        if assumed := [port for port in missing if _open_sizes(port) - sizes.keys()]:
            types = ", ".join(f"{port.name} {port}" for port in assumed)
            warnings.warn(
                f"each open dimension of {types} is taken to be 1; "
                "set it with --dim NAME=SIZE, or give the input with --input NAME=FILE.npy",
                ZyxcWarning,
                stacklevel=2,
            )
        return arrays | {port.name: _zeros(port, sizes) for port in missing if not port.is_optional}

    def _sizes(self, model: Model) -> dict[str, int]:
        names = {name for port in model.inputs for name in _open_sizes(port) if name}
        sizes = {}
        for name, size in _pairs("--dim", "NAME=SIZE", self.dimensions or (), names):
            if name not in names:
                known = ", ".join(sorted(names)) or "none"
                raise ZyxcError(f"--dim: the inputs have no dimension {name!r}; they have {known}")
            if not size.isdecimal():
                raise ZyxcError(f"--dim {name} needs a whole number, got {size!r}")
            sizes[name] = int(size)
        return sizes


def _with_name(text: str, names: Sequence[str]) -> str:
    """`text` as NAME=FILE. A path may hold `=` too, as in `runs/lr=0.1/x.npy`."""
    if len(names) != 1 or text.startswith(f"{names[0]}="):
        return text
    is_misnamed = os.path.exists(text.partition("=")[2]) and not os.path.exists(text)
    return text if is_misnamed else f"{names[0]}={text}"


def _pairs(
    option: str, usage: str, texts: Sequence[str], names: Collection[str]
) -> Iterator[tuple[str, str]]:
    seen = set()
    for text in texts:
        fitting = (name for name in names if text.startswith(f"{name}="))
        name = max(fitting, key=len, default=text.partition("=")[0])
        value = text[len(name) + 1 :]
        if not (name and value):
            raise ZyxcError(f"{option} takes {usage}, got {text!r}")
        if name in seen:
            raise ZyxcError(f"{option} gives {name!r} twice; give it once")
        seen.add(name)
        yield name, value


def _read_array(path: Path) -> Array:
    with path.open("rb") as file:
        try:
            array = np.load(file, allow_pickle=False)
        except (ValueError, EOFError, zipfile.BadZipFile):
            array = None
    if not isinstance(array, np.ndarray):
        raise FormatError(f"{path} is no whole .npy file of numbers; write it with numpy.save")
    return array


def _open_sizes(port: Port) -> set[str | None]:
    return {size for size in port.shape or () if not isinstance(size, int)}


def _zeros(port: Port, sizes: dict[str, int]) -> Array:
    if port.shape is None or port.dtype is None or port.is_sequence:
        raise ZyxcError(f"input {port.name!r} is {port}; give it with --input {port.name}=FILE.npy")
    shape = [size if isinstance(size, int) else sizes.get(size or "", 1) for size in port.shape]
    return np.zeros(shape, port.dtype.numpy)
