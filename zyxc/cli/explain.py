"""`zyxc explain`: why the plans of a script or a saved tape are what they are."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from zyxc.cli import display
from zyxc.cli.checks import Math
from zyxc.cli.feeds import Dimensions, Feeds, Inputs
from zyxc.cli.targets import Arguments, Budget, Limit, Target, freezes_of
from zyxc.errors import ZyxcError
from zyxc.files import saving
from zyxc.plan import Options
from zyxc.report.page import page
from zyxc.report.plan_report import PlanReport
from zyxc.report.text import text
from zyxc.tensor.tracing.source_lines import noting_every_tape


def explain(
    target: Target,
    arguments: Arguments = None,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", dir_okay=False, help="Write one self-contained page instead."),
    ] = None,
    tune: Annotated[float | None, Budget(help="Time to search for each plan.")] = None,
    math: Math = None,
    limit: Limit = None,
    inputs: Inputs = None,
    dimensions: Dimensions = None,
) -> None:
    """Show each plan of a script, a saved tape or an ONNX model, and how it was chosen."""
    if tune is not None:
        tune = Options.resolve(tune=tune).tune
    if html and display.speaks_for_job():
        # The script may run for long, and may change the working folder.
        html = _checked(html.resolve(), target)
    feeds = Feeds(inputs, dimensions)
    with noting_every_tape():
        freezes = freezes_of(
            target, arguments or (), tune=tune, math=math, limit=limit, feeds=feeds
        )
    if not display.speaks_for_job():
        return
    plans = [PlanReport(each.program, each.options, each.plan, each.place) for each in freezes]
    if html is None:
        print("\n\n".join(map(text, plans)))
        return
    contents = page(plans)
    with saving(html) as temporary:
        temporary.write_text(contents, encoding="utf-8")
    if html.is_file():  # Otherwise the page may have gone to standard output.
        display.open_console().print(f"Wrote {html}")


def _checked(html: Path, target: Path) -> Path:
    if html.exists() and target.exists() and html.samefile(target):
        raise ZyxcError(f"--html would overwrite the target, {target}; name another file")
    if not html.exists() and not (html.parent.is_dir() and os.access(html.parent, os.W_OK)):
        raise ZyxcError(f"--html names a file in {html.parent}, which is no folder to write in")
    return html
