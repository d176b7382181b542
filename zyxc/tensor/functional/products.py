"""Matrix products. Each is one contraction, whatever its batch axes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.tensor.functional.common import product, rounded
from zyxc.tensor.functional.operands import broadcast, require_one_dtype, wide
from zyxc.tensor.handle import wrap
from zyxc.tensor.promotion import array_node, broadcast_shapes
from zyxc.tensor.tracing.subroutine import composite

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def matmul(self: Tensor, other: Tensor) -> Tensor:
    """The matrix product over the last two axes. Vectors are accepted, and batch axes broadcast."""
    return wrap(multiplied("matmul", *_operands("matmul", self, other)))


def reflected_matmul(self: Tensor, other: Tensor) -> Tensor:
    return matmul(other, self)


def mm(self: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    return wrap(multiplied("mm", *_operands("mm", self, mat2, (2, 2))))


def bmm(self: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long batches of matrices."""
    left, right = _operands("bmm", self, mat2, (3, 3))
    if left.shape[0] != right.shape[0]:
        raise ShapeError(
            f"bmm needs equal batch sizes, got {left.shape} and {right.shape}; matmul broadcasts"
        )
    return wrap(multiplied("bmm", left, right))


def mv(self: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    return wrap(multiplied("mv", *_operands("mv", self, vec, (2, 1))))


def dot(self: Tensor, other: Tensor) -> Tensor:
    """The inner product of two vectors."""
    return wrap(multiplied("dot", *_operands("dot", self, other, (1, 1))))


def outer(self: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of every product of an element of one vector and one of another."""
    left, right = array_node("outer", self), array_node("outer", vec2)
    _require_ranks("outer", left, right, (1, 1))
    return wrap(left).unsqueeze(1) * wrap(right)


def addmm(self: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * self + alpha * (mat1 @ mat2)`. With `beta` 0, not even a NaN in `self` counts."""
    left, right = _operands("addmm", mat1, mat2, (2, 2))
    offset = array_node("addmm", self)
    require_one_dtype("addmm", offset, left)
    if not left.dtype.is_float and (alpha % 1 or beta % 1):
        raise DTypeError(
            f"addmm on {left.dtype} needs whole factors, got beta={beta} and alpha={alpha}; "
            "cast with .float() first"
        )
    result = multiplied("addmm", wide(left), wide(right))
    offset = broadcast("addmm", "first operand", wide(offset), result.shape)
    if alpha != 1:
        result *= alpha
    if beta != 0:
        result += offset if beta == 1 else offset * beta
    return rounded(result, left.dtype)


@composite
def linear(self: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`self @ weight.T + bias`, for a weight of shape (outputs, inputs)."""
    x, matrix = _operands("linear", self, weight)
    if len(matrix.shape) not in (1, 2) or x.shape[-1:] != matrix.shape[-1:]:
        raise ShapeError(
            f"linear needs an input of shape (..., inputs) and a weight of shape "
            f"(outputs, inputs), got {x.shape} and {matrix.shape}"
        )
    if bias is not None:
        offset = array_node("linear", bias)
        require_one_dtype("linear", x, offset)
        x, matrix = wide(x), wide(matrix)
    rows, columns = range(len(x.shape) - 1), "o"[: len(matrix.shape) - 1]
    result = build.contract(x, [*rows, "i"], matrix, [*columns, "i"], [*rows, *columns])
    if bias is not None:
        result += broadcast("linear", "bias", wide(offset), result.shape)
    return rounded(result, self.dtype)


def multiplied(name: str, left: Node, right: Node) -> Node:
    """The graph of `matmul`; errors name the op `name`."""
    if not left.shape or not right.shape:
        raise ShapeError(
            f"{name} needs at least one axis in each operand, got {left.shape} and {right.shape}; "
            "use * for a scalar"
        )
    depth = right.shape[-2:][0]
    if left.shape[-1] != depth:
        raise ShapeError(
            f"{name} cannot multiply {left.shape} by {right.shape}: the inner sizes "
            f"{left.shape[-1]} and {depth} must agree; transpose or reshape an operand"
        )
    batch = broadcast_shapes(name, [left.shape[:-2], right.shape[:-2]])
    rows, columns = "m"[: len(left.shape) - 1], "n"[: len(right.shape) - 1]
    return product(
        left,
        [*range(2 - len(left.shape), 0), *rows, "k"],
        right,
        [*range(2 - len(right.shape), 0), "k", *columns],
        [*range(-len(batch), 0), *rows, *columns],
    )


def _operands(
    name: str, first: Tensor, second: Tensor, ranks: tuple[int, int] | None = None
) -> tuple[Node, Node]:
    left, right = array_node(name, first), array_node(name, second)
    require_one_dtype(name, left, right)
    if ranks:
        _require_ranks(name, left, right, ranks)
    return left, right


def _require_ranks(name: str, left: Node, right: Node, ranks: tuple[int, int]) -> None:
    if (len(left.shape), len(right.shape)) != ranks:
        raise ShapeError(
            f"{name} needs operands with {ranks[0]} and {ranks[1]} axes, got {left.shape} and "
            f"{right.shape}; matmul and einsum take any number"
        )
