"""Discovering patterns: the built-in ones, and those in installed packages' entry points."""

import functools
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import NamedTuple

from zyxc.errors import ZyxcWarning

GROUP = "zyxc.patterns"
_BUILT_IN = "zyxc.rewrites.patterns"


class Plugin(NamedTuple):
    name: str
    is_built_in: bool
    # Gives a function that registers patterns, or a module that has registered them on import.
    load: Callable[[], object]


def plugins() -> Iterator[Plugin]:
    """The `register` function of each module in rewrites/patterns/, and then each entry point."""
    for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__):
        name = f"{_BUILT_IN}.{module.name}"
        yield Plugin(name, True, functools.partial(_register_function, name))
    try:
        points = sorted(entry_points(group=GROUP), key=lambda point: point.name)
    except (OSError, TypeError, ValueError) as error:
        message = f"a package has damaged entry points ({error}), so none adds its patterns"
        warnings.warn(message, ZyxcWarning, stacklevel=2)
        return
    for point in points:
        yield Plugin(f"{point.name} ({point.value})", False, point.load)


def _register_function(module: str) -> object:
    return getattr(importlib.import_module(module), "register", None)
