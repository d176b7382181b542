"""Diagonals and triangles of matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node, Shape
from zyxc.graph.sizes.symbols import maximum, minimum, most
from zyxc.tensor.axes import axes_of, integer, require_rank
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.ops.creation import positions
from zyxc.tensor.ops.views import moved

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def _offsets(shape: Shape) -> Node:
    """The diagonal that each element of a stack of matrices lies on: column minus row."""
    return positions(shape, len(shape) - 1) - positions(shape, len(shape) - 2)


def _cut(name: str, shape: Shape, diagonal: int) -> Any:
    require_rank(name, shape, 2)
    return maximum(-most(shape[-2]), minimum(integer(name, diagonal), most(shape[-1])))


def tril(self: Tensor, diagonal: int = 0) -> Tensor:
    cut = _cut("tril", self.shape, diagonal)
    return wrap(build.where(_offsets(self.shape) <= cut, node_of(self), 0))


def triu(self: Tensor, diagonal: int = 0) -> Tensor:
    cut = _cut("triu", self.shape, diagonal)
    return wrap(build.where(_offsets(self.shape) >= cut, node_of(self), 0))


def diagonal_of(x: Node, offset: int = 0) -> Node:
    """A view of a diagonal of the last two axes, which replaces them."""
    *batch, rows, columns = x.shape
    row, column = maximum(0, -offset), maximum(0, offset)
    count = maximum(0, minimum(rows - row, columns - column))
    flat = build.reshape(x, (*batch, rows * columns))
    return build.narrow(flat, len(batch), row * columns + column, count, columns + 1)


def diagonal(self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    require_rank("diagonal", self.shape, 2)
    rank, offset = self.ndim, integer("diagonal", offset)
    x = moved(node_of(self), axes_of("diagonal", (dim1, dim2), rank), [rank - 2, rank - 1])
    return wrap(diagonal_of(x, offset))


def trace(self: Tensor) -> Tensor:
    if self.ndim != 2:
        raise ShapeError(f"trace needs a matrix, got {self.shape}; use zyxc.linalg.trace")
    return diagonal(self).sum()


def diag_embed(self: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    require_rank("diag_embed", self.shape, 1)
    last, offset = self.ndim - 1, integer("diag_embed", offset)
    by_column = build.pad(node_of(self), last, maximum(0, offset), maximum(0, -offset))
    shape = (*by_column.shape, by_column.shape[last])
    x = build.where(_offsets(shape).equals(offset), build.spread(by_column, [last], shape), 0)
    return wrap(moved(x, [last, last + 1], axes_of("diag_embed", (dim1, dim2), len(shape))))


def diag(self: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with this vector on a diagonal, or that diagonal of this matrix."""
    if self.ndim not in (1, 2):
        raise ShapeError(
            f"diag needs a vector or a matrix, got {self.shape}; use diagonal or diag_embed"
        )
    return diag_embed(self, diagonal) if self.ndim == 1 else self.diagonal(diagonal)
