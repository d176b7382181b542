"""`zyxc doctor`: what this machine offers, what is wrong with it, and how to put that right."""

import json
from typing import Annotated

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from zyxc.cli import display
from zyxc.cli.doctor.checkup import Checkup, examine
from zyxc.errors import ZyxcError
from zyxc.report.units import size

_Row = tuple[str, str | Text]


def doctor(
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the compilers, the devices, the settings and the cache."""
    checkup = examine()
    if as_json:
        print(json.dumps(checkup, indent=2))
    else:
        _show(display.open_console(), checkup)
    if problems := checkup["problems"]:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise ZyxcError(problems[0] + more)


def _show(console: Console, checkup: Checkup) -> None:
    def section(title: str, rows: list[_Row]) -> None:
        table = Table.grid(
            Column(min_width=10, no_wrap=True), Column(overflow="fold"), padding=(0, 2)
        )
        for row in rows:
            table.add_row(*row)
        console.print(f"\n{title}", style="bold")
        console.print(Padding(table, (0, 2), expand=False), soft_wrap=False)

    console.print(f"zyxc {checkup['zyxc']}, Python {checkup['python']}, {checkup['system']}")
    cpu = checkup["cpu"]
    caches = f"L1 {size(cpu['level1_bytes'])}, L2 {size(cpu['level2_bytes'])}"
    features = " ".join(cpu["features"]) or "unknown without a compiler"
    section("CPU", [("model", cpu["model"]), ("features", features), ("caches", caches)])

    compilers: list[_Row] = []
    for compiler in checkup["compilers"]:
        version = f"{compiler['version']}{', in use' if compiler['used'] else ''}"
        compilers.append((compiler["command"], _verdict(compiler["problem"], version)))
    section("Compilers", compilers or [("none", "")])

    backends: list[_Row] = []
    for backend in checkup["backends"]:
        ran = f"a small kernel gave right values on {', '.join(backend['devices'])}"
        name = backend["name"] + " (default)" * backend["default"]
        backends.append((name, _verdict(backend["problem"], ran)))
        if backend["fix"]:
            backends.append(("", f"Fix: {backend['fix']}"))
    backends += [(name, f"not available: {why}") for name, why in checkup["unavailable"].items()]
    section("Backends", backends)

    if settings := checkup["settings"]:
        rows: list[_Row] = [
            (name, f"{'not set' if each['value'] is None else each['value']} ({each['origin']})")
            for name, each in settings.items()
        ]
        exists = "" if checkup["config_file_exists"] else " (absent)"
        section("Settings", [*rows, ("file", checkup["config_file"] + exists)])
    if cache := checkup["cache"]:
        access = "can be written" if cache["writable"] else "read-only"
        contents = ", ".join(f"{name} {size(nbytes)}" for name, nbytes in cache["bytes"].items())
        folder = f"{cache['folder']} ({access}, {size(cache['free_bytes'])} free)"
        section("Cache", [("folder", folder), ("holds", contents or "nothing")])

    console.print()
    for warning in checkup["warnings"]:
        console.print(Text.assemble(("Warning: ", "yellow"), warning))
    for problem in checkup["problems"]:
        console.print(Text.assemble(("Problem: ", "red"), problem))
    if not checkup["problems"]:
        console.print("No problems found.", style="bold green")


def _verdict(problem: str | None, otherwise: str) -> Text:
    if problem:
        return Text.assemble(("failed: ", "red"), problem)
    return Text.assemble(("ok: ", "green"), otherwise)
