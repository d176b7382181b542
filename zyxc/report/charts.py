"""The geometry of the page's charts. The templates draw it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from zyxc.autotune_db import Trial
from zyxc.plan.explain.explanation import ArenaBuffer
from zyxc.report.plan_report import KernelGroup, PlanReport
from zyxc.report.units import decimal, duration, size

_LEFT, _RIGHT, _TOP, _BOTTOM = 86, 14, 12, 40
_WIDE, _NARROW = 786, 470
_TICKS = 5


class Axis(NamedTuple):
    low: float
    high: float
    is_logarithmic: bool
    ticks: list[tuple[float, str]]

    @classmethod
    def logarithmic(cls, values: Sequence[float], label: Callable[[float], str]) -> Axis:
        low, high = min(values) / 1.3, max(values) * 1.3
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for digits in ((1,), (1, 2, 5), (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)):
            marks = [at for p in powers for digit in digits if low <= (at := digit * 10**p) <= high]
            if len(marks) >= 3:
                break
        return cls(low, high, True, [(at, label(at)) for at in marks])

    @classmethod
    def counting(cls, count: int) -> Axis:
        steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        step = next(step for step in steps if count <= 2 * _TICKS * step)
        return cls(0.5, count + 0.5, False, [(n, str(n)) for n in range(step, count + 1, step)])

    def fraction(self, value: float) -> float:
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


class Frame(NamedTuple):
    """A chart's two axes and its size in pixels."""

    x_axis: Axis
    y_axis: Axis
    width: int
    height: int

    def x(self, value: float) -> float:
        return round(_LEFT + self.x_axis.fraction(value) * (self.width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(_TOP + (1 - self.y_axis.fraction(value)) * (self.height - _TOP - _BOTTOM), 1)

    def points(self, pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in pairs)

    def stairs(self, levels: Iterable[tuple[int, float]]) -> str:
        return self.points((at + side, level) for at, level in levels for side in (-0.5, 0.5))


class Roofline(NamedTuple):
    frame: Frame
    roofs: list[tuple[str, str]]  # points, and a label
    dots: list[tuple[KernelGroup, float, float, float]]  # with x, y and a radius


def roofline(report: PlanReport) -> Roofline | None:
    """None if no kernel does arithmetic on floats."""
    groups = [group for group in report.by_code if group.seconds and group.kernels[0].info.flop]
    if not groups:
        return None
    firsts = [group.kernels[0] for group in groups]
    intensities = [kernel.info.flop / max(kernel.info.nbytes, 1) for kernel in firsts]
    rates = [kernel.info.flop / kernel.seconds for kernel in firsts]
    peak, bandwidths = report.ceilings
    ends = {at: bandwidths[at] for at in (min(bandwidths), max(bandwidths))}
    ridges = [factor * peak / bandwidth for bandwidth in ends.values() for factor in (0.5, 2)]
    x_axis = Axis.logarithmic([*intensities, *ridges], lambda value: f"{value:g}")
    floor = x_axis.low * min(ends.values())
    y_axis = Axis.logarithmic([*rates, peak * 1.3, floor], lambda rate: decimal(rate, "FLOP/s"))
    frame = Frame(x_axis, y_axis, _WIDE, 340)
    roofs = []
    for footprint, rate in ends.items():
        corners = [(x_axis.low, x_axis.low * rate), (peak / rate, peak), (x_axis.high, peak)]
        roofs.append((frame.points(corners), f"{decimal(rate, 'B/s')} within {size(footprint)}"))
    dots = [
        (group, frame.x(x), frame.y(y), round(3 + 14 * math.sqrt(report.share(group.seconds)), 1))
        for group, x, y in zip(groups, intensities, rates, strict=True)
    ]
    return Roofline(frame, roofs, dots)


class Curve(NamedTuple):
    frame: Frame
    trials: list[tuple[Trial, float, float]]  # with x and y; a rejected one lies along the top
    best: str  # points
    first_seconds: float
    best_seconds: float


def tuning_curve(trials: Sequence[Trial]) -> Curve | None:
    """None unless two or more trials have a time."""
    times = [trial.seconds for trial in trials if trial.seconds]
    if len(times) < 2:
        return None
    frame = Frame(Axis.counting(len(trials)), Axis.logarithmic(times, duration), _NARROW, 180)
    lows = itertools.accumulate((trial.seconds or math.inf for trial in trials), min)
    dots = [
        (trial, frame.x(number), frame.y(trial.seconds or frame.y_axis.high))
        for number, trial in enumerate(trials, 1)
    ]
    best = frame.stairs((number, low) for number, low in enumerate(lows, 1) if low < math.inf)
    return Curve(frame, dots, best, times[0], min(times))


class Timeline(NamedTuple):
    frame: Frame
    blocks: list[tuple[ArenaBuffer, float, float, float, float]]  # with x, y, width and height
    live: str  # points
    arena_bytes: int
    peak_live_bytes: int
    peak_kernel: int  # the kernel during which that many are live


def timeline(blocks: Sequence[ArenaBuffer]) -> Timeline | None:
    """None if nothing is kept between kernels."""
    top = max((block.offset + block.nbytes for block in blocks), default=0)
    if not top:
        return None
    changes = [0] * (max(block.last for block in blocks) + 2)
    for block in blocks:
        changes[block.first] += block.nbytes
        changes[block.last + 1] -= block.nbytes
    live = list(itertools.accumulate(changes[:-1]))
    step = 1 << (top // _TICKS).bit_length()
    y_axis = Axis(0, top * 1.04, False, [(at, size(at)) for at in range(0, top + 1, step)])
    frame = Frame(Axis.counting(len(live)), y_axis, _WIDE, 260)

    def placed(block: ArenaBuffer) -> tuple[ArenaBuffer, float, float, float, float]:
        x, y = frame.x(block.first + 0.5), frame.y(block.offset + block.nbytes)
        width, height = frame.x(block.last + 1.5) - x, frame.y(block.offset) - y
        return block, x, y, round(width, 1), round(height, 1)

    visible = [each for each in map(placed, blocks) if each[-1]]
    peak_kernel = live.index(max(live)) + 1
    return Timeline(frame, visible, frame.stairs(enumerate(live, 1)), top, max(live), peak_kernel)
