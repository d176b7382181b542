"""The live view of `zyxc train --tui`."""

import math
import resource
import sys
import time
from collections.abc import Sequence

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from zyxc.report.units import size

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_SECONDS_BETWEEN_FRAMES = 0.1
_RECENT_STEPS = 50
_LABEL_WIDTH, _VALUE_WIDTH, _FRAME_WIDTH = 8, 7, 8


def sparkline(values: Sequence[float], width: int, bars: str = _BARS) -> str:
    """At most `width` bars, from the lowest mean of neighbouring values to the highest.

    >>> sparkline([0, 0, 1, 1, 7, 7], 3)
    '▁▂█'
    """
    if not values or width < 1:
        return ""
    means = [part.mean() for part in np.array_split(np.array(values), min(width, len(values)))]
    finite = list(filter(math.isfinite, means))
    low = min(finite, default=0)
    scale = (len(bars) - 1) / (max(finite, default=0) - low or 1)
    return "".join(
        bars[round((mean - low) * scale)] if math.isfinite(mean) else "!" for mean in means
    )


class Dashboard:
    """Redraws between steps, and from no thread of its own, which would take a kernel's core."""

    def __init__(
        self,
        console: Console,
        title: str,
        epochs: int,
        steps: int,
        batch_size: int,
        plan_bytes: int,
    ) -> None:
        """`steps` is the count in each epoch."""
        self.held_out_accuracy: float | None = None
        self._title = title
        self._epochs, self._steps, self._batch_size = epochs, steps, batch_size
        self._plan_bytes = plan_bytes
        self._losses: list[float] = []
        self._accuracies: list[float] = []
        self._began = self._drawn = time.perf_counter()
        self.live = Live(self, console=console, auto_refresh=False)  # shown inside its `with`

    def note_step(self, loss: float, accuracy: float) -> None:
        self._losses.append(loss)
        self._accuracies.append(accuracy)
        if time.perf_counter() - self._drawn > _SECONDS_BETWEEN_FRAMES:
            self.live.refresh()
            self._drawn = time.perf_counter()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        done, total = len(self._losses), self._epochs * self._steps
        width = max(1, options.max_width - _LABEL_WIDTH - _VALUE_WIDTH - _FRAME_WIDTH)
        bars = _ASCII_BARS if options.ascii_only else _BARS
        table = Table.grid(
            Column(style="bold", width=_LABEL_WIDTH, no_wrap=True),
            Column(width=width, no_wrap=True, overflow="crop"),
            Column(justify="right", width=_VALUE_WIDTH, no_wrap=True),
            padding=(0, 2),
        )
        # The curves grow with the progress bar, so all three share one axis.
        reached = math.ceil(width * done / total)
        for label, values, style, form in (
            ("loss", self._losses, "magenta", ".4f"),
            ("accuracy", self._accuracies, "green", ".1%"),
        ):
            recent = format(np.mean(values[-_RECENT_STEPS:]), form) if values else ""
            table.add_row(label, Text(sparkline(values, reached, bars), style), recent)
        bar = ProgressBar(total, done, width, complete_style="cyan", finished_style="cyan")
        table.add_row("progress", bar, f"{done / total:.0%}")
        table.add_row()
        epoch = max(1, math.ceil(done / self._steps))
        state = f"{epoch} of {self._epochs}, step {done:,} of {total:,}"
        if self.held_out_accuracy is not None:
            state += f", held-out accuracy {self.held_out_accuracy:.1%}"
        table.add_row("epoch", state)
        rate = done / (time.perf_counter() - self._began)
        left = f", {(total - done) / rate:.0f} s left" if 0 < done < total else ""
        table.add_row("speed", f"{rate * self._batch_size:,.0f} images/s{left}")
        table.add_row(
            "memory", f"plan {size(self._plan_bytes)}, process {size(_peak_bytes())} at most"
        )
        yield Panel(table, title=Text(self._title), title_align="left", border_style="dim")


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10
