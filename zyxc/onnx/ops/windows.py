"""Where the windows of a convolution or a pooling lie."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from zyxc.errors import ShapeError
from zyxc.tensor.functional.sliding import Slide

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


class Axis(NamedTuple):
    """One spatial axis of the input."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def with_padding(self, total: int, *, odd_one_last: bool) -> "Axis":
        before = total // 2 if odd_one_last else total - total // 2
        return self._replace(before=before, after=total - before)

    def slide(self, *, ceil: bool = False) -> Slide:
        """With `ceil`, the last window may overhang if it starts on an element."""
        room = self.before + self.length + self.after - self.span
        count = (room + (self.stride - 1 if ceil else 0)) // self.stride + 1
        if ceil and (count - 1) * self.stride >= self.before + self.length:
            count -= 1
        if count < 1:
            raise ShapeError(f"a window of {self.span} does not fit an axis of {self.length}")
        return Slide(self.length, count, self.taps, self.stride, self.dilation, self.before)


def spatial_axes(
    lengths: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: AutoPad = "NOTSET",
) -> list[Axis]:
    rank = len(lengths)
    ones, pads = [1] * rank, pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    columns = lengths, kernel, strides or ones, dilations or ones, pads[:rank], pads[rank:]
    axes = [Axis(*row) for row in zip(*columns, strict=True)]
    return [_same(axis, auto_pad) for axis in axes] if auto_pad.startswith("SAME") else axes


def _same(axis: Axis, auto_pad: AutoPad) -> Axis:
    last_start = (axis.length - 1) // axis.stride * axis.stride
    total = max(0, last_start + axis.span - axis.length)
    return axis.with_padding(total, odd_one_last=auto_pad == "SAME_UPPER")
