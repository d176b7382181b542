"""Linear algebra on batches of matrices, differentiable to any order.

Factorizations are steps on the host's LAPACK. A matrix that lacks a needed property raises
`LinAlgError` when the result is computed, naming its position in the flattened batch.
"""

import math
from typing import NamedTuple

from zyxc.errors import LinAlgError, ShapeError
from zyxc.graph import build
from zyxc.graph.checks import check
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import is_zero
from zyxc.tensor.axes import without
from zyxc.tensor.functional.common import rounded, total
from zyxc.tensor.functional.operands import real, require_choice, require_one_dtype
from zyxc.tensor.functional.products import multiplied
from zyxc.tensor.handle import wrap
from zyxc.tensor.ops.diagonals import diagonal_of
from zyxc.tensor.ops.logic import is_nan
from zyxc.tensor.promotion import array_node, broadcast_shapes, with_rule
from zyxc.tensor.tensor import Tensor
from zyxc.tune.verify.error_bounds import Limits

__all__ = ["cholesky", "det", "eigh", "eigvalsh", "inv", "logdet", "slogdet", "solve", "trace"]


class SignedLogarithm(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class Eigensystem(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def trace(A: Tensor) -> Tensor:
    """The sum of the diagonal of each matrix."""
    x = array_node("trace", A)
    if len(x.shape) < 2:
        raise ShapeError(f"trace needs matrices of shape (..., rows, columns), got {x.shape}")
    entries = diagonal_of(x if x.dtype.is_float else build.cast(x, DType.I64))
    return wrap(total(entries, [len(entries.shape) - 1]))


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.mT == A`, or its transpose."""

    def rule(g: Node, lower: Node, _: Node) -> list[Node]:
        inverse = _inverse(lower)
        middle = _mirrored(_times(_transposed(lower), _lower_triangle(g))) * 0.5
        return [_times(_transposed(inverse), middle, inverse)]

    x = _symmetric("cholesky", A, "use (A + A.mT) / 2")
    x = _transposed(x) if upper else x
    lower = build.call("cholesky", [x], x.shape, x.dtype)
    failed, matrix, pivot = _first(is_nan(diagonal_of(lower)))
    message = (
        "cholesky needs positive definite matrices, but in batch element {} pivot {} is not "
        "positive (the leading minor of order {}); add a small multiple of the identity"
    )
    lower = check(lower, failed, LinAlgError, message, matrix, pivot, pivot + 1)
    lower = with_rule(lower, [x], rule)
    return rounded(_transposed(lower) if upper else lower, A.dtype)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The `X` with `A @ X == B`, or `X @ A == B`. `B` may be a vector, or one for each matrix."""
    x, given = _square("solve", A), real("solve", B)
    require_one_dtype("solve", A, B)
    gaps = (a - b for a, b in zip(given.shape, x.shape, strict=False))
    rank = len(given.shape)
    is_vector = left and (rank == 1 or (rank == len(x.shape) - 1 and all(map(is_zero, gaps))))
    right = build.reshape(given, (*given.shape, 1)) if is_vector else given
    if len(right.shape) < 2 or right.shape[-2 if left else -1] != x.shape[-1]:
        raise ShapeError(
            f"solve needs a right-hand side with {x.shape[-1]} {'rows' if left else 'columns'} "
            f"for matrices of shape {x.shape}, got {given.shape}"
        )
    if not left:
        return rounded(_transposed(_solved(_transposed(x), _transposed(right), "solve")), A.dtype)
    solution = _solved(x, right, "solve")
    return rounded(build.reshape(solution, solution.shape[:-1]) if is_vector else solution, A.dtype)


def inv(A: Tensor) -> Tensor:
    """The inverse of each matrix. To multiply by it, `solve` is faster and more accurate."""
    return rounded(_inverse(_square("inv", A), "inv"), A.dtype)


def det(A: Tensor) -> Tensor:
    """The determinant of each matrix."""
    return rounded(_determinant(_square("det", A)), A.dtype)


def slogdet(A: Tensor) -> SignedLogarithm:
    """The sign of each determinant, and the logarithm of its absolute value."""
    sign, logarithm = _signed_logarithm(_square("slogdet", A))
    return SignedLogarithm(rounded(sign, A.dtype), rounded(logarithm, A.dtype))


def logdet(A: Tensor) -> Tensor:
    """The logarithm of each determinant: -inf for zero, and NaN for a negative one."""
    sign, logarithm = _signed_logarithm(_square("logdet", A))
    return rounded(build.where(sign < 0, math.nan, logarithm), A.dtype)


def eigh(A: Tensor, UPLO: str | None = None) -> Eigensystem:
    """Ascending eigenvalues and columns of eigenvectors.

    `A` must be symmetric, unless `UPLO` names the one triangle to read, "L" or "U".
    """
    values, vectors = _eigensystem(_triangle("eigh", A, UPLO))
    return Eigensystem(rounded(values, A.dtype), rounded(vectors, A.dtype))


def eigvalsh(A: Tensor, UPLO: str | None = None) -> Tensor:
    """The eigenvalues of `eigh`, without the cost of the eigenvectors."""

    def rule(g: Node, _: Node, x: Node) -> list[Node]:
        _, vectors = _eigensystem(x)
        return [_times(vectors * _as_rows(g), _transposed(vectors))]

    x = _triangle("eigvalsh", A, UPLO)
    values = build.call("eigvalsh", [x], x.shape[:-1], x.dtype)
    return rounded(with_rule(_converged("eigvalsh", values, values), [x], rule), A.dtype)


def _solved(x: Node, right: Node, checked_as: str | None = None) -> Node:
    """A singular matrix raises in the name of `checked_as`, or else gives NaN."""

    def rule(g: Node, solution: Node, x: Node, _: Node) -> list[Node]:
        back = _solved(_transposed(x), g)
        return [-_times(back, _transposed(solution)), back]

    batch = broadcast_shapes("solve", [x.shape[:-2], right.shape[:-2]])
    rows, columns = right.shape[-2:]
    x, right = build.expand(x, (*batch, rows, rows)), build.expand(right, (*batch, rows, columns))
    packed = build.call("solve", [x, right], (*batch, rows, columns + 1), x.dtype)
    if checked_as:
        failed, matrix, _ = _first(_part(packed, -1, columns) > 0)
        message = (
            f"{checked_as} needs invertible matrices, but batch element {{}} is singular; "
            "add a small multiple of the identity, or remove dependent rows"
        )
        packed = check(packed, failed, LinAlgError, message, matrix)
    return with_rule(build.narrow(packed, len(batch) + 1, 0, columns), [x, right], rule)


def _inverse(x: Node, checked_as: str | None = None) -> Node:
    row, column = _coordinates(x.shape[-2:])
    return _solved(x, build.cast(row.equals(column), x.dtype), checked_as)


def _determinant(x: Node) -> Node:
    value = build.call("det", [x], x.shape[:-2], x.dtype)
    return with_rule(value, [x], lambda g, _, x: [_for_each_entry(g, x) * _cofactors(x)])


def _cofactors(x: Node) -> Node:
    """`det(x) * inv(x).mT`, which exists for a singular matrix too."""

    def rule(g: Node, cofactors: Node, x: Node) -> list[Node]:
        overlap = _for_each_entry(total(g * cofactors, range(len(x.shape))[-2:]), x)
        inverse = _transposed(_inverse(x))
        return [overlap * inverse - _times(cofactors, _transposed(g), inverse)]

    return with_rule(build.call("cofactors", [x], x.shape, x.dtype), [x], rule)


def _signed_logarithm(x: Node) -> tuple[Node, Node]:
    def rule(g: Node, _: Node, x: Node) -> list[Node]:
        return [_for_each_entry(g, x) * _transposed(_inverse(x))]

    packed = build.call("slogdet", [x], (*x.shape[:-2], 2), x.dtype)
    return _part(packed, -1, 0), with_rule(_part(packed, -1, 1), [x], rule)


def _eigensystem(x: Node) -> tuple[Node, Node]:
    size, rows = x.shape[-1], len(x.shape) - 2

    def unpacked(packed: Node) -> tuple[Node, Node]:
        return _part(packed, -2, 0), build.narrow(packed, rows, 1, size)

    def rule(g: Node, packed: Node, _: Node) -> list[Node]:
        (for_values, for_vectors), (values, vectors) = unpacked(g), unpacked(packed)
        turn = _times(_transposed(vectors), for_vectors)
        turn = (turn - _transposed(turn)) * 0.5
        gap = _as_rows(values) - _transposed(_as_rows(values))
        # Equal eigenvalues do no harm unless the result depends on which eigenvectors they got.
        gap = build.where(gap.equals(0) & turn.equals(0), 1, gap)
        row, column = _coordinates(gap.shape)
        middle = build.where(row.equals(column), _as_rows(for_values), turn / gap)
        return [_times(vectors, middle, _transposed(vectors))]

    packed = build.call("eigh", [x], build.resized(x.shape, rows, size + 1), x.dtype)
    return unpacked(with_rule(_converged("eigh", packed, _part(packed, -2, 0)), [x], rule))


def _converged(name: str, result: Node, values: Node) -> Node:
    failed, matrix, _ = _first(is_nan(values))
    message = f"{name} found no eigenvalues for batch element {{}}; look for NaN or infinity in it"
    return check(result, failed, LinAlgError, message, matrix)


def _first(flags: Node) -> tuple[Node, Node, Node]:
    """Whether any of a batch of vectors has a true flag, which vector is first, and where in it."""
    flat = build.reshape(flags, (flags.size,))
    place = build.iota(flat.shape, 0, DType.I64)
    first = build.reduce(build.where(flat, place, flags.size), Op.MIN, [0])
    return first < flags.size, first / flags.shape[-1], first.apply(Op.REM, flags.shape[-1])


def _square(name: str, matrices: Tensor) -> Node:
    x = real(name, matrices)
    if len(x.shape) < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"{name} needs square matrices of shape (..., n, n), got {x.shape}")
    return x


def _symmetric(name: str, matrices: Tensor, remedy: str) -> Node:
    """The matrices, checked to be symmetric but for rounding, since LAPACK reads one triangle."""
    x = _square(name, matrices)
    if is_zero(x.size):
        return x
    last = len(x.shape) - 1
    epsilon = Limits.of(matrices.dtype).epsilon
    sizes = build.reduce(x.apply(Op.ABS), Op.MAX, [last])
    roots = _as_rows(sizes.apply(Op.SQRT))
    largest = _for_each_entry(build.reduce(sizes, Op.MAX, [last - 1]), x)
    # An entry may have lost half the digits of the two rows that it joins, as an inverse's do, and
    # a few ulps of the whole matrix. F64 may hold what was computed in F32.
    allowed = roots * _transposed(roots) * max(epsilon**0.5, 1e-5) + largest * (4 * epsilon)
    gaps = (x - _transposed(x)).apply(Op.ABS)
    is_finite = x.apply(Op.ABS) < math.inf
    is_apart = (gaps > allowed) | (is_finite ^ _transposed(is_finite))
    failed, matrix, _ = _first(build.reduce(is_apart, Op.MAX, [last]))
    widest = build.reduce(build.where(is_apart, gaps, 0), Op.MAX, range(last + 1))
    message = (
        f"{name} needs symmetric matrices, but batch element {{}} is not, and entries differ from "
        f"their mirror images by up to {{}}; {remedy}"
    )
    return check(x, failed, LinAlgError, message, matrix, widest)


def _triangle(name: str, matrices: Tensor, triangle: str | None) -> Node:
    """The matrices, with the triangle to read as their lower one."""
    if triangle is None:
        return _symmetric(name, matrices, 'use (A + A.mT) / 2, or UPLO="L" to read one triangle')
    require_choice(name, "UPLO", triangle, ("L", "U"))
    x = _square(name, matrices)
    return x if triangle == "L" else _transposed(x)


def _times(first: Node, *others: Node) -> Node:
    for other in others:
        first = multiplied("matmul", first, other)
    return first


def _transposed(x: Node) -> Node:
    *batch, row, column = range(len(x.shape))
    return build.permute(x, [*batch, column, row])


def _coordinates(shape: Shape) -> tuple[Node, Node]:
    last = len(shape) - 1
    return build.iota(shape, last - 1, DType.I32), build.iota(shape, last, DType.I32)


def _lower_triangle(x: Node) -> Node:
    row, column = _coordinates(x.shape)
    return build.where(column <= row, x, 0)


def _mirrored(x: Node) -> Node:
    """The symmetric matrices that have the lower triangles of `x`."""
    row, column = _coordinates(x.shape)
    return build.where(column <= row, x, _transposed(x))


def _as_rows(vectors: Node) -> Node:
    """Square matrices whose rows all equal the vector."""
    return build.spread(vectors, [len(vectors.shape) - 1], vectors.shape + vectors.shape[-1:])


def _for_each_entry(scalars: Node, matrices: Node) -> Node:
    return build.spread(scalars, range(len(matrices.shape))[-2:], matrices.shape)


def _part(packed: Node, from_end: int, index: int) -> Node:
    axis = len(packed.shape) + from_end
    return build.reshape(build.narrow(packed, axis, index, 1), without(packed.shape, axis))
