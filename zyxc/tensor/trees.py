"""Pytrees: flattening nested arguments and results into tensors and a `TreeDef`, and back."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from zyxc.errors import DTypeError
from zyxc.tensor.handle import Handle, as_subclass

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

# (kind, metadata, children). Two values with equal treedefs differ only in their tensors' data.
TreeDef: TypeAlias = tuple[str, Any, tuple["TreeDef", ...]]

_EMPTY_DICT: TreeDef = "dict", (), ()
_CONTAINERS = (list, tuple, dict)
_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, np.generic)


def flatten(value: Any, tensors: dict[int, Tensor]) -> TreeDef:
    """The treedef of `value`. Its tensors and arrays are added to `tensors`, keyed by id."""
    if isinstance(value, Handle._tensor_class):
        key, node = id(value), value._node
        position = list(tensors).index(key) if key in tensors else len(tensors)
        tensors[key] = value
        return "tensor", (position, node.shape, node.dtype, node.device, type(value)), ()
    kind = type(value)
    if kind is list or kind is tuple:
        return "sequence", kind, tuple([flatten(item, tensors) for item in value])
    if kind is dict:
        return "dict", tuple(value), tuple([flatten(item, tensors) for item in value.values()])
    if isinstance(value, np.ndarray):
        return flatten(Handle._tensor_class(value), tensors)
    if is_container(value):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        children = flatten(items_of(value), tensors), flatten(attributes_of(value), tensors)
        return "instance", (kind, factory), children
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but each traces differently.
    if isinstance(value, float | np.floating):
        return "float", (kind, float(value).hex()), ()
    if type(kind.__eq__) is FunctionType:
        return "other", (kind, value, _fingerprint(value)), ()
    return "other", (kind, value), ()


def _fingerprint(value: Any, *ancestors: int) -> Any:
    """A key that distinguishes objects which their class's `__eq__` may call equal."""
    kind = type(value)
    if isinstance(value, _PLAIN):
        return kind, repr(value)
    if isinstance(value, Handle):
        return id(value)
    if id(value) in ancestors:
        return ancestors.index(id(value))
    is_user_class = kind.__module__.partition(".")[0] not in sys.stdlib_module_names
    if is_container(value) or (is_user_class and type(kind.__eq__) is FunctionType):
        items = items_of(value) or ()
        children = [*items, *(items.values() if isinstance(items, dict) else ())]
        children += itertools.chain(*attributes_of(value).items())
        return kind, *(_fingerprint(child, *ancestors, id(value)) for child in children)
    return id(value) if kind.__hash__ is None else value


def flatten_call(
    args: Sequence[Any], kwargs: dict[str, Any], tensors: dict[int, Tensor]
) -> tuple[TreeDef, ...]:
    """The signature of a call: the treedef of `kwargs`, then that of each of `args`."""
    treedefs: tuple[TreeDef, ...] = (flatten(kwargs, tensors) if kwargs else _EMPTY_DICT,)
    for value in args:
        treedefs += (flatten(value, tensors),)
    return treedefs


def unflatten(treedef: TreeDef, tensors: Sequence[Tensor]) -> Any:
    kind, metadata, children = treedef
    if kind == "tensor":
        tensor = tensors[metadata[0]]
        return tensor if type(tensor) is metadata[-1] else as_subclass(tensor, metadata[-1])
    if kind == "other":
        return metadata[1]
    if kind == "float":
        return metadata[0](float.fromhex(metadata[1]))
    items = [unflatten(child, tensors) for child in children]
    if kind == "dict":
        return dict(zip(metadata, items, strict=True))
    return instance_of(*metadata, *items) if kind == "instance" else metadata(items)


def without_floats(treedef: TreeDef) -> TreeDef:
    """`treedef` with the types and values of Python and NumPy floats erased."""
    kind, metadata, children = treedef
    return kind, None if kind == "float" else metadata, tuple(map(without_floats, children))


def without_sizes(treedef: TreeDef) -> TreeDef:
    """`treedef` with only the rank of each tensor's shape."""
    kind, metadata, children = treedef
    if kind == "tensor":
        return kind, (metadata[0], len(metadata[1]), *metadata[2:]), ()
    return (kind, metadata, tuple(map(without_sizes, children))) if children else treedef


def with_weak_refs(treedef: TreeDef) -> TreeDef:
    """An equal treedef that refers only weakly to objects such as models."""
    kind, metadata, children = treedef
    if kind == "other" and metadata[0].__eq__ is object.__eq__ and metadata[0].__weakrefoffset__:
        metadata = metadata[0], _Weak(metadata[1])
    return kind, metadata, tuple(map(with_weak_refs, children))


class _Weak(weakref.ref[Any]):
    """A weak reference that is equal to its object."""

    __hash__ = weakref.ref.__hash__

    def __eq__(self, other: object) -> bool:
        return self() is (other() if isinstance(other, _Weak) else other)


def static_objects(treedef: TreeDef) -> Iterator[Any]:
    """The classes, dict keys and non-tensor leaves that a treedef refers to."""
    kind, metadata, children = treedef
    if kind in ("other", "instance", "dict"):
        yield from metadata[1:2] if kind == "other" else metadata
    for child in children:
        yield from static_objects(child)


def require_plain(treedef: TreeDef, source: str = "a function under jit") -> None:
    """Reject a result with opaque leaves: they could hide tensors that no replay would update."""
    kind, metadata, children = treedef
    if kind == "other" and not isinstance(metadata[1], _PLAIN):
        raise DTypeError(
            f"{source} cannot return a {metadata[0].__name__}; return tensors, numbers "
            "and text, or lists, tuples, dicts and dataclasses of them"
        )
    for child in children:
        require_plain(child, source)


def is_container(value: Any) -> bool:
    is_record = isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(type(value))
    return is_record and not isinstance(value, enum.Enum)


def items_of(instance: Any) -> Any:
    """What `instance` stores as a dict, a list or a tuple, whichever methods it overrides."""
    base: Any
    for base in (OrderedDict, dict):
        if isinstance(instance, base):
            return dict(base.items(instance))
    for base in (list, tuple):
        if isinstance(instance, base):
            return list(base.__iter__(instance))
    return None


def attributes_of(instance: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(instance)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def instance_of(kind: Any, factory: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """Rebuild an instance without its constructor, which may take other arguments or alter them."""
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
