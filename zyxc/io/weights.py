"""Saving and loading tensors by name."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from zyxc.errors import DTypeError, FormatError, ZyxcError
from zyxc.files import saving
from zyxc.graph import build
from zyxc.graph.dtypes import Array
from zyxc.graph.limits import require_form
from zyxc.graph.memory import copied
from zyxc.io.formats import VERSION, VERSION_KEY, Stored, index_of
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
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    try:
        with saving(Path(path)) as temporary:
            safetensors.numpy.save_file(arrays, temporary, {VERSION_KEY: str(VERSION)})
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
        yield name, value if isinstance(value, Tensor) else Tensor(value)
    except ZyxcError as error:
        raise type(error)(f"save_weights: {name}: {error}") from None


def load_weights(path: str | os.PathLike[str], prefix: str = "") -> dict[str, Tensor]:
    """The tensors of a safetensors, .npy, .npz or GGUF file, each read when it is first needed.

    With a `prefix`, only the tensors whose names start with it, named without it.
    """
    source = _Source(Path(path))
    with source.blamed("it"):
        index = index_of(source.path, source.file)
        for stored in index.values():
            require_form(stored.shape, stored.dtype)
    source.require_not_replaced()
    chosen = {name: stored for name, stored in index.items() if name.startswith(prefix)}
    if prefix and not chosen:
        starts = ", ".join(sorted({repr("".join(name.partition(".")[:2])) for name in index})[:8])
        raise FormatError(
            f"load_weights: no name in {source.path} starts with {prefix!r}; "
            f"names there start with {starts}"
        )
    nodes = {
        name.removeprefix(prefix): build.deferred_data(
            functools.partial(source.read, name, stored), stored.shape, stored.dtype
        )
        for name, stored in chosen.items()
    }
    if sum(node.nbytes for node in nodes.values()) <= _BYTES_READ_AT_ONCE:
        nodes = {name: build.data(build.contents(node)) for name, node in nodes.items()}
    return {name: view_of(node) for name, node in nodes.items()}


class _Source:
    """A file held open, so that its contents outlive its being deleted or replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file: BinaryIO = path.open("rb")
        weakref.finalize(self, self.file.close)
        self._opened = os.fstat(self.file.fileno())

    def require_not_replaced(self) -> None:
        """Libraries open the file by its name, which must have led them to the same one."""
        if not os.path.samestat(self._opened, self.path.stat()):
            raise FormatError(f"{self.path} was replaced while it was being opened; load it again")

    def read(self, name: str, stored: Stored) -> Array:
        # Touching a map of a file that has shrunk would kill the process, so look first.
        self._require_unchanged(name)
        with self.blamed(f"tensor {name!r}"):
            array = copied(stored.read().reshape(stored.shape), stored.dtype)
        self._require_unchanged(name)
        return array

    def _require_unchanged(self, name: str) -> None:
        now, then = os.fstat(self.file.fileno()), self._opened
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise FormatError(
                f"{self.path} was written to after load_weights, before {name!r} was read from "
                "it; load it again. save_weights replaces a file without disturbing its readers"
            )

    @contextlib.contextmanager
    def blamed(self, part: str) -> Iterator[None]:
        """Name the file in whatever its format's library raises, which has no common base."""
        try:
            yield
        except (ImportError, MemoryError):
            raise
        except FormatError as error:
            raise FormatError(f"cannot load {self.path}: {error}") from None
        except Exception as error:
            raise FormatError(
                f"cannot load {self.path}: {part} is truncated or damaged ({error}); "
                "save or download the file again"
            ) from error
