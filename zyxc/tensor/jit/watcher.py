"""Profiling a traced call, to find the Python state that it reads and its side effects."""

from __future__ import annotations

import enum
import functools
import gc
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, TypeVar

from zyxc.tensor.jit.bytecode import nested_codes
from zyxc.tensor.jit.guard_builder import GuardBuilder, is_library, package_of

T = TypeVar("T")

# What these do cannot change a trace. Like `print`, they run only while a function is traced.
_IGNORED = {
    *("logging", "warnings", "abc", "typing"),
    *("importlib", "_frozen_importlib", "_frozen_importlib_external"),
}
_COMPILER_MODULES = ("zyxc.plan", "zyxc.tensor.eager", "zyxc.graph")
# C functions of these packages depend on their arguments alone, and change nothing else.
_PURE = {
    *("builtins", "math", "cmath", "itertools", "collections", "functools", "re", "sys", "gc"),
    *("_abc", "_bisect", "_collections", "_contextvars", "_functools", "_heapq", "_operator"),
    *("_sre", "_struct", "_thread", "_warnings", "_weakref", "_json", "_codecs", "_typing"),
    *("_string", "_hashlib", "decimal", "unicodedata", "zlib", "numpy", "ml_dtypes"),
}
_IMPURE = {"input", "open", "globals", "start_new_thread", "start_joinable_thread", "fromfile"}


class _Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # followed where the user's code calls it
    NUMPY = enum.auto()  # the same, but only for its calls, since arrays are guarded whole
    ZYXC = enum.auto()  # zyxc itself, which reports its reads through `note_getattr`
    IGNORED = enum.auto()  # with all that it calls


@functools.cache
def _origin_of(module: str) -> _Origin:
    package = package_of(module)
    if package in _IGNORED or module.startswith(_COMPILER_MODULES):
        return _Origin.IGNORED
    if package.startswith("namedtuple_"):  # the code that `collections` generates
        return _Origin.ZYXC
    known = {"zyxc": _Origin.ZYXC, "numpy": _Origin.NUMPY}
    return known.get(package, _Origin.LIBRARY if is_library(package) else _Origin.USER)


class Watcher:
    """Builds guards for each function that a call runs, through Python's profiling hook."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._builder = GuardBuilder()
        self.guards = self._builder.guards
        self.instances = self._builder.instances.values()
        self.made: set[int] = set()  # the ids of modules that the call itself has built
        self._watched: set[FrameType] = set()
        self._ignored: FrameType | None = None
        self._is_printing = False
        self._closures: set[CodeType] = set()
        self._defined: set[CodeType] = set()
        self._has_started = False
        for root in roots:
            self._try_guard(self._builder.add_value, root, "an argument")

    def run(self, action: Callable[[], T]) -> T:
        previous: Any = sys.getprofile()
        # The collector would run other code's finalizers and callbacks as if the call had.
        was_collecting = gc.isenabled()
        gc.disable()
        sys.setprofile(hook := self._on_event)
        try:
            return action()
        finally:
            if sys.getprofile() is not hook or not self._has_started:
                self._builder.unguardable = "runs under a debugger or a profiler"
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # Before Python 3.12, cProfile is restarted this way.
                previous.enable()
            self._watched.clear()
            if was_collecting:
                gc.enable()

    def read(self, owner: Any, name: str) -> None:
        self._try_guard(
            self._builder.add_attribute, type(owner) if id(owner) in self.made else owner, name
        )

    def read_members(self, owner: Any, kinds: tuple[type, ...]) -> None:
        if id(owner) not in self.made:
            self._try_guard(self._builder.add_members, owner, kinds)

    def side_effect(self) -> Any:
        """A side effect that a replay would not repeat, as a phrase such as "changes x"."""
        builder = self._builder
        if builder.unguardable:
            return builder.unguardable
        for code in self._closures - self._defined - builder.functions.keys():
            return f"calls {code.co_qualname}, whose closure cannot be seen"
        changed = self.guards.first_failure()
        return builder.generators.first_failure() or (changed and f"changes {changed}")

    def _try_guard(self, add: Callable[..., None], *arguments: Any) -> None:
        ignored, self._ignored = self._ignored, sys._getframe()
        try:
            add(*arguments)
        except Exception as error:  # Such as an array on another library's GPU.
            self._builder.unguardable = f"uses an object that cannot be watched ({error})"
        self._ignored = ignored

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._ignored:
            if frame is self._ignored and (event == "return" or self._is_printing):
                self._ignored, self._is_printing = None, False
        elif event == "call":
            self._on_call(frame)
        elif event == "return":
            self._watched.discard(frame)
        elif event == "c_call" and frame in self._watched:
            package, name = package_of(_module_of(function)), function.__name__
            owner = function.__self__
            if function is print or owner is sys.stdout or owner is sys.stderr:
                # In a notebook, printing runs Python code that has state of its own.
                self._ignored, self._is_printing = frame, True
            elif package not in _PURE or name in _IMPURE:
                self._builder.unguardable = f"calls {name} of {package}"

    def _on_call(self, frame: FrameType) -> None:
        self._has_started = True
        code, origin = frame.f_code, _origin_of(str(frame.f_globals.get("__name__")))
        if origin is _Origin.IGNORED:
            self._ignored = frame
        elif origin is _Origin.USER or (
            origin is not _Origin.ZYXC
            and (frame.f_back in self._watched or code in self._builder.functions)
        ):
            self._watched.add(frame)
            if origin is not _Origin.NUMPY:
                self._try_guard(self._builder.add_code, code, frame.f_globals)
            if origin is _Origin.USER:
                self._defined.update(nested_codes(code))
                if set(code.co_freevars) - {"__class__"}:
                    self._closures.add(code)


def _module_of(function: Any) -> str:
    """The module of a function or a method that is written in C."""
    owner = function.__self__
    if function.__module__ or owner is None:
        return str(function.__module__ or "builtins")
    classes = (*owner.__mro__, type) if issubclass(type(owner), type) else type(owner).__mro__
    return str(next((c for c in classes if function.__name__ in vars(c)), classes[0]).__module__)
