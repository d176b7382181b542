"""Parsing and validating the dim, shape and count arguments of ops."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node, Shape
from zyxc.graph.sizes.symbols import Size, maximum, minimum

Ints: TypeAlias = int | Sequence[int]


class AxisError(ShapeError, IndexError):
    """A dim that the tensor lacks. PyTorch raises IndexError for it, so this is one too."""


def integer(name: str, value: Any) -> int:
    if isinstance(value, Size):
        return cast(int, +value)  # A Dim itself changes when it is bound again.
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} needs an integer, got {value!r}; convert it with int()") from None


def integers(name: str, given: Any) -> tuple[int, ...]:
    """One integer, a sequence of them, or a `*args` tuple that holds either."""
    if not isinstance(given, tuple | list | range):
        return (integer(name, given),)
    if len(given) == 1 and isinstance(given[0], tuple | list | range):
        given = given[0]
    return tuple([value if type(value) is int else integer(name, value) for value in given])


def args_or_kwarg(name: str, positional: tuple[Any, ...], keyword: Any) -> Any:
    """An argument given as varargs, as in `flip(0, 1)`, or by keyword, as in `flip(dims=...)`."""
    if keyword is not None and positional:
        raise DTypeError(f"{name} got both {positional} and {keyword}; give one of them")
    return positional if keyword is None else keyword


def shape_of(name: str, given: Any) -> Shape:
    shape = integers(name, given)
    if any(size < 0 for size in shape):
        raise ShapeError(f"{name} got the shape {shape}; make every size 0 or more")
    return shape


def axis_of(name: str, dim: int, rank: int) -> int:
    """`dim` as a non-negative axis. As in PyTorch, a scalar accepts the dims of a vector."""
    count = rank or 1
    dim = dim if type(dim) is int else integer(name, dim)
    if not -count <= dim < count:
        raise AxisError(
            f"{name}: dim {dim} is out of range for {rank} axes; use {-count} to {count - 1}"
        )
    return dim % count


def axes_of(name: str, dims: Any, rank: int) -> tuple[int, ...]:
    """Distinct `dims` as non-negative axes, in the order given. A scalar has none."""
    axes = tuple([axis_of(name, dim, rank) for dim in integers(name, dims)])
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name}: dims {dims} name an axis twice; give each axis once")
    return axes if rank else ()


def along(name: str, x: Node, dim: int) -> tuple[Node, int]:
    """`x`, as a vector if it is a scalar, and its axis `dim`."""
    return build.reshape(x, x.shape or (1,)), axis_of(name, dim, len(x.shape))


def span_of(entry: slice, size: int) -> tuple[int, int, int]:
    """The start, the count and the step. Unlike `range`, this leaves sizes that vary general."""
    try:
        given = [
            x if x is None else +x if isinstance(x, Size) else operator.index(x)
            for x in (entry.start, entry.stop)
        ]
        step = range(0, 0, 1 if entry.step is None else entry.step).step
    except (TypeError, ValueError):
        raise DTypeError(
            f"indexing got {entry}; give a slice integer bounds and a step that is not zero"
        ) from None
    ends = (0, size) if step > 0 else (size - 1, -1)
    low, high = ends[:: 1 if step > 0 else -1]
    start, stop = (
        default if end is None else minimum(maximum(end + size if end < 0 else end, low), high)
        for end, default in zip(given, ends, strict=True)
    )
    distance = stop - start if step > 0 else start - stop
    return start, maximum(0, (distance + abs(step) - 1) // abs(step)), step


def require_rank(name: str, shape: Shape, least: int) -> None:
    if len(shape) < least:
        raise ShapeError(
            f"{name} needs at least {least} axes, got the shape {shape}; add one with unsqueeze"
        )


def without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]
