"""What the commands show: live and ruled on a terminal, plain lines anywhere else."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from zyxc.launcher import launch
from zyxc.plan import plan as plans
from zyxc.plan.plan import PublicPlan
from zyxc.stopwatch import without_status_line
from zyxc.tune.progress import Progress, listening

_PLAIN_WIDTH = 120
_SECONDS_BETWEEN_LINES = 2.0


def open_console() -> Console:
    """A console that prints text as it is given: a path may contain brackets or colons."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _PLAIN_WIDTH
    return console


def speaks_for_job() -> bool:
    """Of the processes that a launcher started, only the first shows what all have found."""
    return launch().rank == 0


def duration(seconds: float) -> str:
    return _in_ascii(plans.duration(seconds))


@contextlib.contextmanager
def search_progress(console: Console) -> Iterator[None]:
    """Show how the search of a freeze inside this block is going."""
    if console.is_terminal:
        spinner = "line" if console.options.ascii_only else "dots"
        with (
            console.status("Planning", spinner=spinner) as status,
            listening(lambda progress: status.update(_describe(progress))),
            without_status_line(),
        ):
            yield
        return
    stages: set[str] = set()
    printed_at = 0.0

    def print_line(progress: Progress) -> None:
        nonlocal printed_at
        if progress.stage not in stages or progress.elapsed >= printed_at + _SECONDS_BETWEEN_LINES:
            console.print(_describe(progress))
            stages.add(progress.stage)
            printed_at = progress.elapsed

    with listening(print_line), without_status_line():
        yield


def show_table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column of names, and columns of figures."""
    table = Table(
        Column(headings[0], overflow="fold"),
        *(Column(heading, justify="right", no_wrap=True) for heading in headings[1:]),
        box=box.SIMPLE_HEAD if console.is_terminal else None,
    )
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console.print(table, soft_wrap=False)


def printable(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would act on."""
    return _in_ascii(text).encode("unicode_escape").decode()


def plan_summary(plan: PublicPlan) -> str:
    summary = f"Plan: {duration(plan.seconds)} {plans.timing_source(plan.measured)}"
    if plan.greedy_seconds is not None:
        summary += f"; greedy plan: {duration(plan.greedy_seconds)}"
    return f"{summary}; {len(plan.kernels)} kernels, {plan.peak_bytes / 1024:,.0f} KiB"


def _in_ascii(text: str) -> str:
    return text.translate({ord("×"): "*", ord("…"): "...", ord("µ"): "u"})


def _describe(progress: Progress) -> str:
    text = (
        f"Tuning ({progress.stage}): {progress.trials} trials, "
        f"{progress.elapsed:.1f} of {progress.budget:.0f} s"
    )
    if 0 < progress.plan_seconds < math.inf:
        text += f", best plan {duration(progress.plan_seconds)}"
    return text
