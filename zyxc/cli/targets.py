"""What `tune` and `explain` work on: the freezes that a tape, a model or a script makes."""

import contextlib
import dataclasses
import functools
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

import zyxc
from zyxc.cli.feeds import Feeds
from zyxc.errors import ZyxcError
from zyxc.graph.program import Program
from zyxc.plan import Options, Plan
from zyxc.plan.hooks import Planner, intercepting
from zyxc.plan.patterns.snapshot import RegistrySnapshot

Target = Annotated[
    Path, Argument(metavar="TARGET", help="A saved tape, an ONNX file or a Python script.")
]
Arguments = Annotated[
    list[str] | None, Argument(metavar="[-- ARGUMENTS]", help="Passed on to the script.")
]
Limit = Annotated[
    int | None,
    Option("--freezes", min=1, metavar="N", help="Stop the script after this many freezes."),
]
Budget = functools.partial(Option, metavar="SECONDS", show_default="what the target asks for")

_PACKAGE = Path(zyxc.__file__).parent


class Freeze(NamedTuple):
    program: Program
    options: Options  # as the target gave them, but for `--math`
    plan: Plan  # that the target ran with
    place: str  # `train.py:31`, or the name of the saved tape
    rules: RegistrySnapshot  # that were in force; the script may have removed some since


class _Enough(BaseException):
    """Ends a script, past its `except Exception`."""


def freezes_of(
    target: Path,
    arguments: Sequence[str] = (),
    *,
    tune: float | None = None,
    math: str | None = None,
    limit: int | None = None,
    feeds: Feeds | None = None,
) -> list[Freeze]:
    """Load the file or run the script, and give its distinct freezes in order: one at least.

    `tune` replaces the target's own budgets while it runs, and `math` its modes. A script is
    ended after `limit` freezes, and what it prints goes to standard error. `feeds` are for an
    ONNX model.
    """
    is_model, feeds = is_onnx(target), feeds or Feeds()
    if any(feeds) and not is_model:
        raise ZyxcError(f"--input and --dim are for ONNX models, and {target} is none")
    found: dict[object, Freeze] = {}

    def collect(planner: Planner, program: Program, options: Options) -> Plan:
        options = dataclasses.replace(options, math=math or options.math)
        given = options if tune is None else dataclasses.replace(options, tune=tune)
        plan = planner(program, given)
        place = _place(traceback.extract_stack(), target)
        freeze = Freeze(program, options, plan, place, RegistrySnapshot.current())
        found.setdefault(
            (program, options.device, options.disable, options.math, options.memory), freeze
        )
        if len(found) == limit or is_model:  # A model need not run on stand-in inputs.
            raise _Enough
        return plan

    with intercepting(collect), contextlib.suppress(_Enough):
        if not is_model and _is_script(target):
            _run(target, arguments)
        elif arguments:
            raise ZyxcError(f"{target} is no script, so it takes no arguments; got {arguments[0]}")
        elif is_model:
            _call(target, feeds)
        else:
            zyxc.load(target)
    if not found:
        raise ZyxcError(
            f"{target} froze nothing; it must reach Tape.freeze, Tape.realize, zyxc.load or a "
            "function under @zyxc.jit"
        )
    return list(found.values())


def is_onnx(target: Path) -> bool:
    """A model opens with its IR version, and a saved tape with a length of under 4 GiB."""
    with target.open("rb") as file:
        start = file.read(8)
    return target.suffix.lower() == ".onnx" or (start.startswith(b"\x08") and any(start[4:]))


def _call(target: Path, feeds: Feeds) -> None:
    model = zyxc.onnx.load(target, dynamic=False)
    try:
        model.forward(**feeds.completed(model))
    except (IndexError, ValueError, ZeroDivisionError) as error:
        raise ZyxcError(f"{target}: {error}") from None
    except _Enough:
        if model._plans.is_whole:
            raise
    raise ZyxcError(f"{target} has no single plan, since values decide its shapes or branches")


def _is_script(target: Path) -> bool:
    """Source has no zero bytes, and the first bytes of a saved tape do."""
    with target.open("rb") as file:
        start = file.read(64)
    return target.suffix == ".py" or (bool(start) and b"\0" not in start)


def _run(script: Path, arguments: Sequence[str]) -> None:
    before, folder = (sys.argv, sys.orig_argv), str(script.resolve().parent)
    sys.argv = [str(script), *arguments]
    sys.orig_argv = [sys.executable, *sys.argv]  # zyxc's own arguments may hold a password.
    sys.path.insert(0, folder)  # It stays, since planning later may import the script's modules.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise ZyxcError(f"{script} exited with {ending.code!r}") from None
    except Exception as error:
        place = _place(traceback.extract_tb(error.__traceback__), script)
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        raise ZyxcError(f"{place} raised {summary}; `python {script}` shows more") from None
    finally:
        sys.argv, sys.orig_argv = before


def _place(stack: Sequence[traceback.FrameSummary], target: Path) -> str:
    """The innermost line of the stack that lies in the target's folder, but not in zyxc."""
    folder = target.resolve().parent
    names = [frame.filename for frame in stack]
    entered = names.index(str(target)) if str(target) in names else len(stack)
    for frame in reversed(stack[entered:]):
        path = Path(frame.filename).absolute()
        is_own = path.resolve().is_relative_to(folder) and not path.is_relative_to(_PACKAGE)
        if is_own and path.is_file():
            return f"{path.name}:{frame.lineno}"
    return target.name
