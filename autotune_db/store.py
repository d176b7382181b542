"""The database file, which any number of processes may read and add to at once."""

import contextlib
import errno
import fcntl
import math
import os
import sqlite3
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from zyxc.autotune_db import rows, schema
from zyxc.autotune_db.records import Record, Residual, Search, Trial
from zyxc.errors import BackendError, ZyxcWarning
from zyxc.files import report_unusable_cache

T = TypeVar("T")

FILE_NAME = "tuning.sqlite"
_LOCK_SECONDS = 60.0
_ATTEMPTS = 3
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_OF_KERNEL = (
    f"{rows.TRIALS} WHERE kernel = ? AND device = ? AND coalesce(seconds, 0) < ? ORDER BY finished"
)
_FASTEST = f"{rows.FASTEST_TRIALS} WHERE family = ? AND seconds IS NOT NULL GROUP BY kernel, device"
_ORPHANS = (
    "DELETE FROM kernels WHERE key NOT IN (SELECT kernel FROM trials)",
    "DELETE FROM devices WHERE fingerprint NOT IN "
    "(SELECT device FROM trials UNION SELECT device FROM searches)",
)

# Records that could not be written, by identity. They last as long as this process.
_unsaved: dict[Path, dict[str, Record]] = {}
_unreadable: set[Path] = set()  # Asking again could mean waiting for a lock again.


class _NoAccess(Exception):
    """The file is not damaged, but cannot be used. The message says why."""


class Store:
    """The records in a cache folder, for one thread at a time. Only adding creates the file.

    It keeps SQLite's rollback journal, since a write-ahead log needs a folder that can be written
    even to read, and does not work on a network file system.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None  # of the file that was opened
        self._copied_because = "it is read-only"

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def trials(self, key: str, fingerprint: str, under: float = math.inf) -> list[Trial]:
        """One kernel's trials on one device, oldest first, except those of `under` s or more."""
        return self._select(rows.parse_trial, _OF_KERNEL, key, fingerprint, under) + [
            trial
            for trial in self._unsaved(Trial)
            if (trial.kernel.key, trial.device.fingerprint) == (key, fingerprint)
            and (trial.seconds or 0) < under
        ]

    def _unsaved(self, kind: type[T]) -> list[T]:
        kept = list(_unsaved.get(self.path, {}).values())
        return [record for record in kept if isinstance(record, kind)]

    def fastest(self, family: str) -> list[Trial]:
        """The fastest saved trial of each kernel of a family, on each device."""
        return self._select(rows.parse_trial, _FASTEST, family)

    def residuals(self, fingerprint: str, most: int) -> list[Residual]:
        """Of the latest saved trials on one device."""
        return self._select(rows.parse_residual, rows.RESIDUALS, fingerprint, most)

    def searches(self, program: str, fingerprint: str) -> list[Search]:
        """The finished searches of one program on one device, the most thorough first."""
        query = f"{rows.SEARCHES} WHERE program = ? AND device = ?"
        found = self._select(rows.parse_search, query, program, fingerprint) + [
            search
            for search in self._unsaved(Search)
            if (search.program, search.device.fingerprint) == (program, fingerprint)
        ]
        return sorted(found, key=lambda search: search.rank, reverse=True)

    def everything(self) -> list[Record]:
        """The saved trials and then the searches, in a deterministic order."""
        order = "ORDER BY finished, identity"
        # A search is saved after its trials, so reading searches first never misses their trials.
        with self._required("read"):
            searches = self._fetch(rows.parse_search, f"{rows.SEARCHES} {order}")
            return [*self._fetch(rows.parse_trial, f"{rows.TRIALS} {order}"), *searches]

    def add(self, records: Iterable[Record]) -> None:
        """Like `merge`, but if the file cannot be written the records last for this process."""
        records = list(records)
        if self.path not in _unsaved and self.path not in _unreadable:
            try:
                self._attempt(lambda: self._insert(records))
                return
            except _NoAccess as error:
                report_unusable_cache(self.path.parent, f"{FILE_NAME}: {error}")
        _unsaved.setdefault(self.path, {}).update({each.identity: each for each in records})

    def merge(self, records: Iterable[Record]) -> int:
        """Commit all of `records` or none, and count those that were not there already."""
        records = list(records)
        with self._required("write to"):
            return self._attempt(lambda: self._insert(records)) if records else 0

    def remove(self, records: Iterable[Record]) -> None:
        if identities := [(record.identity,) for record in records]:
            with self._required("write to"):
                self._attempt(lambda: self._delete(identities))

    @contextlib.contextmanager
    def _required(self, use: str) -> Iterator[None]:
        """Turn `_NoAccess` into BackendError, for work that cannot do without the file."""
        try:
            yield
        except _NoAccess as error:
            raise BackendError(
                f"cannot {use} {self.path} ({error}); set ZYXC_CACHE to a folder that can be "
                "written, on a local disk with free space. The records saved so far are intact"
            ) from None

    def _select(self, parse: Callable[[Any], T | None], query: str, *values: object) -> list[T]:
        try:
            return [] if self.path in _unreadable else self._fetch(parse, query, *values)
        except _NoAccess as error:
            _unreadable.add(self.path)
            report_unusable_cache(self.path.parent, f"{FILE_NAME}: {error}")
            return []

    def _fetch(self, parse: Callable[[Any], T | None], query: str, *values: object) -> list[T]:
        def fetch() -> list[Any]:
            if not (self._connection or os.path.exists(self.path)):
                return []
            return self._connect().execute(query, values).fetchall()

        return [record for row in self._attempt(fetch) if (record := parse(row))]

    def _insert(self, records: list[Record]) -> int:
        added = 0
        with self._transaction() as connection:
            for record in records:
                for table, row in rows.rows_of(record).items():
                    marks = ", ".join("?" * len(row))
                    cursor = connection.execute(
                        f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT DO NOTHING", row
                    )
                added += cursor.rowcount
        return added

    def _delete(self, identities: list[tuple[str]]) -> None:
        with self._transaction() as connection:
            for table in ("trials", "searches"):
                connection.executemany(f"DELETE FROM {table} WHERE identity = ?", identities)
            for statement in _ORPHANS:
                connection.execute(statement)
        with contextlib.suppress(sqlite3.OperationalError):  # It needs room for a second copy.
            connection.execute("VACUUM")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if not self._connection:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                self.path.touch(mode=0o600, exist_ok=False)
        with self._connect() as connection:
            if connection.execute("PRAGMA query_only").fetchone()[0]:
                raise _NoAccess(self._copied_because)
            connection.execute("BEGIN IMMEDIATE")
            schema.version_of(connection, self.path)
            try:
                yield connection
            except sqlite3.IntegrityError:
                if schema.is_intact(connection, self.path):
                    raise
                raise sqlite3.DatabaseError("its tables have been changed") from None

    def _connect(self) -> sqlite3.Connection:
        if self._connection:
            return self._connection
        self._inode = self.path.stat().st_ino
        _require_locks(self.path.parent)
        self._connection = connection = _open(f"{self.path.absolute().as_uri()}?mode=rw")
        if schema.version_of(connection, self.path) < max(schema.MIGRATIONS):
            try:
                self._upgrade(connection)
            except sqlite3.OperationalError as error:
                if _code(error) in (*_DAMAGE, sqlite3.SQLITE_BUSY) or self._has_moved():
                    raise
                self._copied_because = str(error)
                # An older format that cannot be written is read through an upgraded copy.
                with contextlib.closing(connection):
                    self._connection = _open(":memory:")
                    connection.backup(self._connection)
                self._upgrade(self._connection)
                self._connection.execute("PRAGMA query_only = 1")
        return self._connection

    def _upgrade(self, connection: sqlite3.Connection) -> None:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            schema.upgrade(connection, self.path)

    def _attempt(self, action: Callable[[], T], attempts: int = _ATTEMPTS) -> T:
        """Run `action()`, and retry if the file is damaged or was set aside meanwhile."""
        try:
            return action()
        except UnicodeDecodeError:  # SQLite's error message quotes the damaged bytes.
            self.close()
            self._recover(sqlite3.DatabaseError("its schema is no text"), may_retry=attempts > 1)
        except BaseException as error:
            self.close()
            is_misuse = isinstance(error, sqlite3.IntegrityError | sqlite3.ProgrammingError)
            if is_misuse or not isinstance(error, sqlite3.DatabaseError | OSError):
                raise
            self._recover(error, may_retry=attempts > 1)
        return self._attempt(action, attempts - 1)

    def _recover(self, error: sqlite3.DatabaseError | OSError, may_retry: bool) -> None:
        if may_retry and self._has_moved():
            return
        if isinstance(error, OSError):
            raise _NoAccess(error.strerror) from None
        if not (may_retry and _code(error) in _DAMAGE):
            raise _NoAccess(error) from None
        self._set_aside(error)

    def _has_moved(self) -> bool:
        try:
            return self._inode not in (None, self.path.stat().st_ino)
        except OSError:
            return self._inode is not None

    def _set_aside(self, damage: Exception) -> None:
        aside = self.path.with_name(f"{FILE_NAME}.damaged-{uuid.uuid4().hex[:8]}")
        try:
            with contextlib.ExitStack() as stack:
                # Under the lock, no process can mistake another's new file for the damaged one.
                folder = os.open(self.path.parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                with contextlib.suppress(OSError):  # Some file systems cannot lock a folder.
                    fcntl.flock(folder, fcntl.LOCK_EX)
                if self._has_moved():
                    return
                with contextlib.suppress(FileNotFoundError):
                    os.rename(f"{self.path}-journal", f"{aside}-journal")
                self.path.rename(aside)
        except OSError:
            raise _NoAccess(f"it is damaged: {damage}") from None
        warnings.warn(
            f"the tuning database {self.path} is damaged ({damage}); it was set aside as "
            f"{aside.name}, and kernels will be tuned again",
            ZyxcWarning,
            stacklevel=2,
        )


def _require_locks(folder: Path) -> None:
    """SQLite would take a file system without locks for a busy one, and wait for it."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            fcntl.lockf(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _NO_LOCKS:
            raise _NoAccess("its file system has no locks") from None


def _open(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(
        uri, uri=True, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False
    )


def _code(error: sqlite3.Error) -> int:
    """The primary result code. An error without one is about what the file holds."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
