"""A PostgreSQL server of the tests' own, in a temporary folder and on loopback only."""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
import time
import urllib.parse
import uuid
from pathlib import Path

import psycopg

PASSWORD = "c0rrect@h0rse/{b4ttery}%st4ple ?&"
ENCODED = urllib.parse.quote(PASSWORD, safe="")
_PATIENCE_SECONDS = 300


def programs():
    """The folder of the server's programs, or None. Debian keeps it off the path."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    return found[-1] and Path(found[-1]).resolve().parent


def eventually(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, folder):
        self._folder = folder
        self._how = {"cwd": folder, "env": os.environ | {"LC_ALL": "C"}}
        self._process = None
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self._how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        login = ["--username=ada", "--pwfile=password", "--auth=scram-sha-256"]
        options = ["--pgdata=data", "--encoding=UTF8", "--no-sync", *login]
        subprocess.run([programs() / "initdb", *options], check=True, **self._how)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def start(self):
        if self._process:
            return
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        with (self._folder / "log").open("w") as log:
            command = [programs() / "postgres", *options]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._how)
        eventually(lambda: "ready to accept" in self.log or self._process.poll() is not None)
        assert self._process.poll() is None, self.log

    def stop(self):
        """As in a crash, with no goodbye to its clients."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    @contextlib.contextmanager
    def silent(self):
        """Connections stay open, but nothing answers."""
        sessions = self.query("postgres", "SELECT pid FROM pg_stat_activity")
        processes = [self._process.pid, *(pid for (pid,) in sessions)]
        _signal(processes, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def url(self, database):
        return f"postgresql://ada:{ENCODED}@127.0.0.1:{self.port}/{database}"

    def query(self, database, statement, *values):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else []

    def new_database(self):
        name = f"farm_{uuid.uuid4().hex}"
        self.query("postgres", f"CREATE DATABASE {name}")
        return name

    def backdate_heartbeat(self, database, worker="%"):
        """In place of waiting for the time of a dead worker, or of all, to run out."""
        self.query(
            database,
            "UPDATE trial_heartbeats SET heartbeat = heartbeat - interval '1 day' WHERE trial_id "
            "IN (SELECT trial_id FROM trial_user_attributes WHERE value_json LIKE %s)",
            f'"{worker}"',
        )


def _signal(processes, number):
    for pid in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
