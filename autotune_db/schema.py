"""Schema versions and migrations. The first script creates the tables; later ones upgrade them."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from zyxc.errors import FormatError

APPLICATION_ID = int.from_bytes(b"zyxc")
MIGRATIONS = {version: Path(__file__).parent / f"version_{version}.sql" for version in (2, 3, 4)}


def version_of(connection: sqlite3.Connection, path: Path) -> int:
    """The database's format, or 0 if it is empty. Raises FormatError if it is not supported."""
    version, application, tables = connection.execute(
        "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if version > max(MIGRATIONS):
        raise FormatError(
            f"{path} is a tuning database of format {version}, but this zyxc reads formats up to "
            f"{max(MIGRATIONS)}; upgrade zyxc, or set ZYXC_CACHE to another folder"
        )
    if (version or tables) and (application != APPLICATION_ID or version < 1):
        raise sqlite3.DatabaseError("it is not a tuning database")
    if version == 1:
        raise FormatError(
            f"{path} is a tuning database of format 1; upgrade it by running `zyxc db list` with "
            "zyxc 0.1.0, or set ZYXC_CACHE to another folder"
        )
    return int(version)


def upgrade(connection: sqlite3.Connection, path: Path) -> None:
    """Bring the database to the newest format, inside the caller's transaction."""
    found = version_of(connection, path)
    is_old = 0 < found < max(MIGRATIONS)
    # A damaged file must be set aside unmodified.
    if is_old and connection.execute("PRAGMA quick_check").fetchone()[0] != "ok":
        raise sqlite3.DatabaseError("it fails SQLite's check")
    for version in (version for version in MIGRATIONS if version > found):
        for statement in _statements(MIGRATIONS[version]):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {version}")


def is_intact(connection: sqlite3.Connection, path: Path) -> bool:
    """Whether its tables, indices and triggers are those of a new database."""
    query = "SELECT sql FROM sqlite_master ORDER BY name"
    with contextlib.closing(sqlite3.connect(":memory:")) as fresh:
        upgrade(fresh, path)
        return fresh.execute(query).fetchall() == connection.execute(query).fetchall()


def _statements(script: Path) -> Iterator[str]:
    """One by one, because `executescript` would commit the transaction."""
    statement = ""
    for line in script.read_text(encoding="utf-8").splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
