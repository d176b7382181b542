"""Modules that only hold other modules."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from zyxc.errors import DTypeError
from zyxc.nn.module import Module
from zyxc.tensor.tracing.recording import note_iteration


class _Container(Module):
    """Its items are named by their keys alone. A module set as an attribute becomes one too."""

    _items: dict[str, Any]

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        others = {name: value for name, value in vars(self).items() if name != "_items"}
        return [*self._items.items(), *others.items()]

    def _put(self, name: str, module: Any) -> None:
        if not callable(module) or isinstance(module, type):
            raise DTypeError(
                f"{type(self).__name__} holds modules and functions, got {module!r} as item "
                f"{name}; write nn.ReLU() for nn.ReLU, and *layers for a list of layers"
            )
        self._items[name] = module

    def _all(self) -> dict[str, Any]:
        """The items, for a use that one more of them would change."""
        note_iteration(self._items)
        return self._items

    def __len__(self) -> int:
        return len(self._all())

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_items", ()):
            if "_items" in vars(self) and not name.startswith("_"):
                self._all()  # What `hasattr` finds depends on the items.
            raise AttributeError(f"{type(self).__name__} has no attribute or item {name!r}")
        return self._items[name]

    def __setattr__(self, name: str, value: Any) -> None:
        items = vars(self).get("_items")
        if items is not None and (name in items or isinstance(value, Module)):
            self._put(name, value)
            vars(self).pop(name, None)
        else:
            super().__setattr__(name, value)


class ModuleList(_Container):
    """A list of modules. A plain list does as well, unless it is the whole model."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self._items = {}
        self.extend(modules or ())

    def append(self, module: Callable[..., Any]) -> Self:
        # A slice of a Sequential keeps its names, so the next number may be taken.
        names = map(str, itertools.count(len(self)))
        self._put(next(name for name in names if name not in self._items), module)
        return self

    def extend(self, modules: Iterable[Callable[..., Any]]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    __iadd__ = extend

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all().values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        return self._items[self._name_at(index)]

    def __setitem__(self, index: int, module: Callable[..., Any]) -> None:
        self._put(self._name_at(index), module)

    def _name_at(self, index: int) -> str:
        names = list(self._all() if index < 0 else self._items)
        if not -len(names) <= index < len(names):
            raise IndexError(f"index {index} is outside a {type(self).__name__} of {len(names)}")
        return names[index]


class Sequential(ModuleList):
    """Modules or functions applied in turn. One dict of them gives them names."""

    def __init__(self, *layers: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> None:
        self._items = {}
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else None
        for name, layer in enumerate(layers) if named is None else named.items():
            self._put(str(name), layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._all().items())[index]))
        return super().__getitem__(index)


class ModuleDict(_Container):
    """Modules by name, which also read as attributes."""

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        self._items = {}
        self.update(modules or {})

    def update(self, modules: Mapping[str, Module]) -> None:
        for name, module in dict(modules).items():
            self._put(name, module)

    def keys(self) -> Iterable[str]:
        return self._all().keys()

    def values(self) -> Iterable[Any]:
        return self._all().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._all().items()

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self._put(name, module)
