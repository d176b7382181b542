"""`zyxc export`: a frozen step of a target, as C that runs without Python."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

import zyxc
from zyxc import settings
from zyxc.backends.c.toolchain import find_toolchain
from zyxc.cli import display
from zyxc.cli.checks import Math
from zyxc.cli.feeds import Dimensions, Feeds, Inputs
from zyxc.cli.targets import Arguments, Budget, Freeze, Limit, Target, freezes_of, is_onnx
from zyxc.errors import ZyxcError
from zyxc.export.folder import Destination
from zyxc.export.planning import standalone
from zyxc.export.writing import write
from zyxc.graph.node import type_text
from zyxc.graph.program import Program
from zyxc.plan import Options
from zyxc.tensor.tracing.freeze_hooks import Request, noting_requests
from zyxc.tensor.tracing.trace import Trace


def export(
    target: Target,
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Made if need be.")],
    arguments: Arguments = None,
    name: Annotated[str, Option(help="Starts the name of each file and function.")] = "model",
    step: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Which frozen step to export.", show_default="the last"),
    ] = None,
    tune: Annotated[float | None, Budget(help="Time to search for it.")] = None,
    math: Math = None,
    disable: Annotated[
        list[str] | None, Option(metavar="NAME", help="A rule or pattern to leave out.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the files of that name.")] = False,
    limit: Limit = None,
    inputs: Inputs = None,
    dimensions: Dimensions = None,
) -> None:
    """Write a CPU plan as C source, a header and a weights file that build with cc alone."""
    # The script may run for long, and may change the working folder.
    destination = Destination(folder, name, replaces=force)
    if any(path.exists() and path.samefile(target) for path in destination.present()):
        raise ZyxcError(f"the export would overwrite the target, {target}; choose another --name")
    find_toolchain(settings.current().cc)
    if tune is not None:
        tune = Options.resolve(tune=tune).tune

    budget, feeds = None if tune is None else 0, Feeds(inputs, dimensions)
    with noting_requests() as requests:
        freezes = freezes_of(
            target, arguments or (), tune=budget, math=math, limit=limit, feeds=feeds
        )
    steps = _steps(requests, freezes, math)
    if not steps:
        raise ZyxcError(f"{target} only realizes tapes; export needs Tape.freeze or @zyxc.jit")
    if (step := step or len(steps)) > len(steps):
        raise ZyxcError(f"there is no step {step}: {target} froze {_listed(steps)}")
    trace, freeze = steps[step - 1]
    labels = _port_names(target, trace) if is_onnx(target) else []

    options = dataclasses.replace(
        freeze.options,
        tune=freeze.options.tune if tune is None else tune,
        disable=freeze.options.disable.union(disable or ()),
    )
    console = display.open_console()
    with freeze.rules.restored(), display.search_progress(console):
        is_settled = tune is None and not disable
        found = standalone(freeze.program, options, freeze.plan if is_settled else None)
    model = write(destination, freeze.place, labels, trace, found, options.settings)

    title = f"Exported {freeze.place}: {_signature(trace, found.program)}"
    console.print(display.printable(title), style="bold")
    if len(steps) > 1:
        console.print(f"That is step {step} of {_listed(steps)}; --step N chooses.")
    for note in (*found.notes, *_notes_on(trace)):
        console.print(note)
    console.print(display.plan_summary(found.plan))
    console.print(f"Needs {model.processor.description}")
    files = ", ".join(path.name for path in destination.present())
    console.print(f"Wrote {files} in {destination.folder}")
    console.print("Build there with: cc *.c -lm -pthread")


def _steps(
    requests: list[Request], freezes: list[Freeze], math: str | None
) -> list[tuple[Trace, Freeze]]:
    """Each frozen tape with its plan. Tapes that differ only in their tensors share one."""

    def key(program: Program, options: Options) -> object:
        return program, options.device, options.disable, math or options.math

    planned = {key(each.program, each.options): each for each in freezes}
    return [
        (trace, freeze)
        for trace, options in requests
        if (freeze := planned.get(key(trace.program(), options)))
    ]


def _port_names(target: Path, trace: Trace) -> list[str]:
    """Those of an ONNX model's inputs and outputs, which must each be an array of the step."""
    model = zyxc.onnx.load(target)
    if (len(model.inputs), len(model.outputs)) != (trace.input_count, trace.output_count):
        raise ZyxcError(
            f"{target} has {len(model.inputs)} inputs and {len(model.outputs)} outputs, but its "
            f"plan is {_signature(trace, trace.program())}. To export it, each must be one "
            "distinct tensor, and an input whose values decide a shape must become an initializer"
        )
    return [port.name for port in (*model.inputs, *model.outputs)]


def _listed(steps: list[tuple[Trace, Freeze]]) -> str:
    places = (f"{at}: {display.printable(freeze.place)}" for at, (_, freeze) in enumerate(steps, 1))
    return f"{len(steps)} ({', '.join(places)})"


def _signature(trace: Trace, program: Program) -> str:
    results = [program.instructions[at] for at in program.outputs]
    inputs, outputs = (
        ", ".join(type_text(step.shape, step.dtype) for step in steps)
        for steps in (program.inputs[: trace.input_count], results[: trace.output_count])
    )
    state = f", with {len(trace.state)} tensors of state" if trace.state else ""
    return f"({inputs}) -> ({outputs}){state}"


def _notes_on(trace: Trace) -> Iterator[str]:
    if trace.written:
        yield (
            "The step assigns inputs, or tensors that it made. "
            "C gets their new values only if they are among its outputs."
        )
    if trace.may_skip:
        yield "The last output is true when an overflow of F16 made the step skip its update."
