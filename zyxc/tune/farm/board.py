"""An Optuna study on PostgreSQL, used as a board that workers post entries on.

An entry is a finished Optuna trial, so Optuna numbers the entries in one order for all. A worker
is a running trial, so Optuna's heartbeat tells when it has died.
"""

from __future__ import annotations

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
from zyxc.fields import Field
from zyxc.tune.farm.address import Address

T = TypeVar("T")

FORMAT = 1
BEAT_SECONDS = 2
_POLL_SECONDS = 0.1
_CAUSE_LENGTH = 400
_SETUP_LOCK = int.from_bytes(b"zyxc")
# Optuna makes this table last.
_MAY_SET_UP = "SELECT to_regclass('alembic_version') IS NOT NULL OR pg_try_advisory_lock(%s)"


class Lost(BackendError):
    """The server cannot be used. The text says why, and holds no password."""


class News(NamedTuple):
    entries: list[Field]  # since the last reading, in order
    workers: frozenset[str]  # that are alive


class Board:
    """One worker's connection. Once a call has failed, every later one raises Lost at once."""

    def __init__(self, address: Address, study: str, worker: str, timeout: float) -> None:
        self.failure: str | None = None
        self._address = address
        self._worker = worker
        self._timeout = timeout
        self._heard_at = time.monotonic()
        self._read = 0
        self._storage: optuna.storages.RDBStorage
        _quieten_libraries()
        self._call(lambda: self._join(study))

    def post(self, entry: dict[str, Any]) -> None:
        trial = optuna.trial.create_trial(value=0.0, user_attrs={"entry": entry})
        self._call(lambda: self._storage.create_new_trial(self._study_id, trial))

    def read(self) -> News:
        trials = self._call(self._trials)
        fresh, self._read = trials[self._read :], len(trials)
        entries = [Field(t.user_attrs["entry"]) for t in fresh if "entry" in t.user_attrs]
        workers = frozenset(filter(None, map(_living_worker, trials)))
        if self._worker not in workers:  # It was silent for too long, and was taken for dead.
            self._call(self._sign_in)
        return News(entries, workers | {self._worker})

    def beat(self) -> None:
        """Show that this worker is alive, and have Optuna fail those that are not."""
        self._call(lambda: self._storage.record_heartbeat(self._presence))
        self._call(lambda: optuna.storages.fail_stale_trials(self._study))

    def leave(self) -> None:
        self._call(lambda: self._sign_out(self._presence))
        self._storage.engine.dispose()

    def _join(self, name: str) -> None:
        self._storage = self._opened()
        sqlalchemy.event.listen(self._storage.engine, "after_cursor_execute", self._hear)
        self._study = optuna.create_study(
            storage=self._storage, study_name=name, load_if_exists=True
        )
        self._study_id = self._storage.get_study_id_from_name(name)
        trials = self._trials()
        self._check_format(is_empty=not trials)
        for trial in trials:
            if _living_worker(trial) == self._worker:  # from before the connection was lost
                find = self._storage.get_trial_id_from_study_id_trial_number
                self._sign_out(find(self._study_id, trial.number))
        self._sign_in()

    def _opened(self) -> optuna.storages.RDBStorage:
        """Optuna makes its tables if they are missing, which two workers must not do at once."""
        with contextlib.closing(self._connect()) as connection:
            connection.autocommit = True
            while not all(connection.execute(_MAY_SET_UP, [_SETUP_LOCK]).fetchall()[0]):
                time.sleep(_POLL_SECONDS)
            self._hear()
            return optuna.storages.RDBStorage(
                "postgresql+psycopg://",
                engine_kwargs={"creator": self._connect, "pool_size": 1},
                heartbeat_interval=BEAT_SECONDS,
                grace_period=math.ceil(self._timeout),
            )

    def _connect(self) -> psycopg.Connection[Any]:
        connection = self._address.connect(self._timeout)
        self._hear()
        return connection

    def _check_format(self, is_empty: bool) -> None:
        """A worker marks the study before it adds to it, so one with trials has its mark."""
        mark = self._study.user_attrs.get("zyxc")
        if mark is None and is_empty:
            self._study.set_user_attr("zyxc", {"format": FORMAT})
        elif mark is None:
            raise FormatError("another program made this study; choose another name")
        elif (found := Field(mark)["format"].integer(1)) > FORMAT:
            raise FormatError(
                f"the study is of format {found}, but this zyxc reads formats up to {FORMAT}; "
                "upgrade zyxc, or choose another name"
            )

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _sign_in(self) -> None:
        # Optuna never fails a trial that has had no heartbeat, so the name goes on after one.
        presence = self._storage.create_new_trial(self._study_id)
        self._storage.record_heartbeat(presence)
        self._storage.set_trial_user_attr(presence, "worker", self._worker)
        self._presence = presence

    def _sign_out(self, presence: int) -> None:
        with contextlib.suppress(optuna.exceptions.UpdateFinishedTrialError):
            self._storage.set_trial_state_values(presence, TrialState.COMPLETE, [0.0])

    def _hear(self, *_: object) -> None:
        self._heard_at = time.monotonic()

    def _call(self, action: Callable[[], T]) -> T:
        """In a thread, since nothing interrupts a query to a server that has merely gone quiet."""
        if self.failure is None:
            began, answer = time.monotonic(), _started(action)
            while not concurrent.futures.wait([answer], _POLL_SECONDS).done:
                if time.monotonic() > max(began, self._heard_at) + self._timeout:
                    break
            if not answer.done():
                self.failure = f"no answer for {self._timeout:g} s"
            elif error := answer.exception():
                self.failure = self._cause_of(error)
            else:
                return answer.result()
            if hasattr(self, "_storage"):
                self._storage.engine.dispose()
        raise Lost(self.failure)

    def _cause_of(self, error: BaseException) -> str:
        """The driver's own words where there are any, without the statement that failed."""
        while error.__cause__ and not isinstance(error, psycopg.Error):
            error = error.__cause__
        text = " ".join(self._address.censored(str(error) or type(error).__name__).split())
        return "".join(filter(str.isprintable, text))[:_CAUSE_LENGTH].rstrip(".")


def _living_worker(trial: FrozenTrial) -> str | None:
    name = trial.user_attrs.get("worker") if trial.state is TrialState.RUNNING else None
    return name if isinstance(name, str) else None


def _started(action: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Unlike an executor's, this thread does not keep the process from ending."""
    answer: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            answer.set_result(action())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer


def _quieten_libraries() -> None:
    """They log each step of joining, and failures that are reported as Lost anyway."""
    for name in ("optuna.storages", "optuna.study", "sqlalchemy.pool", "psycopg"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
