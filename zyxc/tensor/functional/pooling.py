"""Maximum, average and adaptive pooling: reductions over windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape, constant
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import most, symbols_in
from zyxc.tensor.axes import Ints
from zyxc.tensor.functional.common import laid_along, rounded, total
from zyxc.tensor.functional.operands import per_axis, real, require_spatial
from zyxc.tensor.functional.sliding import Slide, fitted, windows_of
from zyxc.tensor.handle import wrap
from zyxc.tensor.ops.creation import positions
from zyxc.tensor.ops.indexing import taken
from zyxc.tensor.ops.logic import is_nan
from zyxc.tensor.ops.views import moved
from zyxc.tensor.promotion import array_node, with_rule

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

# None keeps the size of that axis.
OutputSize: TypeAlias = int | Sequence[int | None]

_NOWHERE = 2**31 - 1


def max_pool(
    count: int,
    self: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Each window's maximum, paired with its flat position if `return_indices`."""
    name = f"max_pool{count}d"
    x = array_node(name, self)
    slides = _slides(name, x, count, kernel_size, stride, padding, dilation, ceil_mode)
    return _maximum(x, _Pools.sliding(slides), return_indices)


def avg_pool(
    count: int,
    self: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Each window's mean."""
    name = f"avg_pool{count}d"
    x = real(name, self)
    slides = _slides(name, x, count, kernel_size, stride, padding, 1, ceil_mode)
    return rounded(_mean(x, slides, count_include_pad, divisor_override), self.dtype)


def avg_pool1d(
    self: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Each window's mean. As in PyTorch, it takes no `divisor_override`."""
    return avg_pool(1, self, kernel_size, stride, padding, ceil_mode, count_include_pad)


def adaptive_max_pool(
    count: int, self: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """`max_pool{count}d` with windows that give `output_size`."""
    name = f"adaptive_max_pool{count}d"
    x = array_node(name, self)
    sizes = _output_sizes(name, x, count, output_size)
    return _maximum(x, _Pools.adaptive(x, sizes), return_indices)


def adaptive_avg_pool(count: int, self: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool{count}d` with windows that give `output_size`."""
    name = f"adaptive_avg_pool{count}d"
    x = real(name, self)
    return rounded(adaptive_mean(x, _output_sizes(name, x, count, output_size)), self.dtype)


def adaptive_mean(x: Node, sizes: Shape) -> Node:
    """The means of windows that reduce the last axes of `x` to `sizes`."""
    pools = _Pools.adaptive(x, sizes)
    windows = pools.view(x, 0)
    sums = total(windows, pools.tap_axes(x))
    if not pools.is_padded:
        return sums / math.prod(windows.shape[len(x.shape) :])
    plane = constant(1, x.shape[-len(sizes) :], x.dtype)
    return sums / build.expand(total(pools.view(plane, 0), pools.tap_axes(plane)), sums.shape)


class _Pools(NamedTuple):
    """Windows over the last `rank` axes. `view(x, fill)` appends an axis of taps for each."""

    view: Callable[[Node, float], Node]
    rank: int
    is_padded: bool

    @classmethod
    def sliding(cls, slides: Sequence[Slide]) -> _Pools:
        is_padded = any(slide.before or most(slide.after) > 0 for slide in slides)
        return cls(lambda x, fill: windows_of(x, slides, fill), len(slides), is_padded)

    @classmethod
    def adaptive(cls, x: Node, sizes: Shape) -> _Pools:
        axes = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
        if any(
            most(length % size) or (size != 1 and symbols_in(length // size))
            for length, size in axes
        ):
            return cls(functools.partial(_uneven_windows, sizes), len(sizes), True)
        return cls.sliding(
            [Slide(length, size, length // size, length // size, 1, 0) for length, size in axes]
        )

    def tap_axes(self, x: Node) -> range:
        return range(len(x.shape), len(x.shape) + self.rank)


def _uneven_windows(sizes: Shape, x: Node, fill: float) -> Node:
    """Window `i` of `size` covers `i / size` to `(i + 1) / size` of an axis, rounded outwards."""
    for axis, size in enumerate(sizes, len(x.shape) - len(sizes)):
        length = x.shape[axis]
        if symbols_in((length, size)):
            taps = (length + 2 * size - 2) // size
        else:
            taps = max(-(-(i + 1) * length // size) - i * length // size for i in range(size))
        pool, tap = (build.iota((size, taps), side, DType.I64) for side in (0, 1))
        index = pool * length / size + tap
        # A tap past the end of its window reads the one element of padding.
        index = build.where(index * size < (pool + 1) * length, index, length)
        x = taken(build.pad(x, axis, 0, 1, fill), axis, build.reshape(index, (size * taps,)))
        x = build.reshape(x, (*x.shape[:axis], size, taps, *x.shape[axis + 1 :]))
        x = moved(x, [axis + 1], [len(x.shape) - 1])
    return x


def _maximum(x: Node, pools: _Pools, return_indices: bool) -> Any:
    axes = pools.tap_axes(x)
    windows = pools.view(x, x.dtype.bounds[0])
    shape, plane = windows.shape, x.shape[-pools.rank :]

    def places() -> Node:
        return build.expand(pools.view(_numbered(plane), _NOWHERE), shape)

    def first_maximum(order: Node, windows: Node, maximum: Node) -> Node:
        is_undefined = is_nan(windows)
        won = windows.equals(build.spread(maximum, axes, shape)) | is_undefined
        return build.reduce(build.where(won, order, _NOWHERE), Op.MIN, axes)

    def rule(g: Node, maximum: Node, windows: Node, winner: Node) -> list[Node | None]:
        is_first = order.equals(build.spread(winner, axes, shape))
        return [build.where(is_first, build.spread(g, axes, shape), 0), None]

    maximum = build.reduce(windows, Op.MAX, axes)
    # Padding ties with -inf and must lose, which ordering by tap number would not ensure.
    order = places() if pools.is_padded else build.expand(_numbered(shape[axes[0] :]), shape)
    # The argmax is found with the max, while the windows are in cache. If unused it is dropped.
    values = wrap(with_rule(maximum, [windows, first_maximum(order, windows, maximum)], rule))
    if return_indices:
        return values, rounded(first_maximum(places(), windows, maximum), DType.I64)
    return values


def _numbered(shape: Shape) -> Node:
    return build.reshape(positions((math.prod(shape),), 0), shape)


def _mean(x: Node, slides: Sequence[Slide], padding_counts: bool, divisor: int | None) -> Node:
    if divisor == 0:
        raise ValueError(f"avg_pool{len(slides)}d: divisor_override must not be zero; use None")
    pools = _Pools.sliding(slides)
    sums = total(pools.view(x, 0), pools.tap_axes(x))
    overhangs = any(most(slide.after) > slide.before for slide in slides)
    if divisor or not (overhangs if padding_counts else pools.is_padded):
        return sums / (divisor or math.prod(slide.taps for slide in slides))
    counts = constant(1, sums.shape[-len(slides) :], DType.I32)
    for axis, slide in enumerate(slides):
        margin = slide.before if padding_counts else 0
        start = positions((slide.windows,), 0) * slide.stride - slide.before
        end = (start + slide.taps).apply(Op.MIN, slide.length + margin)
        counts *= laid_along(end - start.apply(Op.MAX, -margin), axis, counts.shape)
    return sums / build.expand(build.cast(counts, x.dtype), sums.shape)


def _slides(
    name: str,
    x: Node,
    count: int,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
) -> list[Slide]:
    require_spatial(name, x, count)
    taps = per_axis(name, "kernel_size", kernel_size, count, 1)
    if stride is None or (isinstance(stride, Sequence) and not stride):
        stride = taps
    margins = per_axis(name, "padding", padding, count, 0)
    if any(2 * margin > size for margin, size in zip(margins, taps, strict=True)):
        raise ShapeError(
            f"{name}: padding may be at most half of kernel_size, got {padding} and {kernel_size}"
        )
    axes = zip(
        x.shape[-count:],
        taps,
        per_axis(name, "stride", stride, count, 1),
        per_axis(name, "dilation", dilation, count, 1),
        margins,
        strict=True,
    )
    return [fitted(name, *axis, ceil_mode) for axis in axes]


def _output_sizes(name: str, x: Node, count: int, wanted: Any) -> Shape:
    require_spatial(name, x, count)
    if isinstance(wanted, Sequence) and len(wanted) == count:
        lengths = zip(wanted, x.shape[-count:], strict=True)
        wanted = [length if size is None else size for size, length in lengths]
    return per_axis(name, "output_size", wanted, count, 1)
