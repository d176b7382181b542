"""The `zyxc` command. Each subcommand has a file of its own."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from zyxc.cli import db
from zyxc.cli.doctor import command as doctor_command
from zyxc.cli.explain import explain
from zyxc.cli.export import export
from zyxc.cli.run import run
from zyxc.cli.train import command as train_command
from zyxc.cli.tune import tune
from zyxc.errors import ZyxcError
from zyxc.tune.farm.passwords import without_passwords

# Typer does not export it, and keeps it in a different package from one release to the next.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train_command.train)
app.command()(doctor_command.doctor)
app.command()(explain)
app.command()(tune)
app.command()(run)
app.command()(export)
app.add_typer(db.app, name="db")


@app.callback()
def _describe() -> None:
    """A tensor compiler that plans whole training steps from measured kernels."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. A failure that the user can put right is one line, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a sign or a path's letter.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _report("warning", message)
        sys.exit(_status_of(sys.argv[1:] if arguments is None else list(arguments)))


def _status_of(arguments: list[str]) -> int:
    try:
        return app(arguments or ["--help"], prog_name="zyxc", standalone_mode=False) or 0
    except _UsageError as error:
        if not type(error).__name__.startswith("NoArgsIsHelp"):  # That one has shown the help.
            command = error.ctx.command_path if error.ctx else "zyxc"
            _report("error", f"{error.format_message()} (see `{command} --help`)")
        return 2
    except typer.Abort:
        _report("error", "aborted")
    except (ZyxcError, OSError) as error:
        _report("error", error)
    except MemoryError as error:
        _report("error", f"out of memory. {error}")
    return 1


def _report(kind: str, message: object) -> None:
    lines = (line.strip() for line in without_passwords(str(message)).splitlines())
    print(f"zyxc: {kind}: {' '.join(filter(None, lines))}", file=sys.stderr)
