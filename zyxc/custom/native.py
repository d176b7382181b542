"""Kernels that are written for one backend: source text, or a prebuilt binary."""

from __future__ import annotations

import hashlib
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from zyxc.backends.executable import Code, Routine, Workspace
from zyxc.backends.protocol import Backend
from zyxc.custom.implementation import Implementation, Match
from zyxc.errors import BackendError
from zyxc.kernel.template import Schedule


class _Native:
    def __init__(
        self,
        workspace: int,
        scratch: int,
        groups: Sequence[int] | None,
        threads: Sequence[int] | None,
    ) -> None:
        self.workspace = _byte_count("workspace", workspace)
        self.scratch = _byte_count("scratch", scratch)
        self.groups = groups
        self.threads = threads

    def _fixed(self, backend: Backend, text: str, symbol: str, library: str | None) -> _Fixed:
        if self.groups is not None or self.threads is not None:
            raise BackendError(
                f"groups and threads launch a kernel on a GPU, but the backend is {backend.name}, "
                "where every thread of the pool calls the kernel once; leave them out, or name "
                "the GPU's backend in register_pattern"
            )
        code = Code(
            text, backend.target.threads, scratch_bytes=self.scratch, symbol=symbol, library=library
        )
        return _Fixed(Routine((code,), (Workspace(self.workspace),) if self.workspace else ()))


class Source(_Native):
    """A kernel as text. For C it defines `void kernel(void **args, int thread, int threads)`.

    `args` holds the inputs and then the outputs, each contiguous and row-major. After them come
    `workspace` bytes that all threads share, if any were asked for, and last `scratch` bytes that
    are the calling thread's own. Both are aligned to 64 bytes, and start with any contents.

    >>> Source("void kernel(void **args, int thread, int threads) {}", scratch=4096).scratch
    4096
    """

    def __init__(
        self,
        text: str,
        *,
        workspace: int = 0,
        scratch: int = 0,
        groups: Sequence[int] | None = None,
        threads: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(text, str):
            raise TypeError(
                f"Source takes the kernel's text as a str, got {type(text).__name__}; "
                "read a file with Path.read_text(), or use Binary for compiled code"
            )
        super().__init__(workspace, scratch, groups, threads)
        self.text = text.removeprefix("\N{BYTE ORDER MARK}")

    def _implement(self, match: Match, backend: Backend) -> Implementation:
        return self._fixed(backend, self.text, "kernel", None)


class Binary(_Native):
    """A shared library, given by its path or its bytes, whose `symbol` is called like a Source."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | bytearray | memoryview,
        symbol: str = "kernel",
        *,
        workspace: int = 0,
        scratch: int = 0,
        groups: Sequence[int] | None = None,
        threads: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(symbol, str) or not symbol:
            raise TypeError(f"Binary needs the name of a function as its symbol, got {symbol!r}")
        super().__init__(workspace, scratch, groups, threads)
        self.symbol = symbol
        self._origin: bytes | Path
        if isinstance(path_or_bytes, bytes | bytearray | memoryview):
            self._origin = bytes(path_or_bytes)
        else:
            self._origin = Path(path_or_bytes).absolute()
            self._origin.open("rb").close()

    def _implement(self, match: Match, backend: Backend) -> Implementation:
        # A file is read for each plan, so that rebuilding it takes effect.
        contents = self._origin if isinstance(self._origin, bytes) else self._origin.read_bytes()
        return self._fixed(backend, "", self.symbol, backend.adopt(contents))


class _Fixed:
    """Code with no parameters."""

    def __init__(self, routine: Routine) -> None:
        self.digest = hashlib.sha256(repr(routine).encode()).hexdigest()
        self.space: Mapping[str, tuple[int, ...]] = {}
        self.guesses: list[Schedule] = [{}]
        self._routine = routine

    def settled(self, schedule: Mapping[str, object]) -> Schedule:
        return {}

    def routine(self, schedule: Schedule) -> Routine:
        return self._routine


def _byte_count(name: str, value: int) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"{name} is {value!r}; give a whole number of bytes, 0 or more")
    return operator.index(value)
