"""`zyxc db`: looking at tuning records, and moving them between caches."""

import collections
import contextlib
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from zyxc import settings
from zyxc.autotune_db import Device, Kernel, Record, Search, Store, Trial, exchange
from zyxc.backends import cache
from zyxc.backends.devices import backend_for, devices_of
from zyxc.cli import display
from zyxc.errors import BackendError, FormatError
from zyxc.tune.records.history import point
from zyxc.tune.records.speedups import summarize

app = Typer(no_args_is_help=True, help="List, export, merge and prune tuning records.")

_DAY = 24 * 60 * 60


@app.command("list")
def list_(
    limit: Annotated[int, Option(min=0, help="Kernels to show for a device; 0 for all.")] = 40,
) -> None:
    """Show each device's kernels, the slowest first."""
    with _store() as store:
        records = store.everything()
    console, here = display.open_console(), _own_fingerprints(records).values()
    console.print(f"{store.path}: {_counted(records)}")
    devices: dict[Device, list[Record]] = collections.defaultdict(list)
    for record in records:
        devices[record.device].append(record)
    for device, own in devices.items():
        use = "this machine" if device.fingerprint in here else "seeds only"
        title = f"{device.backend}: {device.description} [{device.fingerprint[:8]}, {use}]"
        console.print(f"\n{display.printable(title)}: {_counted(own)}", style="bold")
        summaries = [(summarize(trials), kernel) for kernel, trials in _by_kernel(own).items()]
        summaries.sort(key=lambda pair: pair[0].seconds or math.inf, reverse=True)
        rows = []
        for each, kernel in summaries[: limit or None]:
            best = display.duration(each.seconds) if each.seconds else "none"
            gain = f"{each.speedup:.2f}x"
            rows.append((kernel.description, each.trials, each.rejected, best, gain))
        display.show_table(console, ("kernel", "trials", "rejected", "best", "gain"), rows)
        if len(rows) < len(summaries):
            console.print(f"{len(summaries) - len(rows)} more; --limit 0 shows them all")


@app.command()
def export(file: Annotated[Path, Argument(help="The JSON Lines file to write.")]) -> None:
    """Write every record to a file that `merge` reads."""
    with _store() as store:
        if file.exists() and store.path.exists() and file.samefile(store.path):
            raise FormatError(f"{file} is the tuning database itself; export to another file")
        records = store.everything()
    exchange.write(file, records)
    if file.is_file():  # Otherwise the records may have gone to standard output.
        display.open_console().print(f"Exported {_counted(records)} to {file}")


@app.command()
def merge(files: Annotated[list[Path], Argument(help="Files that `export` wrote.")]) -> None:
    """Add the records of some files: all of them or, if a line is bad, none."""
    try:
        records = [record for file in files for record in exchange.read(file)]
    except FormatError as error:
        raise FormatError(f"{error}; nothing was merged") from None
    with _store() as store:
        added = store.merge(records)
    console, here = display.open_console(), _own_fingerprints(records).values()
    console.print(f"Read {_counted(records)}: {added:,} new, {len(records) - added:,} known")
    if others := [record for record in records if record.device.fingerprint not in here]:
        console.print(
            f"From another chip, thread count or compiler, and so only seeds: {_counted(others)}"
        )


@app.command()
def prune(
    older_than: Annotated[
        float | None,
        Option(min=0, metavar="DAYS", help="Also the kernels and searches with no newer record."),
    ] = None,
    other_devices: Annotated[
        bool, Option("--other-devices", help="Also those of other machines' devices.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove trials that were made again with newer code, and files beyond the cache's limit."""
    given = settings.current()
    since = -math.inf if older_than is None else time.time() - older_than * _DAY
    with _store() as store:
        records = store.everything()
        # A kernel's trials go together, since its times are relative to each other.
        latest = {_subject(record): record.finished for record in records}
        going = _superseded(records) | (_from_elsewhere(records) if other_devices else set())
        unwanted = [
            record
            for record in records
            if record.identity in going or latest[_subject(record)] < since
        ]
        surplus = cache.eviction_victims(given.cache, given.cache_limit)
        if not dry_run:
            store.remove(unwanted)
            cache.evict(surplus)
    freed = sum(entry.nbytes for entry in surplus) / 2**20
    display.open_console().print(
        f"{'Would remove' if dry_run else 'Removed'} {_counted(unwanted)}, and {freed:,.1f} MiB of "
        f"binaries and plans; {len(records) - len(unwanted):,} records stay"
    )


def _store() -> contextlib.closing[Store]:
    return contextlib.closing(Store(settings.current().cache))


def _own_fingerprints(records: Iterable[Record]) -> dict[str, str | None]:
    """By device, for the backends that the records name. None for one that does not work."""
    found: dict[str, str | None] = {}
    for name in sorted({record.device.backend for record in records}):
        for device in devices_of(name):
            try:
                if backend := backend_for(device, settings.current()):
                    found[device] = backend.fingerprint
            except BackendError:
                found[device] = None
    return found


def _from_elsewhere(records: list[Record]) -> set[str]:
    """The identities of the records that are sure to be of no device here."""
    own = _own_fingerprints(records)
    if broken := [device for device, fingerprint in own.items() if fingerprint is None]:
        raise BackendError(
            "--other-devices cannot tell this machine's records from the others, since "
            f"{', '.join(broken)} runs no kernels now; `zyxc doctor` shows why"
        )
    return {each.identity for each in records if each.device.fingerprint not in own.values()}


def _by_kernel(records: Iterable[Record]) -> dict[Kernel, list[Trial]]:
    kernels = collections.defaultdict(list)
    for record in records:
        if isinstance(record, Trial):
            kernels[record.kernel].append(record)
    return kernels


def _subject(record: Record) -> tuple[str, str]:
    key = record.program if isinstance(record, Search) else record.kernel.key
    return key, record.device.fingerprint


def _superseded(records: list[Record]) -> set[str]:
    """The identities of the trials whose schedule was last tried with other code."""
    trials = [(t, (_subject(t), point(t.schedule))) for t in records if isinstance(t, Trial)]
    latest = {job: trial.code for trial, job in trials if trial.code}
    return {trial.identity for trial, job in trials if trial.code != latest.get(job, "")}


def _counted(records: list[Record]) -> str:
    searches = sum(isinstance(record, Search) for record in records)
    trials = len(records) - searches
    return f"{trials:,} trial{'s' * (trials != 1)} and {searches:,} search{'es' * (searches != 1)}"
