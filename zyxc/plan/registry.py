"""The patterns in force: the built-in ones, those of installed packages, and this program's."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from zyxc.backends.protocol import Backend
from zyxc.egraph import Pattern
from zyxc.errors import ZyxcWarning
from zyxc.graph.program import Program
from zyxc.kernel.template import Schedule
from zyxc.locks import fork_safe_lock
from zyxc.plan.plugins import Plugin, plugins
from zyxc.tune.tunable import Tunable


class Offer(Tunable, Protocol):
    """A pattern's kernel for one match. A schedule settles into itself only for the same code."""

    @property
    def estimated_seconds(self) -> float | None:
        """What the pattern's `estimate` says, which is the same for every schedule."""

    def shown(self, schedule: Schedule) -> dict[str, object]:
        """A schedule in the words of the pattern's author."""


@dataclass(eq=False)
class Registered:
    name: str
    trace: Callable[[], Pattern]
    backend: str | None  # None for all
    is_forced: bool
    takes_any_broadcast: bool
    # From the reference at a match, its scalars, the backend and whether to check it strictly.
    # None if the pattern refuses the match.
    offer: Callable[[Program, tuple[float, ...], Backend, bool], Offer | None]
    plugin: Plugin | None = None

    @functools.cached_property
    def pattern(self) -> Pattern:
        return self.trace()

    @property
    def is_built_in(self) -> bool:
        """Then it is tested and trusted as generated code is."""
        return self.plugin is not None and self.plugin.is_built_in

    @functools.cached_property
    def identity(self) -> str:
        """All that can be known of it without a match, the same in every process."""
        # Plans are keyed on zyxc's own source, so loading one need not trace any built-in.
        reference = self.is_built_in or (self.pattern.example, self.pattern.program.digest)
        flags = self.is_forced, self.takes_any_broadcast
        return repr((self.name, reference, self.backend, flags))


class _Registry:
    def __init__(self) -> None:
        self.entries: tuple[Registered, ...] = ()
        self.has_plugins = False
        self.loading: Plugin | None = None
        self.lock = fork_safe_lock()


_registry = _Registry()


def add(entry: Registered) -> None:
    with _registry.lock:
        entry.plugin = _registry.loading
        if any(e.name == entry.name and e.plugin is entry.plugin for e in _registry.entries):
            raise ValueError(
                f"there is already a pattern named {entry.name!r}; remove it or choose another name"
            )
        if not entry.is_built_in:
            entry.pattern = entry.trace()  # Now, so that its errors point at the caller.
        _registry.entries += (entry,)


def remove(entry: Registered) -> None:
    with _registry.lock:
        _registry.entries = tuple(other for other in _registry.entries if other is not entry)


def in_force() -> tuple[Registered, ...]:
    """By name. Under one name, this program's pattern hides a package's, and that a built-in."""
    with _registry.lock:
        if not _registry.has_plugins:
            _registry.has_plugins = True
            for plugin in plugins():
                _load(plugin)
        entries = sorted(_registry.entries, key=lambda e: (e.name, not e.plugin, not e.is_built_in))
    return tuple({entry.name: entry for entry in entries}.values())


def _load(plugin: Plugin) -> None:
    _registry.loading = plugin
    try:
        if callable(register := plugin.load()):
            register()
    except (Exception, SystemExit) as error:
        _registry.entries = tuple(e for e in _registry.entries if e.plugin is not plugin)
        warnings.warn(
            f"the plug-in {plugin.name} failed with {type(error).__name__}: {error}; its patterns "
            "are left out. Update or uninstall the package that ships it.",
            ZyxcWarning,
            stacklevel=2,
        )
    finally:
        _registry.loading = None
