"""The table of ops. An entry is a function, and its signature says all else about it.

Positional parameters are the op's inputs. One of type `Tensor` is always a tensor; one of type
`int`, `float`, `bool`, `list[int]`, `Array` or `Known` is read while tracing; any other comes as it
is. An `int`, in a list too, may be a `Size`, which `==` does not compare: use `is_zero`.
Keyword parameters are attributes: a `Literal` lists the values that are supported, and a `DType`
takes ONNX's number for one. Where an input was once an attribute, its parameter takes either.
A parameter `output_count` gets the number of the node's outputs. A function that takes
`**attributes` names, as `passes_to`, the function or class whose signature lists them.
"""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from zyxc.graph.dtypes import Array
from zyxc.graph.sizes.symbols import Size
from zyxc.onnx.ports import Port
from zyxc.onnx.values import Known, Sizes, Value, as_array, as_known, as_tensor
from zyxc.tensor.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])
# An input as it is known at load: a constant, what the file declares of it, or None if left out.
Foreseen: TypeAlias = Value | Port | None
# Names the mix of attributes and inputs that is not supported, if a node has it.
Objection: TypeAlias = Callable[[Mapping[str, Any], Sequence[Foreseen]], str | None]

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # whose specification the table has been checked against


def _integers(value: Value) -> list[Any]:
    if isinstance(value, Sizes):
        return [each if isinstance(each, Size) else int(each) for each in value.entries]
    return list(as_array(value).astype(int).reshape(-1).tolist())


def _integer(value: Value) -> Any:
    (only,) = _integers(value)
    return only


_READERS: dict[Any, Callable[[Any], Any]] = {
    int: _integer,
    float: lambda value: float(as_array(value).item()),
    bool: lambda value: bool(as_array(value).item()),
    list[int]: _integers,
    Array: as_array,
    Known: as_known,
}
_CONVERTERS = {Tensor: as_tensor, **_READERS}


@dataclass(frozen=True)
class Operator:
    """The function may return NotImplemented, to leave a node to ONNX's own definition."""

    function: Callable[..., Any]
    since: int = OLDEST_OPSET  # the op means this from that opset until its next entry
    folds: bool = True  # whether known inputs make its outputs known
    selects: bool = False  # whether data decides its outputs' shapes, so it runs between plans
    objection: Objection | None = None
    passes_to: Callable[..., Any] | None = None

    @functools.cached_property
    def hints(self) -> dict[str, Any]:
        """The type of each parameter, None aside."""
        hints = typing.get_type_hints(self.passes_to) if self.passes_to else {}
        hints |= typing.get_type_hints(self.function)
        return {name: _without_none(hint) for name, hint in hints.items() if name != "return"}

    @functools.cached_property
    def _input_hints(self) -> list[Any]:
        parameters = inspect.signature(self.function).parameters.values()
        return [self.hints[each.name] for each in parameters if each.kind < each.KEYWORD_ONLY]

    def _hint_at(self, position: int) -> Any:
        return self._input_hints[min(position, len(self._input_hints) - 1)]

    def reads(self, position: int) -> bool:
        """Whether the value of this input is needed while tracing."""
        return self._hint_at(position) in _READERS

    def apply(self, inputs: Iterable[Any], attributes: dict[str, Any]) -> Any:
        operands = []
        for position, value in enumerate(inputs):
            convert = _CONVERTERS.get(self._hint_at(position))
            operands.append(convert(value) if convert and value is not None else value)
        return self.function(*operands, **attributes)


OPERATORS: dict[str, list[Operator]] = {}


def op(name: str, **fields: Any) -> Callable[[F], F]:
    """Enter a function as the op `name`, with these fields of `Operator`."""

    def enter(function: F) -> F:
        entries = OPERATORS.setdefault(name, [])
        entries.append(Operator(function, **fields))
        entries.sort(key=lambda entry: entry.since)
        return function

    return enter


def _without_none(hint: Any) -> Any:
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return hint
    members = [member for member in typing.get_args(hint) if member is not types.NoneType]
    return functools.reduce(operator.or_, members)
