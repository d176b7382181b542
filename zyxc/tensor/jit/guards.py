"""Guards: cheap checks that Python state is still what a trace saw."""

from __future__ import annotations

from collections.abc import Callable
from operator import is_
from types import MethodType
from typing import Any, TypeAlias

import numpy as np

MISSING: Any = object()  # stands for an attribute or an item that does not exist


# A function that reads a value, what it gave when the guard was made, and a label.
Guard: TypeAlias = tuple[Callable[[], Any], Any, Any]


class Guards(list[Guard]):
    def add(self, read: Callable[[], Any], label: Any) -> Any:
        """Guard what `read` gives now, and return that."""
        self.append((read, value := read(), label))
        return value

    def first_failure(self) -> Any:
        """The label of the first failing guard, or None. This runs on every call and replay."""
        for read, expected, label in self:
            if (found := read()) is not expected and not same(found, expected):
                return label
        return None

    def failing(self) -> list[Guard]:
        return [guard for guard in self if not same(guard[0](), guard[1])]


def same(a: Any, b: Any) -> bool:
    """Whether `a` and `b` are indistinguishable. 1 and 1.0 are not, nor are 0.0 and -0.0."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is tuple:
        return len(a) == len(b) and (all(map(is_, a, b)) or all(map(same, a, b)))
    if kind in (int, str, bytes, MethodType):
        return bool(a == b)
    return issubclass(kind, float | np.generic) and np.array(a).tobytes() == np.array(b).tobytes()
