"""The connection to an Optuna study on PostgreSQL, which serves as the workers' shared log.

A log entry is a finished Optuna trial, so Optuna gives all entries one total order. A worker is a
running trial, so Optuna's heartbeat tells when it has died.
"""

import concurrent.futures
import contextlib
import logging
import math
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import optuna
import psycopg
import sqlalchemy
from optuna.trial import FrozenTrial, TrialState

from zyxc.errors import BackendError, FormatError
from zyxc.serialization import Versioned, convert
from zyxc.tune.farm.address import Address

T = TypeVar("T")

FORMAT = 1
HEARTBEAT_SECONDS = 2
_POLL_SECONDS = 0.1
_CAUSE_LENGTH = 400
_SETUP_LOCK = int.from_bytes(b"zyxc")
# Optuna makes this table last.
_MAY_SET_UP = "SELECT to_regclass('alembic_version') IS NOT NULL OR pg_try_advisory_lock(%s)"


class ConnectionLost(BackendError):
    """The server cannot be used. The text says why, and holds no password."""


class Update(NamedTuple):
    entries: list[object]  # since the last reading, in order
    workers: frozenset[str]  # that are alive


class StudyConnection:
    """Once a call has failed, every later one raises ConnectionLost at once."""

    def __init__(self, address: Address, study: str, worker: str, timeout: float) -> None:
        self.failure: str | None = None
        self._address = address
        self._worker = worker
        self._timeout = timeout
        self._last_reply = time.monotonic()
        self._read = 0
        self._storage: optuna.storages.RDBStorage
        _silence_libraries()
        self._call(lambda: self._join(study))

    def post(self, entry: dict[str, Any]) -> None:
        trial = optuna.trial.create_trial(value=0.0, user_attrs={"entry": entry})
        self._call(lambda: self._storage.create_new_trial(self._study_id, trial))

    def read(self) -> Update:
        trials = self._call(self._trials)
        fresh, self._read = trials[self._read :], len(trials)
        entries = [t.user_attrs["entry"] for t in fresh if "entry" in t.user_attrs]
        workers = frozenset(filter(None, map(_living_worker, trials)))
        if self._worker not in workers:  # It missed heartbeats, and was marked dead.
            self._call(self._register)
        return Update(entries, workers | {self._worker})

    def heartbeat(self) -> None:
        """Show that this worker is alive, and have Optuna fail those that are not."""
        self._call(lambda: self._storage.record_heartbeat(self._worker_trial))
        self._call(lambda: optuna.storages.fail_stale_trials(self._study))

    def leave(self) -> None:
        self._call(lambda: self._deregister(self._worker_trial))
        self._storage.engine.dispose()

    def _join(self, name: str) -> None:
        self._storage = self._opened()
        sqlalchemy.event.listen(self._storage.engine, "after_cursor_execute", self._note_reply)
        self._study = optuna.create_study(
            storage=self._storage, study_name=name, load_if_exists=True
        )
        self._study_id = self._storage.get_study_id_from_name(name)
        trials = self._trials()
        self._check_format(is_empty=not trials)
        for trial in trials:
            if _living_worker(trial) == self._worker:  # from before the connection was lost
                find = self._storage.get_trial_id_from_study_id_trial_number
                self._deregister(find(self._study_id, trial.number))
        self._register()

    def _opened(self) -> optuna.storages.RDBStorage:
        """Optuna makes its tables if they are missing, which two workers must not do at once."""
        with contextlib.closing(self._connect()) as connection:
            connection.autocommit = True
            while not all(connection.execute(_MAY_SET_UP, [_SETUP_LOCK]).fetchall()[0]):
                time.sleep(_POLL_SECONDS)
            self._note_reply()
            return optuna.storages.RDBStorage(
                "postgresql+psycopg://",
                engine_kwargs={"creator": self._connect, "pool_size": 1},
                heartbeat_interval=HEARTBEAT_SECONDS,
                grace_period=math.ceil(self._timeout),
            )

    def _connect(self) -> psycopg.Connection[Any]:
        connection = self._address.connect(self._timeout)
        self._note_reply()
        return connection

    def _check_format(self, is_empty: bool) -> None:
        """A worker sets the format attribute before it adds trials, so any zyxc study has it."""
        mark = self._study.user_attrs.get("zyxc")
        if mark is None and is_empty:
            self._study.set_user_attr("zyxc", {"format": FORMAT})
        elif mark is None:
            raise FormatError("another program made this study; choose another name")
        elif (found := convert(mark, Versioned).format) > FORMAT:
            raise FormatError(
                f"the study is of format {found}, but this zyxc reads formats up to {FORMAT}; "
                "upgrade zyxc, or choose another name"
            )

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _register(self) -> None:
        # Optuna never fails a trial that has had no heartbeat, so set the name only after one.
        trial_id = self._storage.create_new_trial(self._study_id)
        self._storage.record_heartbeat(trial_id)
        self._storage.set_trial_user_attr(trial_id, "worker", self._worker)
        self._worker_trial = trial_id

    def _deregister(self, trial_id: int) -> None:
        with contextlib.suppress(optuna.exceptions.UpdateFinishedTrialError):
            self._storage.set_trial_state_values(trial_id, TrialState.COMPLETE, [0.0])

    def _note_reply(self, *_: object) -> None:
        self._last_reply = time.monotonic()

    def _call(self, action: Callable[[], T]) -> T:
        """Run `action` in a thread, since a query to a silent server cannot be interrupted."""
        if self.failure is None:
            began, future = time.monotonic(), _run_in_thread(action)
            while not concurrent.futures.wait([future], _POLL_SECONDS).done:
                if time.monotonic() > max(began, self._last_reply) + self._timeout:
                    break
            if not future.done():
                self.failure = f"no answer for {self._timeout:g} s"
            elif error := future.exception():
                self.failure = self._cause_of(error)
            else:
                return future.result()
            if hasattr(self, "_storage"):
                self._storage.engine.dispose()
        raise ConnectionLost(self.failure)

    def _cause_of(self, error: BaseException) -> str:
        """The driver's error message if there is one, without the SQL statement."""
        while error.__cause__ and not isinstance(error, psycopg.Error):
            error = error.__cause__
        text = " ".join(self._address.redacted(str(error) or type(error).__name__).split())
        return "".join(filter(str.isprintable, text))[:_CAUSE_LENGTH].rstrip(".")


def _living_worker(trial: FrozenTrial) -> str | None:
    name = trial.user_attrs.get("worker") if trial.state is TrialState.RUNNING else None
    return name if isinstance(name, str) else None


def _run_in_thread(action: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Unlike an executor's, this thread does not keep the process from ending."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _silence_libraries() -> None:
    """They log each step of joining, and failures that ConnectionLost reports anyway."""
    for name in ("optuna.storages", "optuna.study", "sqlalchemy.pool", "psycopg"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
