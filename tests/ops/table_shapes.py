"""Creation, views, joining, padding and diagonals."""

import math

import numpy as np
import torch

from tests.ops.harness import Row, flags, floats, integers
from zyxc import DType

X, MATRIX, VECTOR = floats(2, 3, 5), floats(4, 6), floats(5)
SCALAR, EMPTY, WHOLE = floats(), floats(2, 0, 3), integers(3, 5)

ROWS = [
    # Creation
    *(Row(op, *size) for op in ("zeros", "ones") for size in [(2, 3), ((5,),), ((),), (0, 2)]),
    Row("ones", 3, dtype=DType.I16),
    *(Row("full", (2, 3), fill) for fill in (1.5, 7, True, -math.inf)),
    Row("full", (3,), 2.7, dtype=DType.I32),
    *(Row(op, x) for op in ("zeros_like", "ones_like") for x in (X, WHOLE)),
    Row("zeros_like", X, dtype=DType.Bool),
    Row("full_like", WHOLE, 3),
    Row("new_zeros", WHOLE, 2, 3),
    Row("new_ones", X, (4,)),
    Row("new_full", X, (2,), 3),
    Row("new_tensor", X, [1, 2]),
    *(Row("eye", *size) for size in [(3,), (2, 5), (0,)]),
    Row("eye", 3, dtype=DType.Bool),
    *(
        Row("arange", *bounds)
        for bounds in [
            (5,),
            (0,),
            (2, 11, 3),
            (5, -4, -2),
            (4.0,),
            (-1, 1, 0.1),
            (0.5, 3),
            (2**40, 2**40 + 3),
        ]
    ),
    *(Row("arange", 3, 40, 4, dtype=dtype) for dtype in (DType.U8, DType.F16, DType.F64)),
    *(Row("linspace", -1, 2.5, steps) for steps in (0, 1, 2, 7)),
    *(
        Row("arange", *bounds, dtype=dtype)
        for bounds in [(0.5, -7, -4.0), (0.5, 5, 1.5), (-2.5, 3, 1), (0, 4.5, 1)]
        for dtype in (DType.I64, DType.I32)
    ),
    Row("linspace", 0, 10, 4, dtype=DType.I64),
    Row("linspace", 0.5, 7.9, 5, dtype=DType.I64),
    Row("linspace", -3.7, 4.2, 6, dtype=DType.I16),
    Row("linspace", 0.1, 0.7, 6, dtype=DType.F64),
    # Views
    *(Row(op, X, *shape) for op in ("reshape", "view") for shape in [(5, 6), ((-1, 2),), (-1,)]),
    Row("reshape", SCALAR, 1, 1),
    Row("reshape", floats(1), ()),
    Row("reshape", EMPTY, -1, 6),
    *(Row(op, X, floats(6, 5)) for op in ("reshape_as", "view_as")),
    *(Row("flatten", x) for x in (X, SCALAR, EMPTY)),
    Row("flatten", X, 1),
    Row("flatten", X, 0, -2),
    Row("unflatten", MATRIX, 1, (2, -1)),
    *(Row("squeeze", floats(1, 3, 1), *dims) for dims in [(), (0,), (1,), ((0, -1),), (0, 2)]),
    Row("squeeze", SCALAR, 0),
    *(Row("unsqueeze", X, dim) for dim in (0, 2, -1)),
    Row("unsqueeze", SCALAR, -1),
    Row("expand", floats(3, 1), 2, -1, 4),
    Row("expand", floats(1), (0,)),
    Row("broadcast_to", SCALAR, (2, 3)),
    Row("expand_as", VECTOR, X),
    Row("permute", X, 2, 0, 1),
    Row("permute", X, (-1, 1, 0)),
    Row("permute", SCALAR, ()),
    *(Row(op, X, 0, -1) for op in ("transpose", "swapaxes", "movedim", "moveaxis")),
    Row("transpose", SCALAR, 0, -1),
    Row("movedim", floats(2, 3, 4, 5), (0, 3), (2, 0)),
    *(Row(op, x) for op in ("T", "t") for x in (MATRIX, VECTOR)),
    Row("mT", X),
    *(Row(op, MATRIX, dims=(1, 0)) for op in ("flip", "permute", "tile")),
    Row("reshape", X, shape=(-1, 2)),
    Row("expand", VECTOR, size=(2, 5)),
    *(Row("flip", x, dims) for x, dims in [(X, (0, 2)), (X, (-2,)), (EMPTY, (1,)), (SCALAR, (0,))]),
    *(Row("narrow", X, *span) for span in [(2, 1, 3), (-1, -2, 2), (1, 3, 0)]),
    *(Row("select", X, *at) for at in [(1, 2), (-1, -5)]),
    Row("unbind", X, 1),
    Row("__iter__", MATRIX, call=list),
    *(Row("split", X, sizes, -1) for sizes in (2, 9, [1, 0, 4])),
    Row("split", EMPTY, 2, 1),
    *(Row("chunk", x, count, 1) for x, count in [(MATRIX, 3), (MATRIX, 4), (X, 5), (EMPTY, 2)]),
    *(Row("tensor_split", MATRIX, np.int64(cuts), 1, frozen=False) for cuts in ([2], [1, 4])),
    *(Row("tensor_split", MATRIX, cuts, 1) for cuts in (4, [1, 4], [4, 2, 9])),
    *(Row("unfold", floats(2, 9), 1, *window) for window in [(3, 1), (2, 2), (2, 4), (9, 1)]),
    Row("unfold", MATRIX, 0, 3, 1),
    Row("pixel_shuffle", floats(2, 8, 3, 1), 2),
    Row("pixel_unshuffle", floats(2, 6, 3), 3),
    *(Row(op, X) for op in ("size", "dim", "element_size", "is_floating_point")),
    Row("size", X, -1),
    # Joining
    Row("cat", [X, floats(2, 1, 5), floats(2, 0, 5)], 1),
    Row("cat", [VECTOR, WHOLE[0], flags(2)]),
    Row("cat", [floats(0), X], dim=-1),
    Row("cat", [X]),
    Row("stack", [X, X * 2, X + 1], -1),
    Row("stack", (SCALAR, floats(seed=1))),
    *(Row("meshgrid", VECTOR, floats(2), floats(3), indexing=way) for way in ("ij", "xy")),
    *(Row("roll", X, *how) for how in [(7,), (2, 2), ((-1, 13), (1, 2)), (3, 1)]),
    Row("roll", EMPTY, 1, 1),
    *(Row("repeat", MATRIX, *counts) for counts in [(2, 3), ((2, 1, 2),), (0, 1)]),
    Row("repeat", SCALAR, 3),
    Row("tile", X, (2, 2)),
    Row("repeat_interleave", MATRIX, 2),
    Row("repeat_interleave", X, 3, dim=1),
    Row("repeat_interleave", X, np.int64([2, 0, 1]), dim=1, frozen=False),
    *(Row("pad", X, widths) for widths in [(1, 2), (0, 1, 2, 0, 1, 1), (-1, 2, 1, -2), (-2, -3)]),
    Row("pad", X, (2, 1), value=-math.inf),
    Row("pad", EMPTY, (1, 0, 1, 1), value=2.0),
    Row("pad", flags(3), (1, 1)),
    Row(
        "pad",
        np.float32([2, 4]),
        reference=lambda x: torch.nn.functional.pad(1 / x, (1, 1)),
        call=lambda x: (1 / x).pad((1, 1)),
    ),
    *(
        Row("pad", X, widths, mode)
        for mode in ("reflect", "replicate", "circular")
        for widths in [(2, 4), (1, 0, 2, 1), (-1, 2)]
    ),
    Row("pad", floats(1, 2, 3, 2, 4), (1, 2, 1, 1, 0, 2), "reflect"),
    # Diagonals
    *(Row(op, x, at) for op in ("tril", "triu") for x, at in [(X, 0), (MATRIX, 2), (MATRIX, -1)]),
    Row("tril", flags(4, 4)),
    Row("triu", np.full((3, 3), math.nan, np.float32), 1),
    *(Row("diagonal", MATRIX, offset) for offset in (0, 3, -2, 9)),
    Row("diagonal", X, 1, 2, 0),
    *(Row("diag_embed", X, *how) for how in [(), (2,), (-1, 0, 2), (1, 3, 1)]),
    *(Row("diag", x, offset) for x in (VECTOR, MATRIX) for offset in (0, -1)),
    Row("trace", MATRIX),
]
