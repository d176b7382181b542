"""Ops that only change how elements are addressed. Kernels read through them at no cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.sizes.symbols import is_zero
from zyxc.tensor.axes import (
    Ints,
    along,
    args_or_kwarg,
    axes_of,
    axis_of,
    integer,
    integers,
    require_rank,
    shape_of,
    span_of,
    without,
)
from zyxc.tensor.handle import Handle, node_of, wrap
from zyxc.tensor.ops.conversion import bitcast

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def _inferred(name: str, shape: Shape, source: Shape) -> Shape:
    """`shape` with any -1 replaced, so that it has as many elements as `source`."""
    size, complete = math.prod(source), shape
    if shape.count(-1) == 1 and (known := -math.prod(shape)):
        complete = build.resized(shape, shape.index(-1), size // known)
    if math.prod(complete) != size or any(size < 0 for size in complete):
        raise ShapeError(
            f"{name} cannot arrange the {size} elements of {source} as {shape}; give sizes with "
            "that product, of which one may be -1 if the others fix it"
        )
    return complete


def reshape(self: Tensor, *sizes: Ints, shape: Ints | None = None) -> Tensor:
    x, given = node_of(self), integers("reshape", args_or_kwarg("reshape", sizes, shape))
    return wrap(build.reshape(x, _inferred("reshape", given, x.shape)))


def view(self: Tensor, *shape: Ints | DType) -> Tensor:
    """`reshape`, or given a dtype, `bitcast`."""
    if len(shape) == 1 and isinstance(shape[0], DType | np.dtype | type):
        return bitcast(self, shape[0])
    x = node_of(self)
    return wrap(build.reshape(x, _inferred("view", integers("view", shape), x.shape)))


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    return reshape(self, other.shape)


def flatten(self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = self.shape
    first, last = (axis_of("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"flatten: start_dim {start_dim} is after end_dim {end_dim}; swap them")
    merged = (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])
    return wrap(build.reshape(node_of(self), merged))


def unflatten(self: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    require_rank("unflatten", self.shape, 1)
    shape, axis = self.shape, axis_of("unflatten", dim, self.ndim)
    parts = _inferred("unflatten", integers("unflatten", sizes), (shape[axis],))
    return wrap(build.reshape(node_of(self), shape[:axis] + parts + shape[axis + 1 :]))


def squeeze(self: Tensor, dim: Ints | None = None, *more: int) -> Tensor:
    rank = self.ndim
    axes = range(rank) if dim is None else axes_of("squeeze", (dim, *more), rank)
    x, ones = node_of(self), [axis for axis in axes if is_zero(self.shape[axis] - 1)]
    for axis in ones:  # A size that varies is 1 only by that guard.
        x = build.narrow(x, axis, 0, 1)
    return wrap(build.reshape(x, tuple(n for axis, n in enumerate(x.shape) if axis not in ones)))


def unsqueeze(self: Tensor, dim: int) -> Tensor:
    shape, axis = self.shape, axis_of("unsqueeze", dim, self.ndim + 1)
    return wrap(build.reshape(node_of(self), (*shape[:axis], 1, *shape[axis:])))


def expand(self: Tensor, *sizes: Ints, size: Ints | None = None) -> Tensor:
    given = integers("expand", args_or_kwarg("expand", sizes, size))
    added = len(given) - self.ndim
    shape = [
        self.shape[axis - added] if wanted == -1 and axis >= added >= 0 else wanted
        for axis, wanted in enumerate(given)
    ]
    return wrap(build.expand(node_of(self), shape_of("expand", shape)))


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    return expand(self, other.shape)


def permute(self: Tensor, *axes: Ints, dims: Ints | None = None) -> Tensor:
    order = axes_of("permute", args_or_kwarg("permute", axes, dims), self.ndim)
    return wrap(build.permute(node_of(self), order))


def transpose(self: Tensor, dim0: int, dim1: int) -> Tensor:
    rank = self.ndim
    first, second = axis_of("transpose", dim0, rank), axis_of("transpose", dim1, rank)
    order = list(range(rank))
    if rank:
        order[first], order[second] = second, first
    return wrap(build.permute(node_of(self), order))


def reversed_axes(self: Tensor) -> Tensor:
    return wrap(build.permute(node_of(self), reversed(range(self.ndim))))


def t(self: Tensor) -> Tensor:
    if self.ndim > 2:
        raise ShapeError(f"t takes at most 2 axes, got {self.shape}; use transpose or .mT")
    return reversed_axes(self)


def transposed_matrices(self: Tensor) -> Tensor:
    require_rank("mT", self.shape, 2)
    return transpose(self, -2, -1)


def moved(x: Node, sources: Sequence[int], destinations: Sequence[int]) -> Node:
    """`x` with each source axis at its destination, and the others in their old order."""
    order = [axis for axis in range(len(x.shape)) if axis not in sources]
    for destination, source in sorted(zip(destinations, sources, strict=True)):
        order.insert(destination, source)
    return build.permute(x, order)


def movedim(self: Tensor, source: Ints, destination: Ints) -> Tensor:
    sources, destinations = (axes_of("movedim", dims, self.ndim) for dims in (source, destination))
    if len(sources) != len(destinations):
        raise ShapeError(f"movedim cannot move {source} to {destination}; give as many of each")
    return wrap(moved(node_of(self), sources, destinations))


def flip(self: Tensor, *axes: Ints, dims: Ints | None = None) -> Tensor:
    x = node_of(self)
    for axis in axes_of("flip", args_or_kwarg("flip", axes, dims), self.ndim):
        x = build.flip(x, axis)
    return wrap(x)


def narrow(self: Tensor, dim: int, start: int, length: int) -> Tensor:
    require_rank("narrow", self.shape, 1)
    x, axis = along("narrow", node_of(self), dim)
    size, first, count = x.shape[axis], integer("narrow", start), integer("narrow", length)
    first += size if first < 0 else 0
    if not 0 <= first <= first + count <= size:
        raise IndexError(
            f"narrow: {length} elements from {start} do not fit dim {dim} of {self.shape}; "
            f"keep start + length within {size}"
        )
    return wrap(build.narrow(x, axis, first, count))


def out_of_range(name: str, index: int, size: int, first: int) -> IndexError:
    return IndexError(
        f"{name}: index {index} is out of range for an axis of size {size}; "
        f"use indices from {first} to {size - 1}"
    )


def narrow_to_index(name: str, x: Node, axis: int, index: int) -> Node:
    """`x` at one `index` along `axis`, which stays with size one."""
    size = x.shape[axis]
    if not -size <= index < size:
        raise out_of_range(name, index, size, -size)
    return build.narrow(x, axis, index + size if index < 0 else index, 1)


def select(self: Tensor, dim: int, index: int) -> Tensor:
    require_rank("select", self.shape, 1)
    x, axis = along("select", node_of(self), dim)
    chosen = narrow_to_index("select", x, axis, integer("select", index))
    return wrap(build.reshape(chosen, without(x.shape, axis)))


def unbind(self: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    require_rank("unbind", self.shape, 1)
    axis = axis_of("unbind", dim, self.ndim)
    return tuple(select(self, axis, index) for index in range(self.shape[axis]))


def iterate(self: Tensor) -> Iterator[Tensor]:
    """The rows of the value that the tensor has now, whatever it is assigned meanwhile."""
    count, rows = len(self), wrap(node_of(self))
    return (select(rows, 0, index) for index in range(count))


def split(self: Tensor, split_size: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    require_rank("split", self.shape, 1)
    x, axis = along("split", node_of(self), dim)
    size, counts = x.shape[axis], shape_of("split", split_size)
    if not isinstance(split_size, Sequence) and counts[0]:
        # Guards hold a size that varies to this many pieces.
        starts = itertools.takewhile(
            lambda at: at < size, (counts[0] * n for n in itertools.count(1))
        )
        whole = sum(1 for _ in starts)
        counts = (*counts[:1] * whole, size - counts[0] * whole)
    if sum(counts) != size:
        raise ShapeError(
            f"split cannot cut dim {dim} of {self.shape} by {split_size}; "
            f"give one size above zero, or sizes that add up to {size}"
        )
    spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return tuple(wrap(build.narrow(x, axis, start, stop - start)) for start, stop in spans)


def _piece_count(name: str, count: int) -> int:
    if integer(name, count) < 1:
        raise ShapeError(f"{name} cannot make {count} pieces; ask for at least one")
    return integer(name, count)


def chunk(self: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    require_rank("chunk", self.shape, 1)
    size, count = self.shape[axis_of("chunk", dim, self.ndim)], _piece_count("chunk", chunks)
    return split(self, [0] * count if is_zero(size) else -(-size // count), dim)


def tensor_split(
    self: Tensor, indices_or_sections: Ints | Tensor, dim: int = 0
) -> tuple[Tensor, ...]:
    """Cuts in a tensor fix the results' shapes, so they are read at once."""
    require_rank("tensor_split", self.shape, 1)
    x, axis = along("tensor_split", node_of(self), dim)
    given = indices_or_sections
    wanted = given.tolist() if isinstance(given, Handle | np.ndarray) else given
    if not isinstance(wanted, Sequence):
        count = _piece_count("tensor_split", wanted)
        return split(self, [(x.shape[axis] + n) // count for n in reversed(range(count))], axis)
    cuts = integers("tensor_split", wanted)
    bounds = zip((None, *cuts), (*cuts, None), strict=True)
    spans = (span_of(slice(*ends), x.shape[axis]) for ends in bounds)
    return tuple(wrap(build.narrow(x, axis, *span)) for span in spans)


def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Sliding windows along `dimension`, each laid out along a new last axis."""
    x, axis = along("unfold", node_of(self), dimension)
    windows = build.window(x, axis, integer("unfold", size), integer("unfold", step))
    return wrap(windows if self.ndim else build.reshape(windows, (1,)))


def _regrouped(self: Tensor, parts: Shape, order: Shape, image: Shape) -> Tensor:
    """The last three axes cut into five `parts`, put in `order`, and merged into `image`."""
    batch = self.shape[:-3]
    x = build.reshape(node_of(self), batch + parts)
    x = build.permute(x, [*range(len(batch)), *(len(batch) + axis for axis in order)])
    return wrap(build.reshape(x, batch + image))


def pixel_shuffle(self: Tensor, upscale_factor: int) -> Tensor:
    require_rank("pixel_shuffle", self.shape, 3)
    factor, (depth, height, width) = integer("pixel_shuffle", upscale_factor), self.shape[-3:]
    if factor < 1 or depth % factor**2:
        raise ShapeError(
            f"pixel_shuffle got the factor {factor} for {self.shape}; "
            "give a positive one whose square divides the channels"
        )
    channels = depth // factor**2
    image = channels, height * factor, width * factor
    return _regrouped(self, (channels, factor, factor, height, width), (0, 3, 1, 4, 2), image)


def pixel_unshuffle(self: Tensor, downscale_factor: int) -> Tensor:
    require_rank("pixel_unshuffle", self.shape, 3)
    factor, (depth, height, width) = integer("pixel_unshuffle", downscale_factor), self.shape[-3:]
    if factor < 1 or height % factor or width % factor:
        raise ShapeError(
            f"pixel_unshuffle got the factor {factor} for {self.shape}; "
            "give a positive one that divides the height and the width"
        )
    rows, columns = height // factor, width // factor
    image = depth * factor**2, rows, columns
    return _regrouped(self, (depth, rows, factor, columns, factor), (0, 2, 4, 1, 3), image)
