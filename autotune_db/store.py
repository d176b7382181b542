"""The database file, which any number of processes may read and add to at once."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import math
import os
import sqlite3
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from zyxc.autotune_db import schema
from zyxc.autotune_db.records import Device, Kernel, Trial, Verdict
from zyxc.errors import BackendError, ZyxcWarning

T = TypeVar("T")

FILE_NAME = "tuning.sqlite"
_LOCK_SECONDS = 60.0
_ATTEMPTS = 3
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_NO_ACCESS = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM)
_SELECT = """
SELECT key, family, sizes, kernels.description, fingerprint, backend, devices.description,
       schedule, origin, verdict, detail, {seconds}, samples, finished, identity
FROM trials JOIN kernels ON kernel = key JOIN devices ON device = fingerprint
"""
_OF_KERNEL = _SELECT.format(seconds="seconds") + "WHERE kernel = ? AND device = ? ORDER BY finished"
# Beside min(), SQLite takes the other columns from the row that holds the minimum.
_FASTEST = (
    _SELECT.format(seconds="min(seconds)")
    + "WHERE family = ? AND seconds IS NOT NULL GROUP BY kernel, device"
)

# The trials that a database could not take, for as long as this process lives.
_unsaved: dict[Path, list[Trial]] = {}


class _NoAccess(Exception):
    pass


class Store:
    """The trials in a cache folder, for one thread at a time. Only `add` creates the file.

    It keeps SQLite's rollback journal, since a write-ahead log needs a folder that can be written
    even to read, and does not work on a network file system.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None  # of the file that was opened
        self._is_unreadable = False

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def trials(self, key: str, fingerprint: str) -> list[Trial]:
        """The trials of one kernel on one device, oldest first."""
        return self._select(_OF_KERNEL, key, fingerprint) + [
            trial
            for trial in _unsaved.get(self.path, ())
            if (trial.kernel.key, trial.device.fingerprint) == (key, fingerprint)
        ]

    def fastest(self, family: str) -> list[Trial]:
        """The fastest saved trial of each kernel of a family, on each device."""
        return self._select(_FASTEST, family)

    def add(self, trials: Iterable[Trial]) -> None:
        """Commit all of `trials` or none. One that is already there is left as it is."""
        trials = list(trials)
        if self.path not in _unsaved:
            try:
                return self._attempt(lambda: self._insert(trials))
            except _NoAccess as error:
                _warn(
                    f"cannot write to {self.path} ({error}), so new tuning records last only for "
                    "this process; set ZYXC_CACHE to a folder that can be written"
                )
        return _unsaved.setdefault(self.path, []).extend(trials)

    def _select(self, query: str, *values: str) -> list[Trial]:
        def rows() -> list[Any]:
            if self._is_unreadable or not (self._connection or os.path.exists(self.path)):
                return []
            return self._connect().execute(query, values).fetchall()

        try:
            return [trial for row in self._attempt(rows) if (trial := _parsed(row))]
        except _NoAccess as error:
            self._is_unreadable = True
            _warn(f"cannot read {self.path} ({error}), so its tuning records are not used")
            return []

    def _insert(self, trials: list[Trial]) -> None:
        if not self._connection:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                self.path.touch(mode=0o600, exist_ok=False)
        with self._connect() as connection:
            if connection.execute("PRAGMA query_only").fetchone()[0]:
                raise _NoAccess("it is read-only")
            connection.execute("BEGIN IMMEDIATE")
            schema.version_of(connection, self.path)
            for trial in trials:
                for table, row in _rows(trial).items():
                    marks = ", ".join("?" * len(row))
                    connection.execute(
                        f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT DO NOTHING", row
                    )

    def _connect(self) -> sqlite3.Connection:
        if self._connection:
            return self._connection
        self._inode = self.path.stat().st_ino
        self._connection = connection = _open(f"{self.path.absolute().as_uri()}?mode=rw")
        if schema.version_of(connection, self.path) < len(schema.MIGRATIONS):
            try:
                self._upgrade(connection)
            except sqlite3.OperationalError as error:
                if _code(error) not in _NO_ACCESS or self._has_moved():
                    raise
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
        """`action()`, and again if the file proves to be damaged or was set aside meanwhile."""
        try:
            return action()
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
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise _NoAccess(error.strerror) from None
        elif _code(error) in _NO_ACCESS:
            raise _NoAccess(error) from None
        elif may_retry and _code(error) in _DAMAGE:
            self._set_aside(error)
            return
        is_locked = isinstance(error, sqlite3.Error) and _code(error) == sqlite3.SQLITE_BUSY
        remedy = "end the process that holds it" if is_locked else "free some disk space"
        raise BackendError(
            f"cannot use the tuning database {self.path}: {error}; {remedy} or set ZYXC_CACHE to "
            "another folder. The trials saved so far are intact"
        ) from None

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
        _warn(
            f"the tuning database {self.path} is damaged ({damage}); it was set aside as "
            f"{aside.name}, and kernels will be tuned again"
        )


def _open(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(
        uri, uri=True, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False
    )


def _code(error: sqlite3.Error) -> int:
    """The primary result code. An error without one is about what the file holds."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def _warn(message: str) -> None:
    warnings.warn(message, ZyxcWarning, stacklevel=3)


def _rows(trial: Trial) -> dict[str, tuple[object, ...]]:
    key, family, sizes, description = trial.kernel
    return {
        "devices": trial.device,
        "kernels": (key, family, json.dumps(sizes), description),
        "trials": (
            trial.identity,
            key,
            trial.device.fingerprint,
            json.dumps(dict(trial.schedule), sort_keys=True),
            trial.origin,
            trial.verdict.value,
            trial.detail,
            trial.seconds,
            json.dumps(trial.samples),
            trial.finished,
        ),
    }


def _parsed(row: tuple[Any, ...]) -> Trial | None:
    """The trial in a row, or None if the row makes no sense."""
    key, family, sizes, description = row[:4]
    schedule, origin, verdict, detail, seconds, samples, finished, identity = row[7:]
    try:
        if seconds is not None and not 0 < seconds < math.inf:
            return None
        return Trial(
            Kernel(key, family, tuple(map(int, json.loads(sizes))), description),
            Device(*row[4:7]),
            {**json.loads(schedule)},
            origin,
            Verdict(verdict),
            detail,
            seconds,
            tuple(map(float, json.loads(samples))),
            float(finished),
            identity,
        )
    except (TypeError, ValueError, OverflowError):
        return None
