"""The leaves of a transform's arguments and results, each named by its path, as `carry['h']`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.node import Node, type_text
from zyxc.graph.sizes.symbols import Real, Size
from zyxc.tensor.handle import Handle, node_of
from zyxc.tensor.trees import attributes_of, instance_of, is_container, items_of

_NUMERIC = (Handle, bool, int, float, Size, Real, np.ndarray, np.generic)


def map_tree(change: Callable[[str, Any], Any], tree: Any, path: str) -> Any:
    """A copy of `tree` with `change(path, leaf)` for each leaf."""
    if not is_container(tree):
        return change(path, tree)
    items = items_of(tree)
    if hasattr(tree, "_fields"):
        items = [
            map_tree(change, x, f"{path}.{name}")
            for name, x in zip(tree._fields, items, strict=True)
        ]
    elif isinstance(items, dict):
        items = {key: map_tree(change, x, f"{path}[{key!r}]") for key, x in items.items()}
    elif items is not None:
        items = [map_tree(change, x, f"{path}[{at}]") for at, x in enumerate(items)]
    fields = {
        name: map_tree(change, x, f"{path}.{name}") for name, x in attributes_of(tree).items()
    }
    factory = tree.default_factory if isinstance(tree, defaultdict) else None
    return instance_of(type(tree), factory, items, fields)


def leaves_of(tree: Any, path: str) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    map_tree(leaves.setdefault, tree, path)
    return leaves


def nodes_of(tree: Any, path: str, like: Mapping[str, Node] | None = None) -> dict[str, Node]:
    """The tensors, arrays and numbers in `tree`. A Python number takes its dtype from `like`."""
    nodes = {}
    for at, leaf in leaves_of(tree, path).items():
        if isinstance(leaf, Handle):
            nodes[at] = node_of(leaf)
        elif isinstance(leaf, _NUMERIC):
            model = (like or {}).get(at)
            dtype = model.dtype if model and adopts_dtype(leaf, model) else None
            nodes[at] = node_of(Handle._tensor_class(leaf, dtype))
    return nodes


def adopts_dtype(leaf: Any, model: Node) -> bool:
    is_integer = type(leaf) in (int, Size) and model.dtype.is_integer
    return is_integer or (type(leaf) in (int, float, Size, Real) and model.dtype.is_float)


def require_alike(
    rule: str, expected: Mapping[str, Node], found: Mapping[str, Node], sides: tuple[str, str]
) -> None:
    """Raise unless both have the same leaves, shapes and dtypes. `sides` say whose each are."""
    for path in (*expected, *found):
        a, b = expected.get(path), found.get(path)
        if not (a and b and (a.shape, a.dtype) == (b.shape, b.dtype)):
            first, second = (type_text(x.shape, x.dtype) if x else "missing" for x in (a, b))
            is_cast = a and b and a.shape == b.shape
            remedy = "cast it with .to()" if is_cast else "give both one structure and shape"
            raise (DTypeError if is_cast else ShapeError)(
                f"{rule}, but {path} is {first} {sides[0]} and {second} {sides[1]}; {remedy}"
            )


def require_same_statics(rule: str, path: str, first: Any, second: Any) -> None:
    """Leaves such as text cannot change at run time, so they must agree."""
    ours, theirs = leaves_of(first, path), leaves_of(second, path)
    for at in ours | theirs:
        a, b = ours.get(at), theirs.get(at)
        if not isinstance(a, _NUMERIC) and a is not b and a != b:
            raise DTypeError(f"{rule}, but {at} is {a!r} and then {b!r}; make it a tensor")
