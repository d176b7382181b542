"""A contraction over windows as a library's convolution, with channels innermost.

An input's gradient is such a contraction too, with flipped weights. A weight's gradient is one
whose windows are larger than its result.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zyxc.kernel.generator import Unsupported
from zyxc.kernel.gpu.template import outermost_first
from zyxc.kernel.ir.computation import Computation, Element, Expression, substituted, walk
from zyxc.kernel.ir.index import ZERO, Index, Variable, volume
from zyxc.kernel.libraries.staging import LibraryCall, operands_of, result_dtype


class _Window(NamedTuple):
    """An image is read at `kept * kept_step + summed * summed_step` along one of its axes."""

    kept: Variable
    summed: Variable
    kept_step: int
    summed_step: int

    @property
    def length(self) -> int:
        return (self.kept.index * self.kept_step + self.summed.index * self.summed_step).high + 1


def describe_convolution(call: LibraryCall, computation: Computation, is_fast: bool) -> None:
    if not (product := computation.contraction):
        raise Unsupported
    pair = operands_of(product)
    options = ((x, w, list(_windows(computation, x, w))) for x, w in (pair, pair[::-1]))
    image, filters, windows = max(options, key=lambda option: len(option[2]))
    if not 0 < len(windows) <= 3:
        raise Unsupported
    parallel = outermost_first(computation.parallel_axes, computation.accesses[:1])
    kept, summed = [each.kept for each in windows], [each.summed for each in windows]
    groups = [axis for axis in parallel if axis in image.axes & filters.axes]
    own = [axis for axis in parallel if axis not in filters.axes and axis not in kept]
    outputs = [axis for axis in parallel if axis not in image.axes]
    others = [axis for axis in computation.reduction_axes if axis not in summed]
    places = [Variable("place", each.length) for each in windows]
    image = _by_place(image, windows, places)
    dtype = result_dtype(computation, product, image.dtype)
    if is_gradient := volume(summed) > volume(kept):
        batch, channels, positions, taps = others, own, summed, kept
        call.operand("y", filters, [*batch, *positions, *groups, *outputs])
        stored = [*groups, *outputs, *taps, *channels]
    else:
        batch, channels, positions, taps = own, others, kept, summed
        call.operand("w", filters, [*groups, *outputs, *taps, *channels])
        stored = [*batch, *positions, *groups, *outputs]
    call.operand("x", image, [*batch, *places, *groups, *channels])
    call.result("w" if is_gradient else "y", product, dtype, stored, computation.outputs)
    steps = [[each.kept_step for each in windows], [each.summed_step for each in windows]]
    strides, dilations = steps[:: -1 if is_gradient else 1]
    ones = [1] * (len(windows) == 1)  # It has no convolution over one axis.

    def shape(
        first: Sequence[Variable], second: Sequence[Variable], spatial: Sequence[Variable]
    ) -> list[int]:
        return [volume(first), volume(second), *ones, *(axis.extent for axis in spatial)]

    call.call = {
        "kind": "weight gradient" if is_gradient else "convolution",
        "shapes": {
            "x": shape(batch, [*groups, *channels], places),
            "w": shape([*groups, *outputs], channels, taps),
            "y": shape(batch, [*groups, *outputs], positions),
        },
        "strides": ones + strides,
        "dilations": ones + dilations,
        "dtypes": [image.dtype.name, dtype.name],
        "is_fast": is_fast,
    }


def _indices(value: Expression) -> list[Index]:
    return [index for each in walk([value]) for index in each.indices]


def _windows(computation: Computation, image: Expression, other: Expression) -> Iterator[_Window]:
    """The pairs of axes that overlap in `image`, outermost first."""
    loads = [each for each in walk([image]) if isinstance(each, Element)]
    if not loads:
        return
    index, taken = max(loads, key=lambda each: len(each.axes)).index, set[Variable]()
    free = [axis for axis in computation.parallel_axes if axis not in other.axes]
    for kept in sorted(free, key=lambda axis: -(index.stride(axis) or 0)):
        for summed in (axis for axis in computation.reduction_axes if axis not in taken):
            a, b = index.stride(kept) or 0, index.stride(summed) or 0
            unit = min(a, b)
            if unit <= 0 or a % unit or b % unit:
                continue
            window = _Window(kept, summed, a // unit, b // unit)
            overlaps = window.length < kept.extent * summed.extent
            if overlaps and all(_follows_place(each, window) for each in _indices(image)):
                taken.add(summed)
                yield window
                break


def _follows_place(index: Index, window: _Window) -> bool:
    a, b = index.stride(window.kept), index.stride(window.summed)
    return a is not None and b is not None and a * window.summed_step == b * window.kept_step


def _by_place(
    image: Expression, windows: Sequence[_Window], places: Sequence[Variable]
) -> Expression:
    """The image itself, with its padding. One of each window's steps is 1."""
    values: dict[Variable, Index] = {}
    for (kept, summed, kept_step, _), place in zip(windows, places, strict=True):
        unit, rest = (kept, summed) if kept_step == 1 else (summed, kept)
        values |= {unit: place.index, rest: ZERO}
    return substituted(image, values)
