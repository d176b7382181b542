"""The pattern registry: built-in patterns, plug-ins' patterns and the user's own."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from zyxc.egraph import Pattern
from zyxc.errors import ZyxcWarning
from zyxc.kernel.lower.fused_op import Tolerance
from zyxc.kernel.template import Schedule
from zyxc.locks import fork_safe_lock
from zyxc.plan.patterns.plugins import Plugin, plugins
from zyxc.tune.tunable import Tunable


class PatternKernel(Tunable, Protocol):
    """A pattern's kernel for one match. Its schedules stop being canonical if its code changes."""

    @property
    def estimated_seconds(self) -> float | None:
        """What the pattern's `estimate` says, which is the same for every schedule."""

    def describe(self, schedule: Schedule) -> dict[str, object]:
        """The schedule with the parameter names and values that the pattern's author gave."""


@dataclass(eq=False)
class RegisteredPattern:
    name: str
    trace: Callable[[], Pattern]
    backend: str | None  # None for all
    is_forced: bool
    takes_any_broadcast: bool
    # Takes the reference traced at a match, its scalars, the backend and whether to check strictly,
    # and perhaps `FusedOp.smaller_sizes`. Returns None if the pattern refuses the match.
    make_kernel: Callable[..., PatternKernel | None]
    plugin: Plugin | None = None
    tolerance: Tolerance | None = None
    # Only for a `backward` kernel: from its pattern, those that find each gradient on its own.
    trace_parts: Callable[[Pattern], Sequence[Pattern]] | None = None
    takes_live_sizes: bool = False

    @functools.cached_property
    def pattern(self) -> Pattern:
        return self.trace()

    @functools.cached_property
    def searched(self) -> list[Pattern]:
        """The patterns to look for in a graph."""
        return [self.pattern, *(self.trace_parts(self.pattern) if self.trace_parts else ())]

    @property
    def is_backward(self) -> bool:
        """It need not match anywhere, since a graph may take no gradient."""
        return self.trace_parts is not None

    @property
    def is_built_in(self) -> bool:
        """Built-in patterns are tested and trusted like generated code."""
        return self.plugin is not None and self.plugin.is_built_in

    @functools.cached_property
    def identity(self) -> str:
        """The pattern's part of a plan's cache key. It is the same in every process."""
        # Plans are keyed on zyxc's own source, so loading one need not trace any built-in.
        reference = self.is_built_in or (self.pattern.example, self.pattern.program.digest)
        flags = self.is_forced, self.takes_any_broadcast, self.tolerance, self.is_backward
        return repr((self.name, reference, self.backend, flags))


class _Registry:
    def __init__(self) -> None:
        self.entries: tuple[RegisteredPattern, ...] = ()
        self.has_plugins = False
        self.loading: Plugin | None = None
        self.lock = fork_safe_lock()


_registry = _Registry()


def add(entry: RegisteredPattern) -> None:
    with _registry.lock:
        entry.plugin = _registry.loading
        if any(e.name == entry.name and e.plugin is entry.plugin for e in _registry.entries):
            raise ValueError(
                f"there is already a pattern named {entry.name!r}; remove it or choose another name"
            )
        if not entry.is_built_in:
            entry.pattern = entry.trace()  # Now, so that its errors point at the caller.
        _registry.entries += (entry,)


def remove(*entries: RegisteredPattern) -> None:
    with _registry.lock:
        _registry.entries = tuple(other for other in _registry.entries if other not in entries)


def active_patterns() -> tuple[RegisteredPattern, ...]:
    """Sorted by name. The user's pattern shadows a plug-in's, which shadows a built-in one."""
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
