"""Where the windows of a convolution or a pooling lie."""

from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Windows:
    """The attributes that place an op's windows. Its schema says which of them it may have."""

    auto_pad: AutoPad = "NOTSET"
    ceil_mode: int = 0
    dilations: list[int] | None = None
    kernel_shape: list[int] | None = None
    pads: list[int] | None = None
    strides: list[int] | None = None

    def axes(self, lengths: Sequence[int], kernel: Sequence[int] | None = None) -> list[Axis]:
        """An op that has weights gives their `kernel`, since it need not have `kernel_shape`."""
        rank, auto_pad = len(lengths), self.auto_pad
        kernel = (self.kernel_shape or []) if kernel is None else kernel
        pads = self.pads if self.pads and auto_pad == "NOTSET" else [0] * 2 * rank
        steps = self.strides or [1] * rank, self.dilations or [1] * rank
        rows = zip(lengths, kernel, *steps, pads[:rank], pads[rank:], strict=True)
        axes = [Axis(*row) for row in rows]
        return [_same(axis, auto_pad) for axis in axes] if auto_pad.startswith("SAME") else axes

    def slides(self, lengths: Sequence[int]) -> list[Slide]:
        return [axis.slide(ceil=bool(self.ceil_mode)) for axis in self.axes(lengths)]


def _same(axis: Axis, auto_pad: AutoPad) -> Axis:
    last_start = (axis.length - 1) // axis.stride * axis.stride
    total = max(0, last_start + axis.span - axis.length)
    return axis.with_padding(total, odd_one_last=auto_pad == "SAME_UPPER")
