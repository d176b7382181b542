"""Finding the patterns that come with zyxc, and those that installed packages ship."""

import contextlib
import functools
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from zyxc.errors import ZyxcWarning

GROUP = "zyxc.patterns"
_BUILT_IN = "zyxc.rewrites"


class Plugin(NamedTuple):
    name: str
    is_built_in: bool
    # Gives a function that registers patterns, or a module that has registered them on import.
    load: Callable[[], object]


def plugins() -> Iterator[Plugin]:
    """The `register` function of each module in rewrites/, and then each entry point."""
    for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__):
        name = f"{_BUILT_IN}.{module.name}"
        yield Plugin(name, True, functools.partial(_register_function, name))
    if _is_group_declared():
        yield from _shipped()


def _shipped() -> list[Plugin]:
    from importlib.metadata import entry_points

    try:
        points = sorted(entry_points(group=GROUP), key=lambda point: point.name)
    except (OSError, TypeError, ValueError) as error:
        message = f"a package has damaged entry points ({error}), so none adds its patterns"
        warnings.warn(message, ZyxcWarning, stacklevel=2)
        return []
    return [Plugin(f"{point.name} ({point.value})", False, point.load) for point in points]


def _register_function(module: str) -> object:
    return getattr(importlib.import_module(module), "register", None)


def _is_group_declared() -> bool:
    """A quick look, since importlib.metadata takes longer than loading a stored plan does."""
    for folder in sys.path:
        with contextlib.suppress(OSError, TypeError):
            names = os.listdir(folder or ".")
            for name in (name for name in names if name.endswith((".dist-info", ".egg-info"))):
                path = os.path.join(folder, name, "entry_points.txt")
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    if GROUP.encode() in file.read():
                        return True
    return False
