"""Reading elements by position: subscripts, masks and gathers."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.checks import check, checked_indices
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import Size, most, symbols_in, value_of
from zyxc.tensor.axes import AxisError, along, integer, span_of
from zyxc.tensor.handle import Handle, node_of, peek, wrap
from zyxc.tensor.ops.conversion import placed
from zyxc.tensor.ops.views import moved, narrow_to_index, out_of_range
from zyxc.tensor.promotion import broadcast_shapes
from zyxc.tensor.tracing.recording import thread

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

Indices: TypeAlias = "Tensor | Array | Sequence[Any]"


def _as_array(name: str, given: Any) -> Handle | Array:
    """Integers or a mask, left on the host unless they are a tensor."""
    if isinstance(given, Handle):
        if given.dtype.is_float:
            raise DTypeError(f"{name} needs integer indices, got {given.dtype}; cast with .long()")
        return given
    try:
        array = np.asarray(given)
    except ValueError:
        raise ShapeError(f"{name} needs lists of indices of equal lengths; pad the rows") from None
    if not array.size and not isinstance(given, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind not in "iub":
        raise DTypeError(
            f"{name} needs integer indices, got {type(given).__name__} data of dtype "
            f"{array.dtype}; convert it to integers"
        )
    return array


def _is_mask(indices: Handle | Array) -> bool:
    return indices.dtype is DType.Bool if isinstance(indices, Handle) else indices.dtype == bool


def valid_indices(name: str, given: Any, size: int, *, from_end: bool = False) -> Node:
    """Indices into an axis of `size`, bounds-checked now if known, and on every replay."""
    indices = _as_array(name, given)
    if _is_mask(indices):
        raise DTypeError(f"{name} needs integer indices, got Bool; use x[mask] to apply a mask")
    known = peek(indices) if isinstance(indices, Handle) else indices
    first = -size if from_end else 0
    if known is not None and known.size:
        for extreme in (int(known.max()), int(known.min())):
            if not value_of(first) <= extreme < value_of(size):
                raise out_of_range(name, extreme, value_of(size), value_of(first))
    if isinstance(indices, Handle) and (known is None or thread.open or symbols_in(indices.shape)):
        return checked_indices(node_of(indices), size, name, wrap=from_end)
    if isinstance(size, Size):
        return checked_indices(node_of(Handle(known)), size, name, wrap=from_end)
    positions: Array = np.array(known, np.int32 if size < 2**31 else np.int64, order="C")
    positions[positions < 0] += size
    return build.data(positions)


def slice_indices(table: Shape, indices: Node, axis: int) -> Node:
    """Broadcast indices, so that `gather` or `scatter` moves whole slices along `axis`."""
    others = [other for other in range(len(table)) if other != axis]
    return build.spread(indices, others, build.resized(table, axis, indices.size))


def taken(table: Node, axis: int, indices: Node) -> Node:
    """The slices of `table` at `indices`, concatenated along `axis`."""
    return build.gather(table, slice_indices(table.shape, indices, axis), axis)


def _index_select(table: Node, indices: Node, axis: int) -> Node:
    """`table` with `axis` replaced by the axes of `indices`."""
    shape = table.shape[:axis] + indices.shape + table.shape[axis + 1 :]
    return build.reshape(taken(table, axis, indices), shape)


def _selected(x: Node, arrays: dict[int, Any]) -> Node:
    """`x` at an index array on each of several axes, as one gather along those axes merged."""
    sources, count = list(arrays), len(arrays)
    parts = [valid_indices("indexing", arrays[at], x.shape[at], from_end=True) for at in sources]
    try:
        shape = broadcast_shapes("indexing", [part.shape for part in parts])
    except ShapeError as error:
        raise AxisError(str(error)) from None
    if count == len(x.shape) == 2 and _counts_rows(arrays[0], x) and shape == x.shape[:1]:
        return _one_per_row(x, *parts)
    # As in NumPy, index arrays that are not adjacent put their axes first.
    axis = sources[0] if sources[-1] - sources[0] == count - 1 else 0
    x = moved(x, sources, range(axis, axis + count))
    sizes = x.shape[axis : axis + count]
    dtype = DType.I32 if most(math.prod(sizes)) < 2**31 else DType.I64
    merged, *rest = (build.expand(build.cast(part, dtype), shape) for part in parts)
    for part, size in zip(rest, sizes[1:], strict=True):
        merged = merged * size + part
    table = build.reshape(x, (*x.shape[:axis], math.prod(sizes), *x.shape[axis + count :]))
    return _index_select(table, merged, axis)


def _counts_rows(rows: Any, x: Node) -> bool:
    return isinstance(rows, Handle) and rows.shape == x.shape[:1] and node_of(rows).op is Op.IOTA


def _one_per_row(x: Node, rows: Node, columns: Node) -> Node:
    """`x[arange(n), columns]`, as a gather within each row, which leaves the rows independent."""
    differ = build.reduce(rows.apply(Op.NE, build.iota(rows.shape, 0, rows.dtype)), Op.MAX, [0])
    message = "indexing: a tape's input was traced as arange(n); copy it before it is used"
    columns = check(build.expand(columns, rows.shape), differ, IndexError, message)
    return build.reshape(build.gather(x, build.reshape(columns, (rows.size, 1)), 1), rows.shape)


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, Size) or type(entry) in (int, slice):
        return entry
    array = _as_array("indexing", entry)
    if isinstance(array, Handle) or array.ndim or _is_mask(array):
        return array
    return operator.index(array)


def _axes_used(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    return 1 if isinstance(entry, int | Size | slice) or not _is_mask(entry) else entry.ndim


def _subscripted(x: Node, key: Any) -> tuple[Node, dict[int, Any]]:
    """`x` after basic indexing (integers, slices and None), and the index arrays by axis."""
    entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    spare = len(x.shape) - sum(map(_axes_used, entries))
    if spare < 0 or sum(entry is ... for entry in entries) > 1:
        raise IndexError(
            f"indexing: too many indices for the shape {x.shape}; "
            f"give at most {len(x.shape)}, and at most one ellipsis"
        )
    axis, shape, arrays = 0, list[int](), dict[int, Any]()
    for entry in entries:
        used = spare if entry is ... else _axes_used(entry)
        if isinstance(entry, int | Size):
            x = narrow_to_index("indexing", x, axis, integer("indexing", entry))
        elif type(entry) is slice:
            x = build.narrow(x, axis, *span_of(entry, x.shape[axis]))
            shape.append(x.shape[axis])
        elif entry is None:
            shape.append(1)
        elif entry is ...:
            shape += x.shape[axis : axis + used]
        elif _is_mask(entry):
            covered = x.shape[axis : axis + used]
            if entry.shape != covered:
                raise IndexError(
                    f"indexing: a mask of shape {entry.shape} covers axes of sizes {covered}; "
                    "give it those sizes"
                )
            arrays[len(shape)] = np.flatnonzero(np.asarray(entry))
            shape.append(math.prod(covered))
        elif not entry.ndim:  # As in PyTorch, a scalar tensor counts as an integer.
            x = taken(x, axis, valid_indices("indexing", entry, x.shape[axis], from_end=True))
        else:
            arrays[len(shape)] = entry
            shape.append(x.shape[axis])
        axis += used
    return build.reshape(x, (*shape, *x.shape[axis:])), arrays


def getitem(self: Tensor, key: Any) -> Tensor:
    x, arrays = _subscripted(node_of(self), key)
    return wrap(_selected(x, arrays) if arrays else x)


def index_select(self: Tensor, dim: int, index: Indices) -> Tensor:
    x, axis = along("index_select", node_of(self), dim)
    indices = index_vector("index_select", index, x.shape[axis])
    chosen = _index_select(x, indices, axis)
    return wrap(chosen if self.ndim else build.reshape(chosen, ()))


def index_vector(name: str, index: Indices, size: int, *, from_end: bool = False) -> Node:
    indices = valid_indices(name, index, size, from_end=from_end)
    if len(indices.shape) > 1:
        raise ShapeError(f"{name} needs a vector of indices, got {indices.shape}; flatten it")
    return build.reshape(indices, (indices.size,))


def take(self: Tensor, index: Indices) -> Tensor:
    x = node_of(self)
    indices = valid_indices("take", index, x.size, from_end=True)
    return wrap(_index_select(build.reshape(x, (x.size,)), indices, 0))


def corner(name: str, x: Node, index_shape: Shape, axis: int | None) -> Node:
    """The start of `x` that an index of `index_shape` covers, on every axis but `axis`."""
    sizes = enumerate(zip(x.shape, index_shape, strict=False))
    if len(x.shape) != len(index_shape) or any(i != axis and a < b for i, (a, b) in sizes):
        raise ShapeError(
            f"{name} got an index of shape {index_shape} for a tensor of shape {x.shape}; give "
            "both as many axes, and make the index no larger on those that it does not address"
        )
    for other, size in enumerate(index_shape):
        x = x if other == axis else build.narrow(x, other, 0, size)
    return x


def gather(self: Tensor, dim: int, index: Indices) -> Tensor:
    x, axis = along("gather", node_of(self), dim)
    given = valid_indices("gather", index, x.shape[axis])
    indices = build.reshape(given, given.shape or (1,))
    gathered = build.gather(corner("gather", x, indices.shape, axis), indices, axis)
    return wrap(build.reshape(gathered, given.shape))


def take_along_dim(self: Tensor, indices: Indices, dim: int | None = None) -> Tensor:
    name = "take_along_dim"
    if dim is None:
        return take(self, indices).flatten()
    x, axis = along(name, node_of(self), dim)
    chosen = valid_indices(name, indices, x.shape[axis], from_end=True)
    if len(chosen.shape) != len(x.shape):
        raise ShapeError(f"{name} got indices {chosen.shape} for {x.shape}; give as many axes")
    shape = broadcast_shapes(name, [build.resized(part.shape, axis, 1) for part in (x, chosen)])
    x, chosen = (build.expand(n, build.resized(shape, axis, n.shape[axis])) for n in (x, chosen))
    return wrap(build.gather(x, chosen, axis))


def one_hot(self: Tensor, num_classes: int = -1) -> Tensor:
    """Without `num_classes` the largest value fixes the shape, so it is read at once."""
    count = integer("one_hot", num_classes)
    if count == -1 and self.numel():
        count = max(0, int(self.max())) + 1
    if count < 1:
        raise ShapeError(f"one_hot got num_classes={count} for {self.shape}; give at least 1")
    labels, shape = valid_indices("one_hot", self, count), (*self.shape, count)
    classes = build.iota(shape, self.ndim, labels.dtype)
    is_hot = build.spread(labels, [self.ndim], shape).equals(classes)
    return placed(build.cast(is_hot, DType.I64), self._node.device)


def nonzero(self: Tensor, *, as_tuple: bool = False) -> Any:
    """The positions of elements that are not zero. Their count is read at once."""
    found = self.bool().numpy()
    rows = np.argwhere(np.atleast_1d(found) if as_tuple else found)
    table = Handle._tensor_class(rows, DType.I64, self._node.device)
    return table.unbind(1) if as_tuple else table


def masked_select(self: Tensor, mask: Tensor | Array) -> Tensor:
    """The elements where `mask` holds. Their count is read at once."""
    flags = _as_array("masked_select", mask)
    if not _is_mask(flags):
        raise DTypeError(f"masked_select needs a Bool mask, got {flags.dtype}; use .bool()")
    shape = broadcast_shapes("masked_select", [self.shape, flags.shape])
    return getitem(self.expand(shape), np.broadcast_to(np.asarray(flags), shape))
