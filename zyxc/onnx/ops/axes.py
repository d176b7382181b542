"""Helpers about axes that several families share."""

from collections.abc import Iterable, Sequence

from zyxc.graph.dtypes import Array
from zyxc.onnx.values import Value, as_tensor
from zyxc.tensor.axes import axis_of
from zyxc.tensor.tensor import Tensor


def normalized(axes: Iterable[int] | None, rank: int) -> list[int]:
    """`axes` counted from the start, or all of them for None."""
    return list(range(rank)) if axes is None else [axis_of("it", axis, rank) for axis in axes]


def along(vector: Value, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank` axes."""
    (axis,) = normalized([axis], rank)
    return as_tensor(vector).reshape(-1, *[1] * (rank - axis - 1))


def like(array: Array, model: Tensor) -> Tensor:
    """Coefficients that were worked out on the host, in the dtype of `model`."""
    return as_tensor(array.astype(model.dtype.numpy))


def padded(x: Tensor, margins: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """`x` with a (before, after) pair of margins on each of its last axes. Negative ones crop."""
    widths = [width for pair in reversed(margins) for width in pair]
    return x.pad([max(0, n) for n in widths], value=value).pad([min(0, n) for n in widths])
