"""Reading and checking the arguments of the functional ops.

Each op checks its tensors here, builds its graph from nodes, and wraps only the result.
"""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node, Shape
from zyxc.graph.sizes.symbols import Size, is_zero
from zyxc.tensor.axes import Ints, integers
from zyxc.tensor.handle import Handle
from zyxc.tensor.promotion import array_node, require_float

SPATIAL_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def real(name: str, value: Any) -> Node:
    """A float tensor, in the type that arithmetic on it is carried out in."""
    node = array_node(name, value)
    require_float(name, node.dtype)
    return wide(node)


def wide(node: Node) -> Node:
    return build.cast(node, node.dtype.accumulator)


def coefficients(name: str, role: str, value: Any, shape: Shape, x: Node) -> Node:
    """A float tensor of exactly `shape`, in the dtype of `x`."""
    node = real(name, value)
    if node.shape != shape:
        raise ShapeError(
            f"{name} needs a {role} of shape {shape} for an input of shape {x.shape}, "
            f"got {node.shape}"
        )
    return build.cast(node, x.dtype)


def require_one_dtype(name: str, *operands: Node | Handle) -> None:
    if any(one.dtype is not operands[0].dtype for one in operands):
        found = " and ".join(str(one.dtype) for one in operands)
        raise DTypeError(f"{name} needs operands of one dtype, got {found}; cast with .to()")


def require_choice(name: str, role: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}: {role} must be one of {listed}, got {value!r}")


def broadcast(name: str, role: str, node: Node, shape: Shape) -> Node:
    """`node` grown to `shape`, which may not grow itself."""
    try:
        return build.expand(node, shape)
    except ShapeError:
        raise ShapeError(
            f"{name} needs a {role} that broadcasts to {shape}, got {node.shape}"
        ) from None


def per_axis(name: str, role: str, value: Ints, count: int, least: int) -> tuple[int, ...]:
    """An integer of at least `least` for each of `count` spatial axes."""
    given = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(given) not in (1, count) or not all(
        isinstance(size, numbers.Integral | Size) and size >= least for size in given
    ):
        raise ShapeError(
            f"{name}: {role} must be an integer of at least {least}, or {count} of them, "
            f"got {value!r}"
        )
    return integers(name, given) * (count // len(given))


def require_spatial(name: str, x: Node, count: int) -> None:
    """Require channels and `count` spatial axes, with or without a batch axis."""
    if len(x.shape) not in (count + 1, count + 2) or any(map(is_zero, x.shape[-count:])):
        spatial = SPATIAL_AXES[count]
        raise ShapeError(
            f"{name} needs an input of shape (batch, channels, {spatial}) or "
            f"(channels, {spatial}) with no empty spatial axis, got {x.shape}"
        )
