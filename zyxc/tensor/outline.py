"""Taking the tensors out of nested arguments and results, and putting others in their place."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from zyxc.errors import DTypeError
from zyxc.tensor.handle import Handle

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

# (kind, details, parts). Equal outlines stand for values that differ only in their tensors' data.
Outline: TypeAlias = tuple[str, Any, tuple["Outline", ...]]

_EMPTY_DICT: Outline = "dict", (), ()
_SEQUENCES = (list, tuple)
_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, np.generic)


def outline_of(value: Any, tensors: dict[int, Tensor]) -> Outline:
    """The outline of `value`. Its tensors and arrays are added to `tensors`, by their ids."""
    if isinstance(value, Handle._tensor_class):
        key, node = id(value), value._node
        position = list(tensors).index(key) if key in tensors else len(tensors)
        tensors[key] = value
        return "tensor", (position, node.shape, node.dtype, node.device), ()
    if isinstance(value, _SEQUENCES):
        return "sequence", type(value), tuple([outline_of(item, tensors) for item in value])
    if isinstance(value, dict):
        return "dict", tuple(value), tuple([outline_of(item, tensors) for item in value.values()])
    if isinstance(value, np.ndarray):
        return outline_of(Handle._tensor_class(value), tensors)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return "dataclass", _Prototype(value, fields), (outline_of(fields, tensors),)
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but each traces differently.
    if isinstance(value, float | np.floating):
        return "float", (type(value), float(value).hex()), ()
    return "other", (type(value), value), ()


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
    if kind == "dataclass":
        return _with_fields(details.instance, items[0])
    return details(*items) if hasattr(details, "_fields") else details(items)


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


class _Prototype:
    """A dataclass instance that compares by its class, since its fields are outlined apart."""

    def __init__(self, instance: Any, fields: Iterable[str]) -> None:
        self.instance = _with_fields(instance, dict.fromkeys(fields))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Prototype) and type(other.instance) is type(self.instance)

    def __hash__(self) -> int:
        return hash(type(self.instance))


def _with_fields(instance: Any, fields: dict[str, Any]) -> Any:
    instance = copy.copy(instance)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance
