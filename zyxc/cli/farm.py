"""What `zyxc tune --storage` adds to a search: joining a farm, and ending with its records."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import BadParameter, Option

from zyxc import settings
from zyxc.autotune_db import Search, Store
from zyxc.cli import display
from zyxc.cli.targets import Freeze
from zyxc.errors import BackendError
from zyxc.plan import Plan, plan_for
from zyxc.plan.devices import devices_for
from zyxc.tune.farm.passwords import without_passwords

if TYPE_CHECKING:
    from zyxc.tune.farm.member import Member

DEFAULT_TIMEOUT = 15
_LONGEST_NAME = 200


def _fit_name(name: str | None) -> str | None:
    if name is None:
        return None
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise BadParameter(f"a name has 1 to {_LONGEST_NAME} printable characters.")
    if without_passwords(name) != name:
        raise BadParameter("this looks like a URL with a password, which belongs to --storage.")
    return name


_Option = functools.partial(Option, rich_help_panel="Tuning on a farm")
Storage = Annotated[str | None, _Option(metavar="URL", help="The PostgreSQL database to meet in.")]
StudyName = Annotated[
    str | None,
    _Option(
        metavar="NAME", callback=_fit_name, help="Workers with the same name share their trials."
    ),
]
Wait = Annotated[
    int | None,
    _Option(min=0, metavar="SECONDS", help="Wait only this long for the other workers to finish."),
]
Timeout = Annotated[
    int,
    _Option(
        min=5,
        max=86400,
        metavar="SECONDS",
        help="The silence after which a worker or the server counts as gone.",
    ),
]


@contextlib.contextmanager
def joined(console: Console, url: str, study: str, timeout: float) -> Iterator[Member]:
    """With the study's records so far in the local database."""
    try:
        from zyxc.tune.farm.member import Member
    except ImportError as error:
        raise BackendError(
            f'--storage needs the PostgreSQL driver ({error}); run `pip install ".[farm]"` in '
            "zyxc's folder"
        ) from None
    with contextlib.closing(Member(url, study, timeout, console.print)) as member:
        member.keep_records_in(settings.current().cache)
        member.exchange()
        console.print(
            f"Joined the study {display.printable(study)}. Records: {member.received}; "
            f"other workers: {member.size - 1}"
        )
        yield member


def conclude(console: Console, member: Member, freezes: Sequence[Freeze], wait: int | None) -> None:
    """Exchange the last records, and store the plans that all of them lead to."""
    for freeze in freezes:
        member.publish(_searches_of(freeze))
    remaining = member.finish(math.inf if wait is None else wait)
    own = len(member.records) - member.received
    console.print(f"The study's records: {own} from here, {member.received} from the server")
    if remaining:
        console.print(f"Workers still tuning: {remaining}. A later run fetches their records.")
    for freeze in freezes:
        plan = _stored_plan(freeze, freeze.options.device)
        console.print(f"{freeze.place}, with those records. {display.plan_summary(plan)}")


def _searches_of(freeze: Freeze) -> Iterator[Search]:
    """All that are on record here for its program and devices, from earlier runs too."""
    for device in devices_for(freeze.program, freeze.options):
        records = _stored_plan(freeze, device).records
        assert records
        search = records["search"]
        with contextlib.closing(Store(freeze.options.settings.cache)) as store:
            yield from store.searches(search.program, search.device.fingerprint)


def _stored_plan(freeze: Freeze, device: str) -> Plan:
    with freeze.rules.restored():
        return plan_for(freeze.program, dataclasses.replace(freeze.options, device=device, tune=0))
