"""Windows that slide along the spatial axes, as convolution and pooling read them."""

from collections.abc import Sequence
from typing import NamedTuple

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node
from zyxc.graph.sizes.symbols import minimum
from zyxc.tensor.functional.common import padded


class Slide(NamedTuple):
    """Tap `k` of window `p` reads element `p * stride + k * dilation - before` of an axis."""

    length: int
    windows: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def after(self) -> int:
        """How far the last window reaches past the end; negative if it stops short."""
        reach = (self.windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return reach - self.before - self.length


def fitted(
    name: str, length: int, taps: int, stride: int, dilation: int, padding: int, ceil: bool = False
) -> Slide:
    """As many windows as fit. With `ceil`, the last may overhang if it starts on an element."""
    span = (taps - 1) * dilation + 1
    windows = (length + 2 * padding - span + (stride - 1 if ceil else 0)) // stride + 1
    if ceil:
        windows = minimum(windows, (length + padding - 1) // stride + 1)
    if windows < 1:
        raise ShapeError(
            f"{name}: a kernel that spans {span} does not fit an axis of size {length} with "
            f"padding {padding}; use a smaller kernel, more padding or a larger input"
        )
    return Slide(length, windows, taps, stride, dilation, padding)


def windows_of(x: Node, slides: Sequence[Slide], fill: float = 0) -> Node:
    """A view of `x` whose last axes count windows, followed by one axis of taps for each."""
    first = len(x.shape) - len(slides)
    for axis, slide in enumerate(slides, first):
        x = padded(x, axis, slide.before, slide.after, fill)
    for axis, slide in enumerate(slides, first):
        x = build.window(x, axis, slide.taps, slide.stride, slide.dilation)
    return x
