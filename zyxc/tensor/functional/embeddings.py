"""Embedding tokens by a table, and their positions by rotation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import Size, maximum
from zyxc.tensor.functional.common import laid_along, rounded
from zyxc.tensor.functional.operands import broadcast, real
from zyxc.tensor.handle import wrap
from zyxc.tensor.ops.indexing import taken, valid_indices
from zyxc.tensor.promotion import array_node, with_rule

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def embedding(self: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `self` names. Row `padding_idx` gets no gradient."""
    table = array_node("embedding", weight)
    if len(table.shape) != 2:
        raise ShapeError(
            f"embedding needs a weight of shape (tokens, width), got {table.shape}; "
            "call it as ids.embedding(weight)"
        )
    count, width = table.shape
    if padding_idx is not None and not -count <= padding_idx < count:
        raise IndexError(
            f"embedding: padding_idx {padding_idx} is out of range for {count} rows; "
            f"use {-count} to {count - 1}"
        )
    ids = valid_indices("embedding", self, count)
    ids = build.reshape(ids, (ids.size,))
    rows = taken(table, 0, ids)
    if padding_idx is not None:
        is_padding = laid_along(ids.equals(padding_idx % count), 0, rows.shape)
        rows = with_rule(
            rows, [rows, is_padding], lambda g, _, __, skip: [build.where(skip, 0, g), None]
        )
    return wrap(build.reshape(rows, (*self.shape, width)))


def rotary_embedding(
    self: Tensor, positions: Tensor | int = 0, *, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """Turn pair `i` of the features of (..., length, width) by `position / base ** (2i / width)`.

    `positions` is that of the first token, as an integer or a scalar tensor, or else a tensor that
    broadcasts to (..., length). A feature pairs with the one half the width away, or with its
    neighbour if `interleaved`.
    """
    x = real("rotary_embedding", self)
    if len(x.shape) < 2 or x.shape[-1] % 2:
        raise ShapeError(
            f"rotary_embedding needs an input of shape (..., length, width) with an even width, "
            f"got {x.shape}"
        )
    if not base > 0:
        raise ValueError(f"rotary_embedding: base must be positive, got {base}")
    *tokens, width = x.shape
    places = _places(positions, tuple(tokens))
    pairs = (width // 2, 2) if interleaved else (2, width // 2)
    side, pair = (1, 0) if interleaved else (0, 1)
    exponents = build.iota(pairs, pair, x.dtype) * (2 / maximum(1, width))
    shape = (*places.shape, *pairs)
    angles = build.spread(build.cast(places, x.dtype), range(len(shape))[-2:], shape)
    angles *= build.expand(1 / exponents.like(base).apply(Op.POW, exponents), shape)
    sines = angles.apply(Op.SIN)
    sines = build.where(build.iota(shape, len(places.shape) + side, DType.I32) < 1, -sines, sines)

    paired = build.reshape(x, (*tokens, *pairs))
    turned = paired * build.expand(angles.apply(Op.COS), paired.shape)
    turned += build.flip(paired, len(tokens) + side) * build.expand(sines, paired.shape)
    return rounded(build.reshape(turned, x.shape), self.dtype)


def _places(positions: Tensor | int, tokens: Shape) -> Node:
    """The position of each token, in a shape that broadcasts to `tokens`."""
    if isinstance(positions, int | Size):
        return build.iota(tokens[-1:], 0, DType.I64) + positions
    given = array_node("rotary_embedding", positions)
    if given.shape:
        broadcast("rotary_embedding", "tensor of positions", given, tokens)
        return given
    first = build.cast(given, given.dtype.accumulator if given.dtype.is_float else DType.I64)
    return build.iota(tokens[-1:], 0, first.dtype) + build.expand(first, tokens[-1:])
