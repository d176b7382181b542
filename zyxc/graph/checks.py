"""Conditions on values, tested whenever the graph runs and before it changes any state."""

from collections.abc import Iterable
from typing import NoReturn

from zyxc.errors import LinAlgError
from zyxc.graph import build
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.node import Node
from zyxc.graph.ops import Failure, Op

ERRORS: dict[str, type[Exception]] = {
    error.__name__: error for error in (IndexError, ValueError, ZeroDivisionError, LinAlgError)
}


def check(value: Node, failed: Node, error: type[Exception], message: str, *details: Node) -> Node:
    """`value`, unless the scalar `failed` is true: then `error`, each `{}` a scalar detail."""
    assert failed.dtype is DType.Bool and error.__name__ in ERRORS
    assert not any(scalar.shape for scalar in (failed, *details))
    failure = Failure(error.__name__, message)
    return Node(Op.CHECK, (value, failed, *details), value.shape, value.dtype, failure)


def checked_indices(indices: Node, size: int, name: str, *, wrap: bool) -> Node:
    """`indices` into an axis of `size`, in the narrowest of I32 and I64 that holds them.

    With `wrap`, negative ones count from the end. Any other outside the axis raises IndexError,
    naming the op `name`.
    """
    narrow = DType.I32 if size < 2**31 else DType.I64
    wide = build.cast(indices, DType.I64)
    first = -size if wrap and indices.dtype.is_signed else 0
    outside = (wide < first) | (wide >= size)
    every_axis = range(len(indices.shape))
    lowest, _ = indices.dtype.bounds
    culprit = build.reduce(build.where(outside, indices, lowest), Op.MAX, every_axis)
    if first:
        wide = build.where(wide < 0, wide + size, wide)
    message = (
        f"{name}: index {{}} is out of range for an axis of size {size}; "
        f"use indices from {first} to {size - 1}"
    )
    failed = build.reduce(outside, Op.MAX, every_axis)
    return check(build.cast(wide, narrow), failed, IndexError, message, culprit)


def fail(failure: Failure, details: Iterable[Array]) -> NoReturn:
    message = failure.message
    for detail in details:
        message = message.replace("{}", str(detail.item()), 1)
    raise ERRORS[failure.error](message)
