"""The generators that CUDA adds, if they are installed, and running their library calls."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from zyxc.backends.cuda import cublas, cudnn
from zyxc.backends.cuda.context import Context
from zyxc.backends.cuda.dialect import shared_bytes_of
from zyxc.backends.executable import Code
from zyxc.backends.gpu import triton
from zyxc.backends.gpu.driver import Addition, Owned
from zyxc.backends.protocol import DeviceLost, GeneratorFailed
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.libraries.generators import CublasMatmul, CudnnAttention, CudnnConvolution

_LIBRARIES: dict[str, Any] = {"cublas": cublas.Cublas, "cudnn": cudnn.Cudnn}
_GENERATORS: dict[str, list[Any]] = {
    "cublas": [CublasMatmul],
    "cudnn": [CudnnConvolution, CudnnAttention],
}


def additions(architecture: int, target: GpuTarget) -> Iterator[Addition]:
    yield from triton.additions(target, shared_bytes_of(architecture))
    for library, file in (("cublas", cublas.location()), ("cudnn", cudnn.location())):
        if file:
            version = f"{file.stat().st_size} {int(file.stat().st_mtime)}"
            for kind in _GENERATORS[library]:
                make = functools.partial(kind, target=target, version=version)
                yield Addition(kind.name, version, make)


def is_library_call(code: Code) -> bool:
    return code.language in _LIBRARIES


class Libraries:
    """Each is loaded when it is first called, and has one workspace for all its calls."""

    def __init__(self, context: Context, allocate: Callable[[int], Owned]) -> None:
        self._context, self._allocate = context, allocate
        self._workspaces: dict[str, Owned] = {}
        self._loaded: dict[str, Any] = {}

    def prepared(self, code: Code) -> Callable[[tuple[int, ...]], None]:
        """A function that puts the call on the stream, given its arguments' addresses."""
        name, call = code.language, json.loads(code.source)
        if name not in self._workspaces:
            self._workspaces[name] = self._allocate(_LIBRARIES[name].workspace_bytes)
        with self._context.current(), _failures_of(name):
            if name not in self._loaded:
                workspace = int(self._workspaces[name].value)
                self._loaded[name] = _LIBRARIES[name](self._context.stream.handle, workspace)
            run = self._loaded[name].prepared(call)

        def enqueue(addresses: tuple[int, ...]) -> None:
            with _failures_of(name):
                run({role: addresses[at] for role, at in call["roles"].items()})

        return enqueue

    def workspace_of(self, code: Code) -> int:
        return int(self._workspaces[code.language].value)


@contextmanager
def _failures_of(library: str) -> Iterator[None]:
    try:
        yield
    except DeviceLost:
        raise
    except Exception as error:
        names = [each.name for each in _GENERATORS[library]]
        raise GeneratorFailed(names, f"{library} failed: {error}") from None
