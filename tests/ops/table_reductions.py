"""Reductions, scans and sorting."""

import math

import numpy as np

from tests.ops.harness import Row, flags, floats, integers, words
from zyxc import DType

X, SCALAR, EMPTY = floats(3, 5, 7), floats(), floats(2, 0, 3)
WIDE = floats(3, 5, dtype=DType.F64)
WHOLE, BYTES = integers(3, 7, dtype=DType.I32), integers(3, 7, low=0, high=256, dtype=DType.U8)
TIES = np.float32([[1, 3, 3, 0, 0], [2, 2, 2, 2, 2], [0, 0, 5, 1, 5]])
SPECIAL = np.float32(
    [[1, math.nan, 3, math.nan], [-math.inf] * 4, [math.inf, 0, math.inf, 1], [0, -math.inf, 2, 1]]
)
LONG_HALVES = [floats(3001, low=20, high=30, dtype=dtype) for dtype in (DType.F16, DType.BF16)]
SCANS = words("cumsum cumprod cummax cummin logcumsumexp")


def extreme(op, *arguments, **keywords):
    def both(x, *rest, **named):
        result = getattr(x, op)(*rest, **named)
        return result.values, result.indices

    return Row(op, *arguments, call=both, **keywords)


def stable(op, x, dim, **keywords):
    return Row(op, x, dim=dim, stable=True, **keywords)


ROWS = [
    *(
        row
        for op in words("sum mean amax amin var std any all nansum nanmean")
        for row in [Row(op, X), Row(op, X, 1), Row(op, X, dim=(0, -1), keepdim=True)]
    ),
    *(Row(op, SCALAR, 0) for op in words("sum mean prod amax argmax logsumexp any")),
    *(Row(op, EMPTY, 1) for op in words("sum mean prod var logsumexp any all count_nonzero")),
    *(Row(op, EMPTY, 2) for op in words("sum amax argmin")),
    *(Row(op, floats(0)) for op in words("sum mean norm")),
    *(
        Row(op, SPECIAL, 1, gradients=False)
        for op in words("sum mean prod amax amin argmax argmin logsumexp any all nansum nanmean")
    ),
    *(Row(op, x) for op in words("sum prod max min argmax") for x in (WHOLE, BYTES)),
    *(Row(op, flags(3, 4), 1) for op in words("sum prod amax amin any all count_nonzero")),
    *(Row(op, x) for op in words("mean var norm") for x in LONG_HALVES),
    *(Row(op, TIES, 1) for op in words("amax amin argmax argmin prod")),
    *(Row(op, x) for op in words("max min argmax argmin prod") for x in (X[0], TIES)),
    *(extreme(op, x, 1) for op in ("max", "min") for x in (X, TIES, SPECIAL, WHOLE)),
    *(Row(op, WIDE, 1, second_order=True) for op in words("var std logsumexp prod")),
    extreme("max", X, dim=-1, keepdim=True),
    extreme("min", SCALAR, 0),
    Row("sum", LONG_HALVES[1]),
    Row("sum", X, dtype=DType.F64, tolerance=1e-6),
    Row("sum", WHOLE, 0, dtype=DType.I8),
    Row("sum", X, ()),
    Row("any", X, ()),
    Row("mean", WHOLE, 1, dtype=DType.F32),
    Row("prod", X, 2, keepdim=True),
    Row("argmax", X, keepdim=True),
    Row("argmin", X, 0, True),
    Row("count_nonzero", TIES),
    Row("var", X, 1, unbiased=False),
    Row("var", X, False),
    Row("var", X, 2, correction=2),
    Row("var", np.float32([30000, 30002, 30004])),
    Row("var", floats(3, 1), 1),
    Row("std", TIES, 1, correction=0),
    Row("logsumexp", X * 100, (0, 2), keepdim=True),
    Row("logsumexp", SPECIAL[3], 0),
    Row("logsumexp", WHOLE, 1),
    Row("norm", X),
    *(Row("norm", X, p, 1) for p in (0, 1, 2, 3, 0.5, -1, math.inf, -math.inf)),
    *(Row("norm", TIES - 2, p, dim=1, keepdim=True) for p in (1, 2, 3)),
    *(Row("norm", WIDE, p, 1, second_order=True) for p in (2, 3)),
    # Scans
    *(Row(op, *where) for op in SCANS for where in [(X, 1), (X, -1), (SCALAR, 0), (EMPTY, 1)]),
    *(Row(op, TIES, 1) for op in SCANS),
    *(Row(op, SPECIAL, 1, gradients=False) for op in SCANS),
    *(Row(op, x, 1) for op in ("cumsum", "cumprod", "cummax") for x in (WHOLE, flags(3, 4))),
    Row("cumsum", LONG_HALVES[1], 0),
    Row("cumsum", WHOLE, 0, dtype=DType.F32),
    Row("logcumsumexp", np.float32([-1000, -999, 1000, 1001]), 0, tolerance=1e-4),
    Row("diff", X),
    Row("diff", X, 2, 1, prepend=X[:, :1], append=X[:, 2:]),
    Row("diff", flags(7)),
    # Sorting
    *(
        stable(op, x, dim, descending=descending)
        for op in ("sort", "argsort")
        for x, dim in [(X, 1), (TIES, 1), (SPECIAL, -1), (BYTES, 0)]
        for descending in (False, True)
    ),
    *(stable("sort", x, 0) for x in (SCALAR, EMPTY, flags(9), LONG_HALVES[1][:40])),
    Row("topk", X, 3),
    Row("topk", X, 2, 1, largest=False),
    Row("topk", X, 0),
    Row("topk", SCALAR, 1),
    Row("kthvalue", X, 2),
    Row("kthvalue", X, 5, 1, True),
    Row("median", X),
    Row("median", floats(3, 6), 1),
    Row("median", X, 0, keepdim=True),
    Row("median", SPECIAL, gradients=False),
    # Counting
    *(Row("searchsorted", np.sort(TIES), TIES - 1, right=right) for right in (False, True)),
    *(Row("searchsorted", np.sort(floats(size)), X) for size in (0, 1, 8)),
    Row("searchsorted", np.int64([1, 3, 5]), 3.5),
    Row("bucketize", SPECIAL, np.float32([0, 1, 2.5]), right=True),
    Row("bincount", BYTES[0] % 5, minlength=7, frozen=False),
    Row("bincount", BYTES[0] % 5, floats(7), frozen=False, gradients=False),
    Row("unique", TIES, frozen=False, gradients=False),
    Row("unique", WHOLE, return_inverse=True, return_counts=True, frozen=False),
]
