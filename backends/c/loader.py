"""Loading shared libraries into this process, where they stay until it ends."""

import contextlib
import functools
import os
import tempfile
import uuid
from pathlib import Path
from typing import Any, TypeAlias

from zyxc.errors import BackendError

Library: TypeAlias = Any  # a handle from `dlopen`

_DECLARATIONS = """
void *dlopen(const char *, int);
void *dlsym(void *, const char *);
char *dlerror(void);
"""


@functools.cache
def native() -> tuple[Any, Any]:
    """cffi's FFI, and the system's loader."""
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    return ffi, ffi.dlopen(None)


def load(path: Path, contents: bytes) -> Library:
    """From a copy that has no name afterwards, since truncating a mapped file kills the process.

    Where the temporary folder is full or may hold no code, from `path` itself.
    """
    # The loader takes a name that it has seen before for the same library.
    unique = uuid.uuid4().hex
    with (
        contextlib.suppress(OSError, BackendError),
        tempfile.NamedTemporaryFile(prefix=f"zyxc-{unique}", suffix=".so") as copy,
    ):
        copy.write(contents)
        copy.flush()
        return _opened(copy.name)
    return _opened(path)


def address(library: Library, symbol: str) -> int:
    found = _checked(f"the function {symbol}", "dlsym", library, symbol.encode())
    return int(native()[0].cast("uintptr_t", found))


def _opened(path: str | Path) -> Library:
    ffi, _ = native()
    return _checked("a library", "dlopen", os.fsencode(path), ffi.RTLD_NOW | ffi.RTLD_LOCAL)


def _checked(subject: str, function: str, *arguments: object) -> Any:
    ffi, loader = native()
    last_error = loader.dlerror  # Looking it up afterwards would clear the error.
    if result := getattr(loader, function)(*arguments):
        return result
    reason = ffi.string(last_error()).decode(errors="replace")
    raise BackendError(f"cannot load {subject}: {reason}")
