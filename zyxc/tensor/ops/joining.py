"""Concatenating, stacking, repeating, rolling and padding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import Scalar
from zyxc.graph.node import Node
from zyxc.graph.sizes.symbols import is_zero, maximum, same
from zyxc.tensor.axes import Ints, along, args_or_kwarg, axis_of, integers, require_rank, shape_of
from zyxc.tensor.handle import Handle, node_of, wrap
from zyxc.tensor.promotion import array_node, in_range, promote_types, scalar_of

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def _parts(name: str, tensors: Sequence[Tensor]) -> list[Node]:
    if isinstance(tensors, Handle | np.ndarray):
        raise DTypeError(f"{name} takes a list of tensors, got one; write Tensor.{name}([a, b])")
    parts = [array_node(name, tensor) for tensor in tensors]
    if not parts:
        raise ShapeError(f"{name} got an empty list; give it at least one tensor")
    dtype = functools.reduce(promote_types, (part.dtype for part in parts))
    return [build.cast(part, dtype) for part in parts]


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = _parts("cat", tensors)
    # An empty vector joins with anything, so that a loop can start from Tensor([]).
    parts = [part for part in parts if not same(part.shape, (0,))] or parts
    ranks = {len(part.shape) for part in parts}
    if len(ranks) > 1 or 0 in ranks:
        raise ShapeError(
            f"cat needs one number of axes, at least 1, got {[part.shape for part in parts]}; "
            "unsqueeze the smaller tensors, or use stack"
        )
    return wrap(build.concat(parts, axis_of("cat", dim, ranks.pop())))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = _parts("stack", tensors)
    shape = parts[0].shape
    for part in parts:
        if part.shape != shape:
            raise ShapeError(
                f"stack needs equal shapes, got {shape} and {part.shape}; pad them, or use cat"
            )
    axis = axis_of("stack", dim, len(shape) + 1)
    raised = (*shape[:axis], 1, *shape[axis:])
    return wrap(build.concat([build.reshape(part, raised) for part in parts], axis))


def meshgrid(*tensors: Tensor, indexing: str = "ij") -> tuple[Tensor, ...]:
    if indexing not in ("ij", "xy"):
        raise ValueError(f"meshgrid got indexing={indexing!r}; use 'ij' or 'xy'")
    is_list = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    vectors = _parts("meshgrid", list(tensors[0]) if is_list else tensors)
    if any(len(vector.shape) > 1 for vector in vectors):
        raise ShapeError(f"meshgrid needs vectors, got {[v.shape for v in vectors]}; flatten them")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple(vectors[axis].size for axis in axes)
    return tuple(
        wrap(build.spread(vector, [other for other in axes if other != axis], shape))
        for axis, vector in zip(axes, vectors, strict=True)
    )


def _rolled(x: Node, axis: int, shift: int) -> Node:
    size = x.shape[axis]
    shift %= maximum(1, size)
    wrapped = build.narrow(x, axis, size - shift, shift)
    return build.concat([wrapped, build.narrow(x, axis, 0, size - shift)], axis)


def roll(self: Tensor, shifts: Ints, dims: Ints | None = None) -> Tensor:
    x, steps = node_of(self), integers("roll", shifts)
    axes = () if dims is None else integers("roll", dims)
    if not axes:
        x, axes = build.reshape(x, (x.size,)), (0,)
    if len(steps) != len(axes):
        raise ShapeError(f"roll got shifts {shifts} and dims {dims}; give one shift for each dim")
    for shift, dim in zip(steps, axes, strict=True):
        x = _rolled(*along("roll", x, dim), shift)
    return wrap(build.reshape(x, self.shape))


def _repeated(x: Node, axis: int, count: int, *, each: bool) -> Node:
    """`count` copies of each element along `axis`, or of the whole axis."""
    if count == 1:
        return x
    added = axis + each
    copies = build.spread(x, [added], (*x.shape[:added], count, *x.shape[added:]))
    return build.reshape(copies, build.resized(x.shape, axis, x.shape[axis] * count))


def repeat(self: Tensor, *repeats: Ints) -> Tensor:
    counts = shape_of("repeat", repeats)
    if len(counts) < self.ndim:
        raise ShapeError(
            f"repeat got {counts} for the shape {self.shape}; give a count for every axis"
        )
    x = build.reshape(node_of(self), (1,) * (len(counts) - self.ndim) + self.shape)
    for axis, count in enumerate(counts):
        x = _repeated(x, axis, count, each=False)
    return wrap(x)


def tile(self: Tensor, *repeats: Ints, dims: Ints | None = None) -> Tensor:
    counts = shape_of("tile", args_or_kwarg("tile", repeats, dims))
    return repeat(self, (1,) * (self.ndim - len(counts)) + counts)


def repeat_interleave(self: Tensor, repeats: Ints | Tensor, dim: int | None = None) -> Tensor:
    """Counts in a tensor fix the result's shape, so they are read at once."""
    name, x = "repeat_interleave", node_of(self)
    x, axis = (build.reshape(x, (x.size,)), 0) if dim is None else along(name, x, dim)
    is_array = isinstance(repeats, Handle | np.ndarray)
    counts = shape_of(name, np.asarray(repeats).tolist() if is_array else repeats)
    if len(counts) == 1:
        return wrap(_repeated(x, axis, counts[0], each=True))
    if not is_zero(len(counts) - x.shape[axis]):
        raise ShapeError(
            f"{name} got {len(counts)} counts for an axis of {x.shape[axis]}; "
            "give one count, or one for each element"
        )
    sources = np.repeat(np.arange(len(counts)), np.array(counts, np.int64))
    return wrap(x).index_select(axis, sources)


def _reflected(x: Node, axis: int, before: int, after: int) -> list[Node]:
    last = x.shape[axis] - 1
    return [build.narrow(x, axis, before, before, -1), build.narrow(x, axis, last - 1, after, -1)]


def _replicated(x: Node, axis: int, before: int, after: int) -> list[Node]:
    return [
        build.expand(build.narrow(x, axis, at, 1), build.resized(x.shape, axis, count))
        for at, count in [(0, before), (x.shape[axis] - 1, after)]
    ]


def _wrapped(x: Node, axis: int, before: int, after: int) -> list[Node]:
    return [build.narrow(x, axis, x.shape[axis] - before, before), build.narrow(x, axis, 0, after)]


# For each mode, its two margins, and the fewest elements that a margin of some width needs.
_MARGINS: dict[str, tuple[Callable[[Node, int, int, int], list[Node]], Callable[[int], int]]] = {
    "reflect": (_reflected, lambda width: width + 1),
    "replicate": (_replicated, lambda width: 1),
    "circular": (_wrapped, lambda width: width),
}


def _cropped(x: Node, axis: int, before: int, after: int) -> Node:
    """`x` cropped by the negative widths."""
    start = maximum(0, -before)
    count = x.shape[axis] - start - maximum(0, -after)
    if count < 0:
        raise ShapeError(
            f"pad by ({before}, {after}) removes more than axis {axis} of {x.shape} has; crop less"
        )
    return build.narrow(x, axis, start, count)


def _with_margins(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    margins, needed = _MARGINS[mode]
    if maximum(before, after) <= 0:
        return x
    if x.shape[axis] < needed(maximum(before, after)):
        raise ShapeError(
            f"pad by ({before}, {after}) in {mode} mode needs {needed(maximum(before, after))} "
            f"elements, but axis {axis} of {x.shape} has fewer; pad less"
        )
    first, last = margins(x, axis, maximum(0, before), maximum(0, after))
    return build.concat([first, x, last], axis)


def pad(
    self: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar | None = None
) -> Tensor:
    """Widths come in (before, after) pairs, from the last axis backwards. Negative ones crop."""
    x, widths = node_of(self), integers("pad", pad)
    if len(widths) % 2:
        raise ShapeError(f"pad got the widths {widths}; give a (before, after) pair for each axis")
    require_rank(f"pad by {widths}", x.shape, len(widths) // 2)
    if mode != "constant" and (mode not in _MARGINS or value):
        raise ValueError(
            f"pad got mode={mode!r} and value={value}; "
            f"use 'constant' with a value, or one of {tuple(_MARGINS)} without"
        )
    fill = in_range("pad", scalar_of("pad", 0 if value is None else value), x.dtype)
    for axis, before, after in zip(range(self.ndim)[::-1], widths[::2], widths[1::2], strict=False):
        if mode == "constant":
            x = _cropped(x, axis, before, after)
            x = build.pad(x, axis, maximum(0, before), maximum(0, after), fill)
        elif mode == "circular":
            x = _with_margins(_cropped(x, axis, before, after), axis, before, after, mode)
        else:
            x = _cropped(_with_margins(x, axis, before, after, mode), axis, before, after)
    return wrap(x)
