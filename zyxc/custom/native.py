"""Kernels that are written for one backend: source text, or a prebuilt binary."""

from __future__ import annotations

import hashlib
import math
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from zyxc.backends.executable import Code, Routine, Workspace
from zyxc.backends.gpu.printer import ENTRY_POINT
from zyxc.backends.protocol import Backend
from zyxc.custom.implementation import Implementation, Match
from zyxc.errors import BackendError
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.template import Schedule

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<](.+?)[">]', re.MULTILINE)


class _Native:
    def __init__(
        self,
        workspace: int,
        scratch: int,
        groups: int | Sequence[int] | None,
        threads: int | Sequence[int] | None,
    ) -> None:
        self.workspace = _byte_count("workspace", workspace)
        self.scratch = _byte_count("scratch", scratch)
        self.groups = _counts("groups", groups)
        self.threads = _counts("threads", threads)

    def _fixed(self, backend: Backend, text: str, symbol: str, library: str | None) -> _Fixed:
        code = Code(text, 1, scratch_bytes=self.scratch, symbol=symbol, library=library)
        if isinstance(target := backend.target, GpuTarget):
            code = self._with_grid(code, backend.name, target)
        elif self.groups or self.threads:
            raise BackendError(
                f"groups and threads launch a kernel on a GPU, but the backend is {backend.name}, "
                "where every thread of the pool calls the kernel once; leave them out, or name "
                "the GPU's backend in register_pattern"
            )
        else:
            code = replace(code, threads=target.threads)
        return _Fixed(Routine((code,), (Workspace(self.workspace),) if self.workspace else ()))

    def _with_grid(self, code: Code, backend: str, target: GpuTarget) -> Code:
        if not (self.groups and self.threads):
            raise BackendError(
                f"a kernel for {backend} needs groups= and threads=; give both, or if it is "
                "written for the CPU, pass backend='c' to register_pattern"
            )
        if self.scratch:
            raise BackendError(
                f"scratch is for the CPU's threads, but the backend is {backend}; declare an "
                "array in the kernel, or ask for a workspace"
            )
        if (count := math.prod(self.threads)) > target.group_threads:
            raise BackendError(
                f"threads is {self.threads}, {count} in all, but a group on this device has at "
                f"most {target.group_threads}, as match.threads says; use more groups instead"
            )
        return replace(code, threads=count, groups=self.groups, group_shape=self.threads)


class Source(_Native):
    """A kernel as text. For C it defines `void kernel(void **args, int thread, int threads)`.

    `args` holds the inputs and then the outputs, each contiguous and row-major. After them come
    `workspace` bytes that all threads share, if any were asked for, and last `scratch` bytes that
    are the calling thread's own. Both are aligned to 64 bytes, and start with any contents.

    For a GPU it defines `zyxc_kernel`, which takes a buffer for each of those but scratch, and runs
    on `groups` groups of `threads` threads.

    >>> Source("void kernel(void **args, int thread, int threads) {}", scratch=4096).scratch
    4096
    """

    def __init__(
        self,
        text: str,
        *,
        workspace: int = 0,
        scratch: int = 0,
        groups: int | Sequence[int] | None = None,
        threads: int | Sequence[int] | None = None,
    ) -> None:
        if not isinstance(text, str):
            raise TypeError(
                f"Source takes the kernel's text as a str, got {type(text).__name__}; "
                "read a file with Path.read_text(), or use Binary for compiled code"
            )
        super().__init__(workspace, scratch, groups, threads)
        self.text = text.removeprefix("\N{BYTE ORDER MARK}")

    def _implement(self, match: Match, backend: Backend) -> Implementation:
        text, headers = self.text, _included_files(self.text.encode(), Path(), {})
        if headers:  # Every cache is keyed on the text, so an edited header has to change it.
            text += f"\n// headers: {hashlib.sha256(b''.join(headers.values())).hexdigest()}\n"
        return self._fixed(backend, text, _default_symbol(backend), None)


class Binary(_Native):
    """A shared library, cubin or SPIR-V module, whose `symbol` is called like a Source."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | bytearray | memoryview,
        symbol: str | None = None,
        *,
        workspace: int = 0,
        scratch: int = 0,
        groups: int | Sequence[int] | None = None,
        threads: int | Sequence[int] | None = None,
    ) -> None:
        if not isinstance(symbol, str | None) or symbol == "":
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
        symbol = self.symbol or _default_symbol(backend)
        return self._fixed(backend, "", symbol, backend.adopt(contents))


class _Fixed:
    """An implementation with no tunable parameters."""

    def __init__(self, routine: Routine) -> None:
        self.digest = hashlib.sha256(routine.identity.encode()).hexdigest()
        self.space: Mapping[str, tuple[int, ...]] = {}
        self.default_schedules: list[Schedule] = [{}]
        self._routine = routine

    def canonicalize(self, schedule: Mapping[str, object]) -> Schedule:
        return {}

    def routine(self, schedule: Schedule) -> Routine:
        return self._routine


def _included_files(text: bytes, folder: Path, found: dict[Path, bytes]) -> dict[Path, bytes]:
    """Add to `found` the files that `text` includes, transitively, relative to `folder`."""
    for name in _INCLUDE.findall(text):
        path = (folder / os.fsdecode(name)).resolve()
        if path.is_file() and path not in found:
            found[path] = path.read_bytes()
            _included_files(found[path], path.parent, found)
    return found


def _default_symbol(backend: Backend) -> str:
    return ENTRY_POINT if isinstance(backend.target, GpuTarget) else "kernel"


def _byte_count(name: str, value: int) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"{name} is {value!r}; give a whole number of bytes, 0 or more")
    return operator.index(value)


def _counts(name: str, given: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    counts = list(given) if isinstance(given, Iterable) else [given]
    if not (1 <= len(counts) <= 3 and all(hasattr(n, "__index__") and n > 0 for n in counts)):
        raise ValueError(f"{name} is {given!r}; give one to three positive whole numbers")
    return tuple(map(operator.index, counts))
