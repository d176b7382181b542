"""The registry of computed relations, and the Python function behind each."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from zyxc.egraph.egglog.terms import Field, list_text, parse_list, parse_op
from zyxc.errors import ZyxcError
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Shape
from zyxc.graph.ops import Op

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PARSERS: dict[Any, Callable[[str], Any]] = {
    int: int,
    str: str,
    Shape: parse_list,
    DType: DType.__getitem__,
    Op: parse_op,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {}
# For each relation, the parsers of the columns that a query must bind.
COMPUTED: dict[str, list[Callable[[str], Any]]] = {}


@functools.lru_cache(maxsize=1 << 14)
def answer(name: str, question: tuple[str, ...]) -> tuple[Field, ...] | None:
    """The row of the relation `name` that starts with `question`, if there is one."""
    try:
        given = [parse(text) for parse, text in zip(COMPUTED[name], question, strict=True)]
        found = _FUNCTIONS[name](*given)
    except (ZyxcError, ValueError, TypeError, LookupError):
        return None  # a user's rule may pass invalid arguments
    if not found:
        return None
    return (*question, *(() if found is True else map(_field, found)))


def _field(value: Shape | DType | Field) -> Field:
    if isinstance(value, tuple):
        return list_text(value)
    return value.name if isinstance(value, DType) else value


def relation(function: _Function) -> _Function:
    """Register `function` as the relation of the same name, with hyphens for underscores."""
    name = function.__name__.strip("_").replace("_", "-")
    parameters = inspect.signature(function).parameters.values()
    COMPUTED[name] = [_PARSERS[parameter.annotation] for parameter in parameters]
    _FUNCTIONS[name] = function
    return function
