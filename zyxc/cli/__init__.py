"""The `zyxc` command. Each subcommand has a file of its own."""

import sys
import warnings
from collections.abc import Sequence

import typer

from zyxc.cli.train import train
from zyxc.errors import ZyxcError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train)


@app.callback()
def _describe() -> None:
    """A tensor compiler that plans whole training steps from measured kernels."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. A failure that the user can put right is one line, not a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _report("warning", message)
        try:
            app(arguments, prog_name="zyxc")
        except (ZyxcError, OSError, MemoryError) as error:
            _report("error", str(error) or "out of memory")
            sys.exit(1)


def _report(kind: str, message: object) -> None:
    print(f"zyxc: {kind}: {message}", file=sys.stderr)
