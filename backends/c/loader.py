"""Loading shared libraries into this process, and unloading them."""

import contextlib
import functools
import importlib
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from zyxc.errors import BackendError

_DECLARATIONS = """
void *dlopen(const char *, int);
void *dlsym(void *, const char *);
int dlclose(void *);
char *dlerror(void);
"""


@functools.cache
def native() -> tuple[Any, Any]:
    """cffi's FFI, and the system's loader."""
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    return ffi, ffi.dlopen(None)


@functools.cache
def buffer_pointer() -> Any:
    """`ffi.from_buffer`, in half the time: this FFI is written in C, and has no Python wrapper."""
    return importlib.import_module("_cffi_backend").FFI().from_buffer


class Library:
    """It is unloaded when nothing refers to it, so hold it for as long as an address is in use."""

    def __init__(self, path: str | Path) -> None:
        ffi, loader = native()
        flags = ffi.RTLD_NOW | ffi.RTLD_LOCAL
        self._handle = _checked("a library", "dlopen", os.fsencode(path), flags)
        weakref.finalize(self, loader.dlclose, self._handle).atexit = False

    def address(self, symbol: str) -> int:
        found = _checked(f"the function {symbol}", "dlsym", self._handle, symbol.encode())
        return int(native()[0].cast("uintptr_t", found))


def load(path: Path, contents: bytes) -> Library:
    """Load an unlinked temporary copy, since truncating a mapped file kills the process.

    If the temporary folder is full or mounted noexec, load `path` itself.
    """
    # `dlopen` returns the old library for a name that it has seen before.
    unique = uuid.uuid4().hex
    with (
        contextlib.suppress(OSError, BackendError),
        tempfile.NamedTemporaryFile(prefix=f"zyxc-{unique}", suffix=".so") as copy,
    ):
        copy.write(contents)
        copy.flush()
        return Library(copy.name)
    return Library(path)


def _checked(subject: str, function: str, *arguments: object) -> Any:
    ffi, loader = native()
    last_error = loader.dlerror  # Looking it up afterwards would clear the error.
    if result := getattr(loader, function)(*arguments):
        return result
    reason = ffi.string(last_error()).decode(errors="replace")
    raise BackendError(f"cannot load {subject}: {reason}")
