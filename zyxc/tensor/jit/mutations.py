"""Replaying a jitted function's mutations of list, dict and dataclass arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from zyxc.tensor.jit.guards import MISSING, same
from zyxc.tensor.trees import attributes_of, is_container, items_of


class Edit(NamedTuple):
    position: int  # among the containers of the arguments
    is_attribute: bool
    removed: list[Any]
    stored: dict[Any, Any]


def containers_in(value: Any) -> Iterator[Any]:
    if is_container(value):
        yield value
        items = items_of(value) or ()
        for item in (
            *(items.values() if isinstance(items, dict) else items),
            *attributes_of(value).values(),
        ):
            yield from containers_in(item)


class Mutations:
    def __init__(self, arguments: Sequence[Any]) -> None:
        self._before = [(each, _parts(each)) for x in arguments for each in containers_in(x)]

    def edits(self) -> list[Edit]:
        found = []
        for position, (container, parts) in enumerate(self._before):
            for is_attribute, old, new in zip((False, True), parts, _parts(container), strict=True):
                removed = [key for key in old if key not in new]
                stored = {key: x for key, x in new.items() if not same(x, old.get(key, MISSING))}
                if removed or stored:
                    found.append(Edit(position, is_attribute, removed, stored))
        return found


def apply(edits: Sequence[Edit], arguments: Sequence[Any]) -> None:
    containers = [each for argument in arguments for each in containers_in(argument)]
    for position, is_attribute, removed, stored in edits:
        container = containers[position]
        for key in reversed(removed):
            (object.__delattr__ if is_attribute else type(container).__delitem__)(container, key)
        for key, value in stored.items():
            if is_attribute:
                object.__setattr__(container, key, value)
            elif isinstance(container, list):
                container[key : key + 1] = [value]  # which appends at the end
            else:
                container[key] = value


def _parts(container: Any) -> tuple[dict[Any, Any], dict[str, Any]]:
    items = items_of(container)
    by_key = dict(enumerate(items)) if isinstance(items, list) else items or {}
    return by_key, attributes_of(container)
