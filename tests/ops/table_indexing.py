"""Subscripts, gathers and scatters."""

import operator

import numpy as np

from tests.ops.harness import Row, flags, floats, integers
from zyxc import DType

X, MATRIX, SCALAR = floats(3, 4, 5), floats(4, 6), floats()
ROWS_AT, GRID = np.int64([2, 0, -1, 2]), integers(2, 3, low=-3, high=3)
ALONG = integers(4, 7, low=0, high=6)
DISTINCT = np.argsort(floats(4, 6, seed=1), axis=1)[:, :3]
ALL = slice(None)


def subscript(x, key, **options):
    return Row("__getitem__", x, key, call=operator.getitem, **options)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


ROWS = [
    *(
        subscript(X, key)
        for key in [
            1,
            (-1, 2, 0),
            (),
            ...,
            None,
            np.s_[1:],
            np.s_[:, 1:3, ::2],
            np.s_[..., -2:],
            np.s_[None, 0, ..., None, 1],
            np.s_[2:1, 7:],
            np.s_[-9:9, :-1],
            True,
            (0, False),
            [2, 0],
            [True, False, True],
            ([0, 1], ALL, [4, -1]),
            ROWS_AT,
            ROWS_AT.astype(np.int32),
            np.int64([]),
            np.array(1),
            GRID,
            (ALL, GRID),
            (..., ROWS_AT),
            (ROWS_AT, ROWS_AT),
            (ALL, GRID, ROWS_AT[:3]),
            (GRID, ALL, ROWS_AT[:3]),
            (ALL, ROWS_AT, None, ROWS_AT),
            (1, ALL, ROWS_AT),
            (np.array(1), ALL, ROWS_AT),
            (GRID, np.array(-1), ROWS_AT[:3]),
            (np.s_[1:], ROWS_AT, 2),
            (GRID, GRID, GRID),
        ]
    ),
    *(subscript(SCALAR, key) for key in (..., None, ())),
    subscript(floats(0, 3), (ALL, ROWS_AT)),
    subscript(integers(5), ROWS_AT),
    subscript(flags(5), ROWS_AT),
    subscript(X, np.s_[:, ::-1, 3::-2], reference=lambda x, _: x.flip(1)[..., [3, 1]]),
    *(
        subscript(X, np.abs(GRID).clip(0, 2).astype(dtype), reference=lambda x, i: x[i.long()])
        for dtype in (np.uint8, np.int8, np.int16, np.uint64)
    ),
    *(
        subscript(X, key, frozen=False)
        for key in [flags(3, 4, 5), flags(3, 4), (ALL, flags(4)), (np.zeros(3, bool),)]
    ),
    subscript(X, (np.array([True, False, True]), ALL, ROWS_AT[:2]), frozen=False),
    *(Row("index_select", X, dim, np.int64([2, 0, 2, 1])) for dim in (0, 1, -1)),
    Row("index_select", X, 1, np.array(3)),
    Row("index_select", X, 1, np.int32([])),
    Row("take", X, GRID * 7),
    Row("gather", MATRIX, 1, ALONG),
    Row("gather", MATRIX, 0, ALONG[:3, :2] % 4),
    Row("gather", MATRIX.astype(np.float16), -1, DISTINCT),
    Row("gather", SCALAR, 0, np.array(0)),
    Row("take_along_dim", MATRIX, ALONG[:1], 1),
    Row("take_along_dim", MATRIX[:1], ALONG, -1),
    Row("take_along_dim", MATRIX, ALONG),
    Row("one_hot", ALONG, 8),
    Row("one_hot", np.array(2), 3),
    Row("one_hot", ALONG, frozen=False),
    *(Row("nonzero", x, frozen=False) for x in (GRID, flags(7), SCALAR, floats(0, 2))),
    Row("nonzero", GRID, as_tuple=True, frozen=False),
    Row("masked_select", X, flags(4, 1), frozen=False),
    # Scatters
    Row("scatter", MATRIX, 1, DISTINCT, floats(4, 3)),
    Row("scatter", MATRIX, 1, DISTINCT[:2], floats(2, 3)),
    Row("scatter", MATRIX, 1, DISTINCT[:2], floats(5, 5), gradients=False),
    Row("scatter", MATRIX, 1, ALONG, floats(4, 7), gradients=False),
    Row("scatter", MATRIX, -1, ALONG, 2.5),
    Row("scatter", flags(4, 6), 1, DISTINCT, value=True),
    Row("scatter", SCALAR, 0, np.array(0), floats(seed=1)),
    Row("scatter_add", MATRIX, 1, ALONG, floats(4, 7)),
    Row("scatter_add", MATRIX, 0, ALONG[:, :5] % 4, floats(4, 5)),
    Row("scatter_add", integers(4, 6, dtype=DType.I32), 1, ALONG, ALONG.astype(np.int32)),
    Row("scatter_add", MATRIX, 1, ALONG[:, :0], floats(4, 0)),
    *(
        Row("scatter_reduce", MATRIX, 1, ALONG, floats(4, 7), how, include_self=include)
        for how in ("sum", "mean", "amax", "amin")
        for include in (True, False)
    ),
    Row("scatter_reduce", integers(4, 6), 1, ALONG, integers(4, 7), "mean"),
    Row("index_add", X, 1, np.int64([3, 0, 3]), floats(3, 3, 5)),
    Row("index_add", MATRIX, 0, np.int32([1]), floats(1, 6), alpha=-2),
    Row("index_copy", X, -1, np.int64([4, 1]), floats(3, 4, 2)),
    Row("index_fill", X, 0, ROWS_AT, -1.0),
    Row("index_put", MATRIX, (np.int64([0, 3]), np.int64([5, -2])), floats(2)),
    Row("index_put", MATRIX, [ROWS_AT], floats(6), accumulate=True),
    Row("index_put", MATRIX, (flags(4, 6),), SCALAR, frozen=False),
    Row("index_put", X, np.s_[1:, 2, ::2], floats(1, 2, 1), reference=assigned),
    Row("index_put", X, (ALL, np.int64([3, 1])), 0.0, reference=assigned),
]
