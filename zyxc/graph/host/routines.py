"""Host routines: ops that run through NumPy, because no loop nest expresses them well.

A routine takes its input arrays and then its integer parameters, and returns one array. It never
raises: it reports bad values in its result, for a check to raise on.
"""

import bisect
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from zyxc.graph.dtypes import Array

HostRoutine: TypeAlias = Callable[..., Array]


def _argsort(values: Array, axis: int) -> Array:
    # NumPy sorts on no more than 32 axes.
    lines = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
    return np.argsort(lines, axis=1, kind="stable").reshape(values.shape)


def _fourier(name: str) -> HostRoutine:
    """A function of `np.fft`, for arrays (..., samples, 2) of real and imaginary parts."""

    def routine(pairs: Array) -> Array:
        transform = getattr(np.fft, name)  # NumPy imports that module on first use.
        numbers = np.ascontiguousarray(pairs).view(np.result_type(pairs, np.complex64))
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(transform(numbers, axis=-2)).view(pairs.dtype)

    return routine


def _batched(compute: HostRoutine, on_failure: HostRoutine | None = None) -> HostRoutine:
    """`compute` on a batch of matrices, and `on_failure` on each one that LAPACK rejects.

    NumPy fails a whole batch for one bad matrix, so the matrices are then taken one by one.
    """

    def routine(matrices: Array, *others: Array) -> Array:
        with np.errstate(all="ignore"):
            try:
                return compute(matrices, *others)
            except np.linalg.LinAlgError:
                assert on_failure is not None
                if matrices.ndim == 2:
                    return on_failure(matrices, *others)
        return np.stack([routine(*one) for one in zip(matrices, *others, strict=True)])

    return routine


def _failed_cholesky(matrix: Array) -> Array:
    """Ones on the diagonal up to the first pivot that is not positive, and NaN from there."""

    def fails(pivot: int) -> bool:
        try:
            return bool(np.isnan(np.linalg.cholesky(matrix[: pivot + 1, : pivot + 1])).any())
        except np.linalg.LinAlgError:
            return True

    marked = np.eye(len(matrix), dtype=matrix.dtype)
    marked[bisect.bisect_left(range(len(matrix) - 1), True, key=fails) :] = np.nan
    return marked


def _solve(matrices: Array, right: Array) -> Array:
    """The solutions, and one more column that is 1 for a singular matrix and otherwise 0."""
    is_singular = np.zeros((*right.shape[:-1], 1), right.dtype)
    return np.concatenate([np.linalg.solve(matrices, right), is_singular], axis=-1)


def _failed_solve(matrix: Array, right: Array) -> Array:
    return np.column_stack([np.full_like(right, np.nan), np.ones(len(matrix), right.dtype)])


def _slogdet(matrices: Array) -> Array:
    """The sign and the logarithm, along a new last axis."""
    return np.stack(np.linalg.slogdet(matrices), axis=-1)


def _cofactors(matrices: Array) -> Array:
    """The gradient of the determinant."""
    scale = np.expand_dims(np.linalg.det(matrices), (-2, -1))
    return np.asarray(scale * np.linalg.inv(matrices).mT)


def _singular_cofactors(matrix: Array) -> Array:
    """`_cofactors` by SVD, with each singular value replaced by the product of the others."""
    if not np.isfinite(matrix).all():
        return np.full_like(matrix, np.nan)
    left, values, right = np.linalg.svd(matrix)
    others = np.where(np.eye(len(matrix), dtype=bool), 1, values).prod(axis=1)
    return np.asarray(np.sign(np.linalg.det(left @ right)) * (left * others) @ right)


def _finite(matrices: Array) -> Array:
    """LAPACK can return ordinary eigenvalues for a matrix that holds NaN, so refuse it first."""
    if not np.isfinite(np.tril(matrices)).all():
        raise np.linalg.LinAlgError
    return matrices


def _eigvalsh(matrices: Array) -> Array:
    return np.linalg.eigvalsh(_finite(matrices))


def _eigh(matrices: Array) -> Array:
    """A row of eigenvalues, above the eigenvectors."""
    values, vectors = np.linalg.eigh(_finite(matrices))
    return np.concatenate([values[..., None, :], vectors], axis=-2)


def _failed_eigh(matrix: Array) -> Array:
    return np.full((len(matrix) + 1, len(matrix)), np.nan, matrix.dtype)


ROUTINES: dict[str, HostRoutine] = {
    "argsort": _argsort,
    "cholesky": _batched(np.linalg.cholesky, _failed_cholesky),
    "cofactors": _batched(_cofactors, _singular_cofactors),
    "det": _batched(np.linalg.det),
    "eigh": _batched(_eigh, _failed_eigh),
    "eigvalsh": _batched(_eigvalsh, lambda matrix: _failed_eigh(matrix)[0]),
    "fft": _fourier("fft"),
    "ifft": _fourier("ifft"),
    "slogdet": _batched(_slogdet),
    "solve": _batched(_solve, _failed_solve),
}
