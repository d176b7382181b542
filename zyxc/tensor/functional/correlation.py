"""The three contractions of a convolution: its output and its two gradients.

Each is the gradient of the other two, so every order of derivative is a contraction over windows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.graph import build
from zyxc.graph.node import Node, constant
from zyxc.tensor.functional.sliding import Slide, windows_of
from zyxc.tensor.promotion import with_rule


@dataclass(frozen=True)
class Correlation:
    """Relates an input `n g c ...`, a weight `g o c ...` and an output `n g o ...`.

    The letters are batch, group, input channel and output channel. With one group, `group` is
    empty and no operand has that axis.
    """

    slides: Sequence[Slide]
    group: str

    def output(self, x: Node, weight: Node) -> Node:
        windows, weights, outputs = self._labels()
        value = build.contract(windows_of(x, self.slides), windows, weight, weights, outputs)
        return with_rule(
            value, [x, weight], lambda g, _, x, w: [self.input(g, w), self.weight(x, g)]
        )

    def weight(self, x: Node, output: Node) -> Node:
        """The gradient of the weight, given that of the `output`."""
        windows, weights, outputs = self._labels()
        value = build.contract(output, outputs, windows_of(x, self.slides), windows, weights)
        return with_rule(
            value, [x, output], lambda g, _, x, y: [self.input(y, g), self.output(x, g)]
        )

    def input(self, output: Node, weight: Node) -> Node:
        """The gradient of the input, given that of the `output`: a transposed convolution.

        Under a stride, each phase of the input met only some of the taps. So each gets a smaller
        convolution of its own, and no inserted zero is ever multiplied.
        """
        value = self._interleaved(output, weight, ())
        first = 2 + len(self.group)
        whole = (_periods(slide) * slide.stride for slide in self.slides)
        value = build.reshape(value, (*value.shape[:first], *whole))
        for axis, slide in enumerate(self.slides, first):
            value = build.narrow(value, axis, 0, slide.length)
        return with_rule(
            value, [output, weight], lambda g, _, y, w: [self.output(g, w), self.weight(g, y)]
        )

    def _labels(self) -> tuple[str, str, str]:
        places, taps = "xyz"[: len(self.slides)], "ijk"[: len(self.slides)]
        return f"n{self.group}c{places}{taps}", f"{self.group}oc{taps}", f"n{self.group}o{places}"

    def _interleaved(self, output: Node, weight: Node, chosen: tuple[_Phases, ...]) -> Node:
        """The `chosen` phases of the first spatial axes, and every phase of the others."""
        if len(chosen) == len(self.slides):
            return self._part(output, weight, chosen)
        parts = [
            self._interleaved(output, weight, (*chosen, phases))
            for phases in _phases(self.slides[len(chosen)])
        ]
        later = sum(1 if slide.stride == 1 else 2 for slide in self.slides[len(chosen) + 1 :])
        return build.concat(parts, len(parts[0].shape) - later - 1)

    def _part(self, output: Node, weight: Node, chosen: Sequence[_Phases]) -> Node:
        """Some phases of the input. A strided axis is followed by an axis of its phases."""
        first = 2 + len(self.group)
        _, weights, outputs = self._labels()
        places, taps = outputs[first:], weights[first:]
        sizes = dict(zip(outputs + weights, output.shape + weight.shape, strict=True))
        sizes = {label: sizes[label] for label in f"n{self.group}c"}
        for slide, phases, place in zip(self.slides, chosen, places, strict=True):
            sizes[place] = _periods(slide)
            if slide.stride > 1:
                sizes[place.upper()] = phases.together
        if not all(phases.taps for phases in chosen):
            return constant(0, tuple(sizes.values()), output.dtype)

        reads = []
        for slide, phases, place, tap in zip(self.slides, chosen, places, taps, strict=True):
            axis, common = weights.index(tap), math.gcd(slide.stride, slide.dilation)
            apart, dilation = slide.stride // common, slide.dilation // common
            reads.append(
                Slide(slide.windows, sizes[place], phases.taps, 1, dilation, phases.before)
            )
            if slide.stride > 1:
                span = (phases.taps - 1) * apart + phases.together
                weight = build.narrow(weight, axis, phases.first_tap, span)
                weight = build.window(weight, axis, phases.taps, 1, apart)
                weights = weights.replace(tap, place.upper()) + tap
            weight = build.flip(weight, weights.index(tap))
        return build.contract(
            windows_of(output, reads), outputs + taps, weight, weights, list(sizes)
        )


class _Phases(NamedTuple):
    """Consecutive phases that read the same outputs, through consecutive taps."""

    together: int
    first_tap: int
    taps: int
    before: int


def _periods(slide: Slide) -> int:
    return -(-slide.length // slide.stride)


def _phases(slide: Slide) -> list[_Phases]:
    """The `stride` phases of an axis, in order, joined wherever one contraction serves several."""
    found: list[_Phases] = []
    for phase in range(slide.stride):
        offsets = [tap * slide.dilation - slide.before - phase for tap in range(slide.taps)]
        met = [tap for tap, offset in enumerate(offsets) if offset % slide.stride == 0]
        this = _Phases(1, 0, 0, 0)
        if met:
            this = _Phases(1, met[0], len(met), offsets[met[-1]] // slide.stride)
        last = found[-1] if found else None
        if (
            last
            and (last.taps, last.before) == (this.taps, this.before)
            and (not met or this.first_tap == last.first_tap + last.together)
        ):
            found[-1] = last._replace(together=last.together + 1)
        else:
            found.append(this)
    return found
