"""Guards on the contents of values: container items, array data and referents."""

from __future__ import annotations

import array
import collections
import contextvars
import gc
import mmap
import types
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import xxhash

from zyxc.tensor.jit.guards import MISSING

COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_ARRAYS = (np.ndarray, bytearray, memoryview, array.array, mmap.mmap)
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which classes written in C have


def is_python_class(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def guard_contents(value: Any, guard: Callable[[Callable[[], Any]], Any]) -> Iterable[Any]:
    """Call `guard` with a reader of each part of `value`, and return the objects that it holds."""
    # The base class's methods are used, since a subclass's may have side effects.
    kind = type(value)
    base: Any
    for base in (collections.OrderedDict, dict):
        if issubclass(kind, base):
            views = base.keys(value), base.values(value)
            return [item for view in views for item in guard(partial(tuple, view))]
    for base in COLLECTIONS:
        if issubclass(kind, base):
            items = partial(_items, base, value)
            return items() if base in (tuple, frozenset) else tuple(guard(items))
    if issubclass(kind, np.generic | type | types.ModuleType):
        return ()
    if issubclass(kind, _ARRAYS):
        guard(partial(_digest, value))
        return list(value.flat) if getattr(value, "dtype", None) == np.object_ else ()
    if hasattr(kind, "__dlpack__"):
        guard(lambda: _digest(np.from_dlpack(value)))
    elif issubclass(kind, weakref.ref):
        return [guard(partial(weakref.ref.__call__, value))]
    elif kind in weakref.ProxyTypes:
        return [value.__repr__.__self__]
    elif kind is contextvars.ContextVar:
        return [guard(partial(value.get, MISSING))]
    elif issubclass(kind, partial) or not is_python_class(kind):
        # Only `gc` can list what bound methods, properties and caches refer to.
        own = getattr(value, "__dict__", None)
        held = (each for each in gc.get_referents(value) if each is not own)
        return [each for each in held if not _is_module_or_its_globals(each)]
    return ()


def _items(base: Any, collection: Any) -> tuple[Any, ...]:
    return tuple(base.__iter__(collection))


def _is_module_or_its_globals(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, types.ModuleType) or (kind is dict and "__builtins__" in value)


def _digest(data: Any) -> tuple[Any, ...]:
    values = np.asarray(data)
    raw = values.tobytes() if values.dtype.hasobject else values.ravel("K").view(np.uint8).data
    return values.shape, values.strides, values.dtype.str, xxhash.xxh3_128_intdigest(raw)
