"""`zyxc tune`: a long search ahead of time, for every freeze that a target makes."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import BadParameter, Exit, Option

from zyxc.autotune_db import Store
from zyxc.backends.devices import backend_for
from zyxc.cli import display, farm
from zyxc.cli.checks import Math, positive
from zyxc.cli.feeds import Dimensions, Feeds, Inputs
from zyxc.cli.targets import Arguments, Freeze, Limit, Target, freezes_of
from zyxc.errors import BackendError
from zyxc.plan import Plan, plan_for
from zyxc.tune.farm.coordinator import working_with
from zyxc.tune.progress import Progress, listening
from zyxc.tune.records.speedups import summarize

_EVEN_SHARE = 0.2  # of the budget is split evenly, so that a quick plan still gets its times
_INTERRUPTED = 130


def tune(
    target: Target,
    arguments: Arguments = None,
    budget: Annotated[
        float, Option(metavar="SECONDS", callback=positive, help="Time for all the freezes.")
    ] = 60,
    math: Math = None,
    limit: Limit = None,
    inputs: Inputs = None,
    dimensions: Dimensions = None,
    storage: farm.Storage = None,
    study: farm.StudyName = None,
    wait: farm.Wait = None,
    timeout: farm.Timeout = farm.DEFAULT_TIMEOUT,
) -> None:
    """Search for faster plans, carrying on from the trials on record."""
    if (storage is None) != (study is None):
        raise BadParameter("--storage and --study go together.")
    console, feeds = display.open_console(), Feeds(inputs, dimensions)
    console.quiet = not display.speaks_for_job()

    def find() -> list[Freeze]:
        found = freezes_of(target, arguments or (), tune=0, math=math, limit=limit, feeds=feeds)
        return _tunable(console, target, found)

    try:
        if storage is None or study is None:
            _tune_all(console, find(), budget)
            return
        with farm.joined(console, storage, study, timeout) as member:
            freezes = find()
            for freeze in freezes:  # The script may have chosen a cache of its own.
                member.keep_records_in(freeze.options.settings.cache)
            member.exchange()
            with working_with(member):
                _tune_all(console, freezes, budget)
            farm.conclude(console, member, freezes, wait)
    except KeyboardInterrupt:
        console.print("Interrupted. Every finished trial is kept, and the same command resumes.")
        raise Exit(_INTERRUPTED) from None


def _tunable(console: Console, target: Path, found: list[Freeze]) -> list[Freeze]:
    tunable = [freeze for freeze in found if freeze.plan.device != "reference"]
    # The quickest go first, so that what they leave of their time passes to those that need it.
    tunable.sort(key=lambda freeze: freeze.plan.seconds)
    if not tunable:
        raise BackendError(
            f"{target} runs on the reference backend, which has no kernels to tune; "
            "`zyxc doctor` shows the others"
        )
    if len(tunable) < len(found):
        console.print(f"Left out: {len(found) - len(tunable)} on the reference backend")
    return tunable


def _tune_all(console: Console, freezes: Sequence[Freeze], budget: float) -> None:
    waiting, left, deadline = list(freezes), budget, time.monotonic() + budget
    while waiting and left > 0:
        seconds = left * _share_of_first([freeze.plan.seconds for freeze in waiting])
        _tune_one(console, waiting.pop(0), seconds)
        left = deadline - time.monotonic()
    if waiting:
        console.print(f"No time was left for {', '.join(freeze.place for freeze in waiting)}")


def _share_of_first(seconds: list[float]) -> float:
    even = 1 / len(seconds)
    own = seconds[0] / sum(seconds) if sum(seconds) else even
    return _EVEN_SHARE * even + (1 - _EVEN_SHARE) * own


def _tune_one(console: Console, freeze: Freeze, seconds: float) -> None:
    console.print(f"{freeze.place}: tuning for up to {seconds:.1f} s", style="bold")
    console.print(f"Before. {display.plan_summary(freeze.plan)}")
    began, options = time.time(), dataclasses.replace(freeze.options, tune=seconds, is_offline=True)
    with freeze.rules.restored(), display.search_progress(console), _gains_shown(console):
        plan = plan_for(freeze.program, options)
    _show_kernels(console, freeze, plan, began)
    console.print(f"After {plan.trials} trials. {display.plan_summary(plan)}")


@contextlib.contextmanager
def _gains_shown(console: Console) -> Iterator[None]:
    shown = 0

    def show(progress: Progress) -> None:
        nonlocal shown
        for kernel, before, after in progress.gains[shown:]:
            console.print(f"  {before / after:.2f}x to {display.duration(after)}: {kernel}")
        shown = len(progress.gains)

    with listening(show):
        yield


def _show_kernels(console: Console, freeze: Freeze, plan: Plan, began: float) -> None:
    """The kernels that each replay runs, those that take most of its time first."""
    if not plan.records:  # It spans devices.
        return
    backend = backend_for(plan.device, freeze.options.settings)
    assert backend
    uses = [(key, use) for key, use in plan.records["kernels"].items() if use["runs"]]
    uses.sort(key=lambda pair: pair[1]["runs"] * (pair[1]["seconds"] or 0), reverse=True)
    rows = []
    with contextlib.closing(Store(freeze.options.settings.cache)) as store:
        for key, use in uses:
            trials = store.trials(key, backend.fingerprint)
            now = summarize(trials)
            then = summarize(trial for trial in trials if trial.finished < began)
            seconds = display.duration(use["seconds"]) if use["seconds"] else "modelled"
            counts = f"{then.trials}+{now.trials - then.trials}"
            gains = f"{now.speedup / then.speedup:.2f}x", f"{now.speedup:.2f}x"
            rows.append((use["name"], use["runs"], seconds, counts, *gains))
    headings = "kernel", "runs", "time", "trials", "gain now", "gain in all"
    display.show_table(console, headings, rows)
