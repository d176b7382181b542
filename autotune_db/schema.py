"""The versions of the format. Each is a script that upgrades the one before, and never changes."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from zyxc.errors import FormatError

APPLICATION_ID = int.from_bytes(b"zyxc")
MIGRATIONS = [Path(__file__).parent / f"version_{version}.sql" for version in (1, 2)]


def version_of(connection: sqlite3.Connection, path: Path) -> int:
    """The database's format, or 0 if it is empty. Raises FormatError for a newer one."""
    version, application, tables = connection.execute(
        "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if version > len(MIGRATIONS):
        raise FormatError(
            f"{path} is a tuning database of format {version}, but this zyxc reads formats up to "
            f"{len(MIGRATIONS)}; upgrade zyxc, or set ZYXC_CACHE to another folder"
        )
    if (version or tables) and (application != APPLICATION_ID or version < 1):
        raise sqlite3.DatabaseError("it is not a tuning database")
    return int(version)


def upgrade(connection: sqlite3.Connection, path: Path) -> None:
    """Bring the database to the newest format, inside the caller's transaction."""
    found = version_of(connection, path)
    is_old = 0 < found < len(MIGRATIONS)
    # A damaged file is to be set aside as it is.
    if is_old and connection.execute("PRAGMA quick_check").fetchone()[0] != "ok":
        raise sqlite3.DatabaseError("it fails SQLite's check")
    for version in range(found, len(MIGRATIONS)):
        for statement in _statements(MIGRATIONS[version]):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {version + 1}")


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
