"""Runtime checks on values, tested whenever the graph runs and before it changes any state."""

from collections.abc import Iterable
from typing import NoReturn

from zyxc.errors import LinAlgError
from zyxc.graph import build
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.node import Node, constant
from zyxc.graph.ops import Failure, Op
from zyxc.graph.sizes.symbols import Size, most, same

ERRORS: dict[str, type[Exception]] = {
    error.__name__: error for error in (IndexError, ValueError, ZeroDivisionError, LinAlgError)
}


def check(value: Node, failed: Node, error: type[Exception], message: str, *details: Node) -> Node:
    """`value`, but raises `error` if the scalar `failed` is true. `details` fill each `{}`."""
    assert failed.dtype is DType.Bool and error.__name__ in ERRORS
    assert not any(scalar.shape for scalar in (failed, *details))
    failure = Failure(error.__name__, message)
    return Node(Op.CHECK, (value, failed, *details), value.shape, value.dtype, failure)


def checked_indices(indices: Node, size: int, name: str, *, wrap: bool) -> Node:
    """`indices` into an axis of `size`, in the narrowest of I32 and I64 that holds them.

    With `wrap`, negative ones count from the end. Any other outside the axis raises IndexError,
    naming the op `name`.
    """
    narrow = DType.I32 if most(size) < 2**31 else DType.I64
    wide = build.cast(indices, DType.I64)
    first = -size if wrap and indices.dtype.is_signed else 0
    outside = (wide < first) | (wide >= size)
    every_axis = range(len(indices.shape))
    lowest, _ = indices.dtype.bounds
    culprit = build.reduce(build.where(outside, indices, lowest), Op.MAX, every_axis)
    if not same(first, 0):
        wide = build.where(wide < 0, wide + size, wide)
    ends = size, first, size - 1
    varying = [constant(each, (), DType.I64) for each in ends if isinstance(each, Size)]
    message = "{}: index {{}} is out of range for an axis of size {}; use indices from {} to {}"
    message = message.format(name, *("{}" if isinstance(each, Size) else each for each in ends))
    failed = build.reduce(outside, Op.MAX, every_axis)
    return check(build.cast(wide, narrow), failed, IndexError, message, culprit, *varying)


def fail(failure: Failure, details: Iterable[Array]) -> NoReturn:
    message = failure.message
    for detail in details:
        message = message.replace("{}", str(detail.item()), 1)
    raise ERRORS[failure.error](message)
