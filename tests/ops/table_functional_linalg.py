"""zyxc.linalg."""

import numpy as np
import torch

import zyxc
from tests.ops.harness import Row, floats, integers
from zyxc import DType


def doubles(*shape, seed=0):
    return floats(*shape, dtype=DType.F64, seed=seed)


def invertible(*shape, dtype=DType.F64):
    return floats(*shape, low=-1, high=1, dtype=dtype) + 2 * np.eye(shape[-1], dtype=dtype.numpy)


def positive_definite(*shape, dtype=DType.F64):
    root = invertible(*shape, dtype=dtype)
    return root @ root.mT


def squared_eigh(library):
    """Squares, since the sign of an eigenvector is free."""

    def call(x, triangle):
        values, vectors = library.linalg.eigh(x, triangle)
        return values, vectors * vectors

    return {"call" if library is zyxc else "reference": call}


def batched_trace(x):
    return x.diagonal(0, -2, -1).sum(-1)


SINGULAR = np.float64([[[1, 2], [2, 4]], [[1, 2], [3, 4]]])

ROWS = [
    Row("linalg.trace", floats(2, 3, 5), reference=batched_trace),
    Row("linalg.trace", integers(3, 3, dtype=DType.I8), reference=batched_trace),
    Row("linalg.cholesky", positive_definite(2, 3, 3), second_order=True),
    Row("linalg.cholesky", positive_definite(5, 5, dtype=DType.F32), upper=True),
    Row("linalg.cholesky", doubles(0, 3, 3)),
    Row("linalg.solve", invertible(2, 1, 3, 3), doubles(5, 3, 2), second_order=True),
    Row("linalg.solve", invertible(2, 3, 3, dtype=DType.F32), floats(2, 3)),
    Row("linalg.solve", invertible(3, 3), doubles(2, 3), left=False),
    Row("linalg.inv", invertible(2, 3, 3)),
    Row("linalg.inv", doubles(2, 0, 0)),
    Row("linalg.det", invertible(2, 3, 3), second_order=True),
    Row("linalg.det", SINGULAR, gradients=False),
    Row("linalg.det", doubles(0, 0)),
    Row("linalg.slogdet", doubles(5, 3, 3), second_order=True),
    Row("linalg.logdet", positive_definite(2, 3, 3, dtype=DType.F32), reference=torch.logdet),
    Row("linalg.logdet", SINGULAR, reference=torch.logdet, gradients=False),
    Row(
        "linalg.eigh",
        doubles(2, 3, 3),
        "L",
        **squared_eigh(zyxc),
        **squared_eigh(torch),
        second_order=True,
    ),
    Row("linalg.eigh", floats(3, 3), "U", **squared_eigh(zyxc), **squared_eigh(torch)),
    Row("linalg.eigvalsh", doubles(2, 3, 3), "L", second_order=True),
    Row("linalg.eigvalsh", positive_definite(2, 3, 3), second_order=True),
]
