"""Type promotion and broadcasting, by PyTorch's rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import Array, DType, Scalar, as_dtype
from zyxc.graph.node import Node, Shape, constant
from zyxc.graph.sizes.dim import Dim
from zyxc.graph.sizes.symbols import Real, Size, same, symbols_in
from zyxc.graph.transforms import gradients
from zyxc.tensor.handle import Handle, node_of
from zyxc.tensor.tracing.recording import thread

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

Operand: TypeAlias = "Tensor | Scalar | Array"
Term: TypeAlias = Node | Scalar

_SCALAR_TYPES: dict[type, DType] = {bool: DType.Bool, int: DType.I64, float: DType.F32}
_SCALAR_TYPES |= {Size: DType.I64, Dim: DType.I64, Real: DType.F32}


def term_of(name: str, value: Any) -> Term:
    """An operand as a node, or as a Python scalar, which is weakly typed."""
    if isinstance(value, Handle):
        return node_of(value)
    if type(value) in _SCALAR_TYPES:
        scalar: Scalar = value
        return scalar
    if isinstance(value, np.ndarray):
        return node_of(Handle(value))
    if isinstance(value, np.generic) and type(value.item()) in _SCALAR_TYPES:
        return term_of(name, value.item())
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise DTypeError(
        f"{name} takes tensors, NumPy arrays and real numbers, got {type(value).__name__}; "
        "wrap data in Tensor(...)"
    )


def array_node(name: str, value: Any) -> Node:
    """The node for an operand that has to be a tensor or an array."""
    if not isinstance(value, Handle | np.ndarray | np.generic):
        raise DTypeError(
            f"{name} needs a tensor, got {type(value).__name__}; wrap data in Tensor(...)"
        )
    return node_of(value if isinstance(value, Handle) else Handle(value))


def scalar_of(name: str, value: Any) -> Scalar:
    """An argument that is baked into the graph as a constant. A tensor's value is read now."""
    value = value.item() if isinstance(value, Handle | np.ndarray | np.generic) else value
    if not isinstance(value, int | float | Size | Real):
        raise DTypeError(f"{name} got {value!r} where it needs a real number; give one")
    term = term_of(name, value)
    assert not isinstance(term, Node)
    return term


def in_range(name: str, value: Scalar, dtype: DType) -> Scalar:
    """`value`, unless it would overflow the integer type `dtype`."""
    if dtype.is_integer:
        lowest, highest = dtype.bounds
        whole = value if isinstance(value, Size) or not math.isfinite(value) else int(value)
        if not lowest <= whole <= highest:
            raise DTypeError(
                f"{name}: {dtype} holds {lowest} to {highest}, not {value}; choose a wider dtype"
            )
    return value


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def promote_types(left: DType, right: DType) -> DType:
    if left is right:
        return left
    if _category(left) != _category(right):
        return max(left, right, key=_category)
    if left.is_half and right.is_half:
        return DType.F32
    if left.is_float:
        return left if left.itemsize > right.itemsize else right
    joint = as_dtype(np.promote_types(left.numpy, right.numpy))
    if joint.is_float:
        raise DTypeError(f"no integer type holds both {left} and {right}; cast one with .to()")
    return joint


def result_type(terms: Sequence[Term]) -> DType:
    """Zero-dim tensors, and after them Python scalars, count only if of a higher category."""
    tiers: list[DType | None] = [None, None, None]
    for term in terms:
        if isinstance(term, Node):
            tier, dtype = 0 if term.shape else 1, term.dtype
        else:
            tier, dtype = 2, _SCALAR_TYPES[type(term)]
        tiers[tier] = promote_types(tiers[tier] or dtype, dtype)
    return max(filter(None, tiers), key=_category)


def float_type(dtype: DType) -> DType:
    """The result dtype, for an input of `dtype`, of an op that always returns floats."""
    return dtype if dtype.is_float else DType.F32


def broadcast_shapes(name: str, shapes: Sequence[Shape]) -> Shape:
    joint: Shape = ()
    for shape in shapes:
        if not joint:
            joint = shape
        elif not same(shape, joint):
            rank = max(len(joint), len(shape))
            pairs = list(zip(_padded(joint, rank), _padded(shape, rank), strict=True))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise ShapeError(
                    f"{name} cannot broadcast {' with '.join(map(str, shapes))}: counting from the "
                    "last axis, sizes must be equal or 1; reshape or unsqueeze an operand"
                    + (", and give axes that vary together one Dim" if symbols_in(pairs) else "")
                )
            joint = tuple([b if a == 1 else a for a, b in pairs])
    return joint


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def conformed(term: Term, shape: Shape, dtype: DType) -> Node:
    if isinstance(term, Node):
        return build.expand(build.cast(term, dtype), shape)
    return constant(term, shape, dtype)


def aligned(name: str, terms: Sequence[Term], dtype: DType) -> list[Node]:
    """`terms` cast to `dtype` and broadcast to a common shape."""
    shape = broadcast_shapes(name, [term.shape for term in terms if isinstance(term, Node)])
    if dtype.is_integer:
        # As in PyTorch a scalar wraps around to a narrow type, but it has to fit in 64 bits.
        for term in terms:
            if not isinstance(term, Node):
                in_range(name, term, DType.U64 if dtype is DType.U64 and term > 0 else DType.I64)
    return [conformed(term, shape, dtype) for term in terms]


def promoted(name: str, *operands: Any) -> list[Node]:
    """`operands` promoted to a common dtype and broadcast to a common shape."""
    terms = [term_of(name, operand) for operand in operands]
    return aligned(name, terms, result_type(terms))


def widened(name: str, *operands: Any, fractional: bool = False) -> tuple[list[Node], DType]:
    """Like `promoted`, but in the accumulator dtype. Also returns the dtype of the result."""
    terms = [term_of(name, operand) for operand in operands]
    dtype = float_type(result_type(terms)) if fractional else result_type(terms)
    return aligned(name, terms, dtype.accumulator), dtype


def fractional(tensor: Tensor) -> tuple[Node, DType]:
    """`widened` for a unary op that always returns floats."""
    x = node_of(tensor)
    dtype = float_type(x.dtype)
    return build.cast(x, dtype.accumulator), dtype


def require_float(name: str, dtype: DType) -> None:
    if not dtype.is_float:
        raise DTypeError(f"{name} needs a float dtype, got {dtype}; cast with .float() first")


def with_rule(value: Node, sources: Sequence[Node], rule: gradients.GradientRule) -> Node:
    """`value`, with `rule(gradient, result, *sources)` as its gradient if a tape is open."""
    if thread.open and value.dtype.is_float:
        return gradients.with_gradient(value, sources, rule)
    return value
