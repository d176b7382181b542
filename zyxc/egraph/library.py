"""Loading egglog so that it is repeatable and survives `fork`.

egglog starts a pool of threads once. With more than one, results vary from run to run. Even with
one, freeing an e-graph waits for that thread, which a forked child does not have. So a child never
frees what it inherited, and works with a copy of the library that has a pool of its own.
"""

import ctypes
import importlib
import importlib.util
import os
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

_MODULE = "egglog.bindings"
_POOL_SIZE = "RAYON_NUM_THREADS"

_lock = threading.RLock()
_bindings: Any = None
_forked = False
_handles: weakref.WeakSet["Handle"] = weakref.WeakSet()
_held_over_fork: list["Handle"] = []


class Handle:
    """An e-graph. It may be used only by the thread that made it, while `is_usable`."""

    def __init__(self) -> None:
        global _bindings
        with _lock:
            _bindings = _bindings or _load()
            self.error: type[Exception] = _bindings.EggSmolError
            self.graph = _bindings.EGraph()
            self.is_usable = True
            _handles.add(self)


def _load() -> Any:
    before = os.environ.get(_POOL_SIZE)
    os.environ[_POOL_SIZE] = "1"
    try:
        bindings = importlib.import_module(_MODULE)
        return _copy_of(Path(str(bindings.__file__)).resolve()) if _forked else bindings
    finally:
        if before is None:
            del os.environ[_POOL_SIZE]
        else:
            os.environ[_POOL_SIZE] = before


def _copy_of(path: Path) -> Any:
    with tempfile.TemporaryDirectory(prefix="zyxc-egglog-") as folder, path.open("rb") as library:
        copy = Path(folder, path.name)
        copy.write_bytes(library.read(_mapped_length(path)))
        spec = importlib.util.spec_from_file_location(f"egglog_{os.getpid()}.bindings", copy)
        assert spec is not None and spec.loader is not None
        bindings = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(bindings)
    return bindings


def _mapped_length(path: Path) -> int | None:
    """How much of a loaded library is in use, where Linux says. The rest is debugging data."""
    maps = Path("/proc/self/maps")
    ends = []
    for line in maps.read_bytes().splitlines() if maps.exists() else []:
        if line.endswith(bytes(path)):
            addresses, _, offset, *_ = line.split()
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            ends.append(int(offset, 16) + end - start)
    return max(ends, default=None)


def _before_fork() -> None:
    _lock.acquire()
    # The child discards other threads' variables before any hook of its own runs.
    _held_over_fork.extend(_handles)


def _in_parent() -> None:
    _held_over_fork.clear()
    _lock.release()


def _in_child() -> None:
    global _bindings, _forked, _lock
    for handle in _held_over_fork:
        handle.is_usable = False
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle.graph))  # not even freed at exit
    _held_over_fork.clear()
    _bindings, _forked, _lock = None, _MODULE in sys.modules, threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
