"""Parsing the storage server's URL. Only the database driver is ever given the password."""

import contextlib
import math
import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from zyxc.errors import SettingError
from zyxc.tune.farm.passwords import without_passwords

# The drivers that SQLAlchemy's URLs name are accepted, and psycopg is used all the same.
_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
# With an @ anywhere else, part of a password could be taken for the host or the database.
_UNAMBIGUOUS = re.compile(r"(?:[^@/?]*@)?[^@\0]*")
_PORTS = re.compile(r"[0-9,]*")
_SECRET_NAME = re.compile(r"password|secret|scram_.*_key")


class Address:
    """No message quotes the URL, since any part of a malformed one may be the password."""

    def __init__(self, url: str) -> None:
        parameters = _parameters_of(url.strip())
        if parameters is None:
            raise SettingError(
                "the storage URL must have the form postgresql://USER@HOST:PORT/DATABASE, with "
                "libpq's parameters after a ?; in a name or a password, write each of @ / ? & % "
                "and the space as %40 %2F %3F %26 %25 %20"
            )
        self._parameters = parameters
        self._secrets = [value for name, value in parameters.items() if _SECRET_NAME.search(name)]

    def connect(self, timeout: float) -> psycopg.Connection[Any]:
        defaults = {"connect_timeout": math.ceil(timeout), "application_name": "zyxc"}
        parameters: dict[str, Any] = defaults | self._parameters
        connection = psycopg.connect(**parameters)
        # Heartbeats are stored without a time zone, and a frozen worker must not keep its locks.
        connection.execute(
            "SELECT set_config('timezone', 'UTC', false), "
            "set_config('idle_in_transaction_session_timeout', %s, false)",
            [f"{math.ceil(timeout)}s"],
        )
        connection.commit()
        return connection

    def redacted(self, text: str) -> str:
        return without_passwords(text, self._secrets)


def _parameters_of(url: str) -> dict[str, str] | None:
    scheme = _SCHEME.match(url)
    if scheme and _UNAMBIGUOUS.fullmatch(rest := url[scheme.end() :]):
        with contextlib.suppress(psycopg.Error, ValueError):
            parsed = conninfo_to_dict(f"postgresql://{rest}")
            parameters = {name: str(value) for name, value in parsed.items()}
            return None if _misplaces_a_password(parameters) else parameters
    return None


def _misplaces_a_password(parameters: dict[str, str]) -> bool:
    """The driver and the server repeat these values in their messages and logs."""
    public = (value for name, value in parameters.items() if not _SECRET_NAME.search(name))
    return (
        ":" in parameters.get("user", "")
        or not _PORTS.fullmatch(parameters.get("port", ""))
        or any(without_passwords(value) != value for value in public)
    )
