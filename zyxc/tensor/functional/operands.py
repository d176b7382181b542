"""Reading and checking the arguments of the functional ops.

Each op checks its tensors here, builds its graph from nodes, and wraps only the result.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.checks import checked_indices
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape, constant
from zyxc.graph.ops import Op
from zyxc.tensor.handle import Handle, node_of, peek

# One size for every spatial axis, or one for each.
Sizes: TypeAlias = int | Sequence[int]


def operand(name: str, role: str, value: Any) -> Node:
    """The node of a tensor, or of a copy of a NumPy array."""
    if isinstance(value, np.ndarray):
        value = Handle(value)
    if not isinstance(value, Handle):
        raise DTypeError(
            f"{name} needs a tensor as {role}, got {type(value).__name__}; wrap it in Tensor()"
        )
    return node_of(value)


def real(name: str, role: str, value: Any) -> Node:
    """A float tensor, in the type that arithmetic on it is carried out in."""
    node = operand(name, role, value)
    if not node.dtype.is_float:
        raise DTypeError(f"{name} needs floats as {role}, got {node.dtype}; cast with .float()")
    return widened(node)


def widened(node: Node) -> Node:
    return build.cast(node, node.dtype.accumulator)


def coefficients(name: str, role: str, value: Any, shape: Shape, x: Node) -> Node:
    """A float tensor of exactly `shape`, in the dtype of `x`."""
    node = real(name, role, value)
    if node.shape != shape:
        raise ShapeError(
            f"{name} needs a {role} of shape {shape} for an input of shape {x.shape}, "
            f"got {node.shape}"
        )
    return build.cast(node, x.dtype)


def indices(name: str, tensor: Any, size: int, ignored: int | None = None) -> tuple[Node, Node]:
    """Checked positions on an axis of `size`, and where they are not `ignored`."""
    node = operand(name, "indices", tensor)
    if not node.dtype.is_integer:
        raise DTypeError(f"{name} needs integer indices, got {node.dtype}; cast with .to()")
    known = peek(tensor) if isinstance(tensor, Handle) else tensor
    if known is not None:
        outside = known[((known < 0) | (known >= size)) & (known != ignored)]
        if outside.size:
            raise IndexError(
                f"{name}: index {outside.max()} is out of range for an axis of size {size}; "
                f"use indices from 0 to {size - 1}"
            )
    lowest, highest = node.dtype.bounds
    if ignored is None or not lowest <= ignored <= highest:
        return checked_indices(node, size, name, wrap=False), constant(True, node.shape, DType.Bool)
    kept = node.apply(Op.NE, ignored)
    return checked_indices(build.where(kept, node, 0), size, name, wrap=False), kept


def require_one_dtype(name: str, *operands: Node | Handle) -> None:
    if any(one.dtype is not operands[0].dtype for one in operands):
        found = " and ".join(str(one.dtype) for one in operands)
        raise DTypeError(f"{name} needs operands of one dtype, got {found}; cast with .to()")


def require_choice(name: str, role: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}: {role} must be one of {listed}, got {value!r}")


def common_shape(name: str, *shapes: Shape) -> Shape:
    """What `shapes` broadcast to."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"{name} cannot broadcast {' with '.join(map(str, shapes))}: "
            "counted from the end, sizes must be equal or 1"
        ) from None


def broadcast(name: str, role: str, node: Node, shape: Shape) -> Node:
    """`node` grown to `shape`, which may not grow itself."""
    try:
        return build.expand(node, shape)
    except ShapeError:
        raise ShapeError(
            f"{name} needs a {role} that broadcasts to {shape}, got {node.shape}"
        ) from None


def axes_of(name: str, dim: Sizes, shape: Shape) -> tuple[int, ...]:
    """The axes that `dim` names. A scalar accepts 0 and -1, and has none."""
    rank = len(shape) or 1
    given = [operator.index(one) for one in (dim if isinstance(dim, Sequence) else [dim])]
    for one in given:
        if not -rank <= one < rank:
            raise IndexError(
                f"{name}: dim {one} is out of range for shape {shape}; use {-rank} to {rank - 1}"
            )
    axes = sorted({one % rank for one in given})
    if len(axes) < len(given):
        raise ShapeError(f"{name} takes each dim once, got {dim}")
    return tuple(axes) if shape else ()


def per_axis(name: str, role: str, value: Sizes, count: int, least: int) -> tuple[int, ...]:
    """An integer of at least `least` for each of `count` spatial axes."""
    given = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(given) not in (1, count) or not all(
        isinstance(size, numbers.Integral) and size >= least for size in given
    ):
        raise ShapeError(
            f"{name}: {role} must be an integer of at least {least}, or {count} of them, "
            f"got {value!r}"
        )
    return tuple(map(int, given)) * (count // len(given))


def require_spatial(name: str, x: Node, count: int) -> None:
    """Require channels and `count` spatial axes, with or without a batch axis."""
    if len(x.shape) not in (count + 1, count + 2) or not all(x.shape[-count:]):
        spatial = ", ".join(["depth", "height", "width"][-count:] if count > 1 else ["length"])
        raise ShapeError(
            f"{name} needs an input of shape (batch, channels, {spatial}) or "
            f"(channels, {spatial}) with no empty spatial axis, got {x.shape}"
        )
