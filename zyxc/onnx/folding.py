"""Arithmetic on shapes in which sizes vary. What is not folded here is computed as a tensor."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zyxc.graph.dtypes import DType
from zyxc.graph.sizes.symbols import Size, is_zero, maximum, minimum
from zyxc.onnx.table import Operator
from zyxc.onnx.values import LARGEST_KNOWN, Known, Sizes, dtype_of, entries_of, known
from zyxc.tensor.handle import value_of

# These only move the elements of their first input, or Concat of all.
_MOVES = {"Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Transpose"}
_MOVES |= {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}

_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": lambda a, b: is_zero(a - b),
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = _COMPARISONS | {
    "Abs": abs,
    "Add": operator.add,
    "Cast": operator.pos,
    "Ceil": operator.pos,
    "Div": lambda a, b: a // b if a >= 0 and b > 0 else None,
    "Floor": operator.pos,
    "Max": lambda *sizes: _extreme(maximum, sizes),
    "Min": lambda *sizes: _extreme(minimum, sizes),
    "Mod": lambda a, b: a % b if a >= 0 and b > 0 else None,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda holds, a, b: a if holds else b,
}


def folded(
    op_type: str, entry: Operator, inputs: Sequence[Any], attributes: dict[str, Any]
) -> Sequence[Known] | None:
    """A node's results, if its inputs are known, some of them vary, and the results are sizes."""
    kinds = {type(each) for each in inputs if each is not None}
    if Sizes not in kinds or not kinds <= {Sizes, np.ndarray}:
        return None
    if op_type in _MOVES:
        count = len(inputs) if op_type == "Concat" else 1
        return _moved(entry, inputs[:count], inputs[count:], attributes)
    result = None
    if (
        op_type == "ReduceProd"
        and inputs[0].ndim == 1
        and not attributes.get("noop_with_empty_axes")
    ):
        shape = (1,) * attributes.get("keepdims", 1)
        result = known([math.prod(entries_of(inputs[0]))], shape, dtype_of(inputs[0]))
    elif op_type in _ELEMENTWISE:
        dtype = DType.Bool if op_type in _COMPARISONS else dtype_of(inputs[-1])
        result = _mapped(op_type, inputs, attributes.get("to", dtype))
    return None if result is None else [result]


def _extreme(choose: Callable[[Any, Any], Any], sizes: Sequence[Any]) -> Any:
    return choose(sizes[0], _extreme(choose, sizes[1:])) if sizes[1:] else sizes[0]


def _places(value: Known, first: int = 0) -> Any:
    return np.arange(first, first + math.prod(value.shape)).reshape(value.shape)


def _moved(
    entry: Operator, sources: Sequence[Known], settings: Sequence[Any], attributes: dict[str, Any]
) -> list[Known] | None:
    """The op itself moves each element's number."""
    if any(isinstance(each, Sizes) for each in settings):
        return None
    entries, numbers = list[Any](), []
    for source in sources:
        numbers.append(_places(source, len(entries)))
        entries += entries_of(source)
    moved, results = entry.apply([*numbers, *settings], attributes), []
    for each in moved if isinstance(moved, tuple) else [moved]:
        if each.numel() > LARGEST_KNOWN:
            return None
        chosen = [entries[at] for at in value_of(each).flat]
        if (result := known(chosen, each.shape, dtype_of(sources[0]))) is None:
            return None
        results.append(result)
    return results


def _mapped(op_type: str, inputs: Sequence[Known], dtype: DType) -> Known | None:
    places = np.broadcast_arrays(*map(_places, inputs))
    columns = [
        [entries[at] for at in own.flat]
        for entries, own in zip(map(entries_of, inputs), places, strict=True)
    ]
    are_whole = all(isinstance(each, int | Size) for column in columns for each in column)
    if not are_whole or (op_type == "Div" and dtype.is_float):
        return None
    return known(list(map(_ELEMENTWISE[op_type], *columns)), places[0].shape, dtype)
