"""Taking the tensors out of nested arguments and results, and putting others in their place."""

from __future__ import annotations

import dataclasses
import enum
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from zyxc.errors import DTypeError
from zyxc.tensor.handle import Handle

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

# (kind, details, parts). Equal outlines stand for values that differ only in their tensors' data.
Outline: TypeAlias = tuple[str, Any, tuple["Outline", ...]]

_EMPTY_DICT: Outline = "dict", (), ()
_CONTAINERS = (list, tuple, dict)
_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, np.generic)


def outline_of(value: Any, tensors: dict[int, Tensor]) -> Outline:
    """The outline of `value`. Its tensors and arrays are added to `tensors`, by their ids."""
    if isinstance(value, Handle._tensor_class):
        key, node = id(value), value._node
        position = list(tensors).index(key) if key in tensors else len(tensors)
        tensors[key] = value
        return "tensor", (position, node.shape, node.dtype, node.device), ()
    kind = type(value)
    if kind is list or kind is tuple:
        return "sequence", kind, tuple([outline_of(item, tensors) for item in value])
    if kind is dict:
        return "dict", tuple(value), tuple([outline_of(item, tensors) for item in value.values()])
    if isinstance(value, np.ndarray):
        return outline_of(Handle._tensor_class(value), tensors)
    is_record = isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(kind)
    if is_record and not isinstance(value, enum.Enum):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        parts = outline_of(_items(value), tensors), outline_of(_attributes(value), tensors)
        return "instance", (kind, factory), parts
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but each traces differently.
    if isinstance(value, float | np.floating):
        return "float", (kind, float(value).hex()), ()
    return "other", (kind, value), ()


def outline_of_call(
    args: Sequence[Any], kwargs: dict[str, Any], tensors: dict[int, Tensor]
) -> tuple[Outline, ...]:
    """The outline of `kwargs`, then that of each of `args`."""
    outlines = [outline_of(kwargs, tensors) if kwargs else _EMPTY_DICT]
    for value in args:
        outlines.append(outline_of(value, tensors))
    return tuple(outlines)


def filled(outline: Outline, tensors: Sequence[Tensor]) -> Any:
    kind, details, parts = outline
    if kind == "tensor":
        return tensors[details[0]]
    if kind == "other":
        return details[1]
    if kind == "float":
        return details[0](float.fromhex(details[1]))
    items = [filled(part, tensors) for part in parts]
    if kind == "dict":
        return dict(zip(details, items, strict=True))
    return _instance(*details, *items) if kind == "instance" else details(items)


def without_floats(outline: Outline) -> Outline:
    """What is equal for outlines that differ only in Python's and NumPy's floats."""
    kind, details, parts = outline
    return kind, None if kind == "float" else details, tuple(map(without_floats, parts))


def require_plain(outline: Outline, source: str = "a function under jit") -> None:
    """Refuse a result that could hide tensors, which no replay would bring up to date."""
    kind, details, parts = outline
    if kind == "other" and not isinstance(details[1], _PLAIN):
        raise DTypeError(
            f"{source} cannot return a {details[0].__name__}; return tensors, numbers "
            "and text, or lists, tuples, dicts and dataclasses of them"
        )
    for part in parts:
        require_plain(part, source)


def _items(instance: Any) -> Any:
    """What `instance` stores as a dict, a list or a tuple, whichever methods it overrides."""
    base: Any
    for base in (OrderedDict, dict):
        if isinstance(instance, base):
            return dict(base.items(instance))
    for base in (list, tuple):
        if isinstance(instance, base):
            return list(base.__iter__(instance))
    return None


def _attributes(instance: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(instance)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _instance(kind: Any, factory: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """Made without its constructor, which may take other arguments or change them."""
    if issubclass(kind, tuple):
        try:
            instance: Any = tuple.__new__(kind, items)
        except TypeError:  # The class is written in C.
            instance = kind(items)
    elif issubclass(kind, list):
        list.extend(instance := list.__new__(kind), items)
    elif issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        instance = base.__new__(kind)
        for key, item in items.items():
            base.__setitem__(instance, key, item)
    else:
        instance = kind.__new__(kind)
    if factory is not None:
        instance.default_factory = factory
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance
