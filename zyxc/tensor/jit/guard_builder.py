"""Building guards on all the Python state that some code can reach.

Code reaches state through its globals and closure, and from there through the items of containers
and the attributes that it names. Bytecode does not say whose attribute a name is, so each name is
guarded on every object that has been reached.

Each function is added just before it first runs, so every guard holds the value from before the
call. One that fails right after the call shows a side effect.
"""

from __future__ import annotations

import importlib.util
import io
import operator
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from zyxc.tensor.jit.bytecode import Extent, Item, Use, names_in
from zyxc.tensor.jit.contents import COLLECTIONS, guard_contents, is_python_class
from zyxc.tensor.jit.guards import MISSING, Guards
from zyxc.tensor.tracing.recording import Cell

WHOLE = Extent.WHOLE
_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes, range, types.CodeType}
_attributes_of = object.__getattribute__


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_library(package: str) -> bool:
    return package in sys.stdlib_module_names or package in ("numpy", "ml_dtypes", "zyxc")


@dataclass
class _Namespace:
    """The attributes of an object, a class or a module."""

    entries: Mapping[str, Any]
    prefix: str  # for messages
    seen: dict[str, Any] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)


class GuardBuilder:
    def __init__(self) -> None:
        self.guards = Guards()
        self.generators = Guards()  # They matter only if the call itself draws from them.
        self.unguardable: str | None = None  # why this call cannot be guarded
        self.functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self.instances: dict[int, Any] = {}  # by id; the guards do not keep these alive
        self._codes: set[tuple[types.CodeType, int]] = set()
        self._executed: set[types.CodeType] = set()
        self._is_reflective = False  # Some code computes the names of attributes.
        self._uses: set[tuple[str, Use]] = {("__wrapped__", WHOLE), ("get_params", WHOLE)}
        self._objects: list[Any] = []
        self._namespaces: dict[int, _Namespace] = {}
        self._visited: dict[tuple[int, object], Any] = {}  # Holding a value keeps its id unique.
        self._worklist: list[tuple[Any, Use, str]] = []

    def add_value(self, value: Any, label: str) -> None:
        self._reference(value)
        self._worklist.append((value, WHOLE, label))
        self._drain()

    def add_attribute(self, owner: Any, name: str) -> None:
        """Guard an attribute that zyxc's own code reads or sets."""
        if self._is_new(owner, name):
            for holder in (owner, *type(owner).__mro__):
                self._guard_attribute(holder, name, WHOLE)
            self._drain()

    def add_members(self, owner: Any, kinds: tuple[type, ...]) -> None:
        """Guard which instances of `kinds` `owner` holds, directly or in lists, tuples or dicts."""
        if not self._is_new(owner, kinds):
            return
        attributes, label = _attributes_of(owner, "__dict__"), type(owner).__name__
        self.guards.add(partial(_types, attributes.values()), f"what a {label} holds")
        for name, value in list(attributes.items()):
            found = [type(value)]
            if issubclass(found[0], list | dict):
                items = value.values() if isinstance(value, dict) else value
                found = self.guards.add(partial(_distinct_types, items), f"{label}.{name}")
            if any(issubclass(kind, (*kinds, list, tuple, dict)) for kind in found):
                self.add_attribute(owner, name)

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Guard what `code` can reach. It is about to run with the globals `namespace`."""
        if (code, id(namespace)) in self._codes:
            return
        self._codes.add((code, id(namespace)))
        names = names_in(code)
        for name, use in names.globals:
            self._guard_name(self._namespace(namespace, namespace, ""), name, use)
        for name, level in names.imports:
            self._add_import("." * level + name, namespace.get("__package__"))
        if code not in self._executed:
            self._executed.add(code)
            for function in self.functions.get(code, ()):
                self._add_closure(function)
        # A method that a library calls is named nowhere in the user's code.
        uses = {*names.attributes, (code.co_name, WHOLE)} - self._uses
        self._uses |= uses
        for owner in self._objects:
            for name, use in uses:
                self._guard_attribute(owner, name, use)
        if names.is_reflective:
            self._become_reflective()
        self._drain()

    def _become_reflective(self) -> None:
        if not self._is_reflective:
            self._is_reflective = True
            for owner in self._objects:
                self._guard_all_attributes(owner)

    def _add_import(self, name: str, package: str | None) -> None:
        name = importlib.util.resolve_name(name, package)
        for each in {name, package_of(name)}:
            self._follow(partial(sys.modules.get, each), WHOLE, f"the module {each}")

    def _add_closure(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._follow(partial(getattr, function, name), WHOLE, f"{code.co_name}.{name}")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, use in names_in(code).cells:
            if name in cells:
                self._follow(partial(_cell_contents, cells[name]), use, name)

    def _is_new(self, value: Any, aspect: object) -> bool:
        is_new = (id(value), aspect) not in self._visited
        self._visited[id(value), aspect] = value
        return is_new

    def _reference(self, value: Any) -> Callable[[], Any]:
        """A weak reference where one is possible, so that a model which is dropped is freed."""
        if not _is_instance(value):
            return lambda: value
        self.instances[id(value)] = value
        return weakref.ref(value)

    def _follow(self, read: Callable[[], Any], use: Use, label: str) -> Any:
        """Guard what `read` gives, and later what can be reached from that."""
        if _is_instance(value := read()):
            reference = self._reference(value)
            self.guards.add(lambda: read() is reference() is not None, label)
        else:
            self.guards.add(read, label)
        self._worklist.append((value, use, label))
        return value

    def _drain(self) -> None:
        while self._worklist:
            value, use, label = self._worklist.pop()
            kind = type(value)
            if kind in _IMMUTABLE or issubclass(kind, Cell) or value is MISSING:
                continue
            if self._is_new(value, use) and not self._add_part(value, use, label):
                self._worklist += ((item, WHOLE, label) for item in self._contents(value, label))
                self._add_object(value)

    def _add_part(self, value: Any, use: Use, label: str) -> bool:
        """Guard only what is used of `value`, if its type is known to allow that."""
        kind = type(value)
        if use is Extent.SIZE and kind in (np.ndarray, np.memmap):
            self.guards.add(lambda: (value.shape, value.dtype), label)
        elif use is Extent.SIZE and kind in (*COLLECTIONS, dict):
            self.guards.add(value.__len__, label)
        elif isinstance(use, Item) and kind is dict:
            self._follow(partial(value.get, use.key, MISSING), WHOLE, f"{label}[{use.key!r}]")
        else:
            return False
        return True

    def _contents(self, value: Any, label: str) -> Iterable[Any]:
        """Guard what `value` holds other than in attributes, and return the objects among that."""
        kind = type(value)
        if kind is types.FunctionType:
            self.functions.setdefault(value.__code__, []).append(value)
            if value.__code__ in self._executed:
                self._add_closure(value)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self._become_reflective()
        elif str(kind.__module__).startswith("numpy.random"):
            self.generators.add(partial(pickle.dumps, value), f"draws from {label}")
        elif _is_opaque_iterator(kind):
            is_output = value is sys.stdout or value is sys.stderr
            if issubclass(kind, io.IOBase):
                is_output = is_output or not (value.closed or value.readable())
            if not is_output:
                self.unguardable = f"uses the iterator {label}"
        else:
            return guard_contents(value, partial(self.guards.add, label=label))
        return ()

    def _add_object(self, value: Any) -> None:
        """Guard the attributes of `value` and of its classes that any code has named so far."""
        kind = type(value)
        is_class, is_function = issubclass(kind, type), kind is types.FunctionType
        package = package_of((value if is_function or is_class else kind).__module__)
        is_constant = is_class and not is_python_class(value)
        is_constant |= is_function and is_library(package) and not vars(value)
        if is_constant or package == "logging" or not self._is_new(value, "attributes"):
            return
        if is_class:
            self._worklist += ((base, WHOLE, base.__name__) for base in value.__mro__)
        if is_python_class(kind):
            self._worklist.append((kind, WHOLE, kind.__name__))
        if issubclass(kind, threading.local):
            self.guards.add(partial(vars, value), "the thread")
        elif not (is_library(package) or is_function or is_class):
            attributes = _attributes_of(value, "__dict__") if kind.__dictoffset__ else None
            is_intact = partial(_is_intact, self._reference(value), kind, attributes)
            self.guards.add(is_intact, f"a {kind.__name__}")
        if value is sys.modules.get("numpy.random"):
            self._worklist.append((np.random.rand, WHOLE, "np.random"))  # a method of its generator
        self._objects.append(value)
        for name, use in self._uses:
            self._guard_attribute(value, name, use)
        if self._is_reflective:
            self._guard_all_attributes(value)
        if is_class and package != "zyxc":  # Operators call methods that no code names.
            for name, member in list(vars(value).items()):
                if name.startswith("__") and callable(member) and name != "__class__":
                    self._guard_attribute(value, name, WHOLE)

    def _guard_all_attributes(self, owner: Any) -> None:
        """Guard every attribute of `owner`, unless it is part of a library."""
        kind = type(owner)
        is_module = issubclass(kind, types.ModuleType)
        if is_module or issubclass(kind, type):
            if is_library(package_of(owner.__name__ if is_module else owner.__module__)):
                return
        elif package_of(kind.__module__) == "zyxc" and not kind.__module__.startswith("zyxc.nn"):
            return
        for name in (name for base in kind.__mro__ for name in vars(base).get("__slots__", ())):
            self._guard_attribute(owner, name, WHOLE)
        if namespace := self._namespace_of(owner):
            names = partial(_ordinary_names, namespace.entries)
            self.guards.add(names, f"the attributes of {namespace.prefix[:-1]}")
            for name, value in list(namespace.entries.items()):
                # Following every module and class that a module imports would reach everything.
                is_import = is_module and issubclass(type(value), type | types.ModuleType)
                if not is_import and not name.startswith("__"):
                    self._guard_name(namespace, name, WHOLE)

    def _guard_attribute(self, owner: Any, name: str, use: Use) -> None:
        """Guard the attribute that `owner` itself has, in its `__dict__` or a slot, or lacks."""
        if namespace := self._namespace_of(owner):
            self._guard_name(namespace, name, use)
        kind = type(owner)
        slot = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
        is_slot = type(slot) is types.MemberDescriptorType and not name.startswith("__")
        if is_slot and self._is_new(owner, (name, use)):
            self._follow(partial(_slot_contents, slot, owner), use, f"{kind.__name__}.{name}")

    def _namespace_of(self, owner: Any) -> _Namespace | None:
        kind = type(owner)
        if issubclass(kind, type):
            is_mutable = is_python_class(owner)
            return self._namespace(owner, vars(owner), f"{owner.__name__}.") if is_mutable else None
        if issubclass(kind, threading.local | types.ModuleType):
            entries = vars(owner)
        elif kind.__dictoffset__:
            entries = _attributes_of(owner, "__dict__")
        else:
            return None
        return self._namespace(entries, entries, f"{entries.get('__name__', kind.__name__)}.")

    def _namespace(self, key: Any, entries: Mapping[str, Any], prefix: str) -> _Namespace:
        if id(key) not in self._namespaces:
            self._is_new(key, "namespace")
            self._namespaces[id(key)] = _Namespace(entries, prefix)
        return self._namespaces[id(key)]

    def _guard_name(self, namespace: _Namespace, name: str, use: Use) -> None:
        entries, label = namespace.entries, namespace.prefix + name
        if name in namespace.seen:
            self._worklist.append((namespace.seen[name], use, label))
        elif name in namespace.missing:
            pass
        elif name in entries:
            namespace.seen[name] = self._follow(partial(entries.get, name, MISSING), use, label)
        else:
            # One guard covers all the names that a namespace lacks.
            if not namespace.missing:
                lacks = partial(entries.keys().isdisjoint, namespace.missing)
                self.guards.add(lacks, f"the attributes of {namespace.prefix[:-1] or 'its module'}")
            namespace.missing.add(name)


def _types(values: Collection[Any]) -> tuple[type, ...]:
    return tuple(map(type, values))


def _distinct_types(values: Collection[Any]) -> tuple[type, ...]:
    return tuple(dict.fromkeys(map(type, values)))


def _is_instance(value: Any) -> bool:
    """Whether `value` is a weakly referenceable instance of a Python class, and no tensor."""
    kind = type(value)
    is_weak = is_python_class(kind) and kind.__weakrefoffset__
    return bool(is_weak) and not issubclass(kind, type | Cell)


def _is_opaque_iterator(kind: type) -> bool:
    """A generator, or an iterator written in C, whose position no guard can read."""
    is_iterator = issubclass(kind, Iterator) and kind not in weakref.ProxyTypes
    return is_iterator and type(getattr(kind, "__next__", None)) is not types.FunctionType


def _is_intact(reference: Callable[[], Any], kind: type, attributes: Any) -> bool:
    """Whether an object still has its class and its `__dict__`."""
    value = reference()
    return type(value) is kind and (
        attributes is None or _attributes_of(value, "__dict__") is attributes
    )


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _slot_contents(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def _ordinary_names(entries: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple([name for name in entries if name[:2] != "__"])
