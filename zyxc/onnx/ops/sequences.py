"""Sequences, which are lists while tracing, and optionals, which are a value or None."""

from typing import Any

import numpy as np

from zyxc.errors import ShapeError
from zyxc.graph.dtypes import Array, DType
from zyxc.onnx.table import op
from zyxc.onnx.values import Value, as_tensor
from zyxc.tensor.tensor import Tensor


def _place(position: int, length: int, last: int) -> int:
    if not -length <= position <= last:
        raise IndexError(f"position {position} is outside a sequence of {length}")
    return position + length if position < 0 else position


@op("SequenceEmpty")
def empty(*, dtype: DType = DType.F32) -> list[Value]:
    return []


@op("SequenceConstruct")
def construct(*items: Value) -> list[Value]:
    return list(items)


@op("SequenceLength")
def length_of(items: list[Value]) -> Array:
    return np.array(len(items), np.int64)


@op("SequenceAt")
def item_at(items: list[Value], position: int) -> Value:
    return items[_place(position, len(items), len(items) - 1)]


@op("SequenceInsert")
def insert(items: list[Value], item: Value, position: int | None = None) -> list[Value]:
    at = len(items) if position is None else _place(position, len(items), len(items))
    return [*items[:at], item, *items[at:]]


@op("SequenceErase")
def erase(items: list[Value], position: int | None = None) -> list[Value]:
    at = _place(-1 if position is None else position, len(items), len(items) - 1)
    return [*items[:at], *items[at + 1 :]]


@op("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None and not keepdims:
        return list(x.unbind(axis))
    return list(x.split(1 if split is None else split.tolist(), axis))


@op("ConcatFromSequence")
def concat_from_sequence(items: list[Value], *, axis: int, new_axis: int = 0) -> Tensor:
    return (Tensor.stack if new_axis else Tensor.cat)(list(map(as_tensor, items)), axis)


@op("Optional")
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@op("OptionalHasElement")
def has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@op("OptionalGetElement")
def get_element(value: Any) -> Any:
    if value is None:
        raise ShapeError("the optional is empty; give it a value")
    return value
