"""Random ops. Their values differ from PyTorch's, so rows compare what every draw has in common.

`test_random.py` tests the distributions.
"""

import numpy as np
import torch
import torch.nn.functional as F

from tests.ops.harness import Row, floats
from zyxc import DType, Tensor

X = floats(2, 3, 2, 2, 5, low=1, high=2)
CERTAIN = np.float32([[0, 0, 3, 0], [0.1, 0, 0, 0]])


def within(op, low, high, *arguments, reference=None, **keywords):
    """The draw has PyTorch's shape and dtype, and lies in [low, high)."""
    drawn = Row(op, *arguments, **keywords)

    def summary(draw):
        def summarized(*given, **named):
            x = draw(*given, **named)
            return x.clamp(high, high), (x >= low) & (x < high)

        return summarized

    calls = {"call": summary(drawn.call), "reference": summary(reference or drawn.reference)}
    return Row(op, *arguments, **calls, gradients=False, **keywords)


def undropped(op, x, p):
    """Dividing by its own mask cancels a dropout, in value and in gradient."""

    def restored(dropout):
        def restore(x):
            y = dropout(x, p) * (1 - p)
            return y + x * (y == 0)

        return restore

    return Row(op, x, call=restored(getattr(Tensor, op)), reference=restored(getattr(F, op)))


ROWS = [
    *(within("rand", 0, 1, 3, 37, dtype=dtype) for dtype in DType if dtype.is_float),
    *(within("randn", -9, 9, *size) for size in [(3, 37), ((),), (0, 2)]),
    within("randn", -9, 9, 5, dtype=DType.F64),
    within("rand_like", 0, 1, X),
    within("randn_like", -9, 9, X.astype(np.float16)),
    within("randint", -3, 4, -3, 4, (5, 9)),
    within("randint", 0, 100, 100, (37,), dtype=DType.U8),
    Row("randint", 7, 8, size=(3,)),
    Row("randint", 1, size=(3,)),
    within("randint", 0, 2, 2, (9,), dtype=DType.Bool),
    Row(
        "uniform_",
        call=lambda: Tensor.uniform_(2, from_=3, to_=4).floor(),
        reference=lambda: torch.empty(2).uniform_(3, 3.5).floor(),
    ),
    Row(
        "randperm",
        call=lambda: Tensor.randperm(37).sort().values,
        reference=lambda: torch.randperm(37).sort().values,
    ),
    Row("bernoulli", np.float32([0, 1, 1, 0])),
    Row("bernoulli", X, 1.0, gradients=False),
    Row("multinomial", CERTAIN, 1),
    Row("multinomial", CERTAIN, 5, replacement=True),
    Row("multinomial", np.float32([1e-20, 0, 1e20, 1]), 3),
    *(Row("dropout", X, *settings) for settings in [(0.0,), (1.0,), (0.5, False)]),
    undropped("dropout", X, 0.3),
    undropped("dropout1d", X[0, 0], 0.5),
    undropped("dropout2d", X[0], 0.5),
    undropped("dropout3d", X, 0.5),
]
