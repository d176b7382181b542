import contextlib
import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.availability import unavailable
from tests.farm.server import Server, programs
from zyxc.cli import main
from zyxc.tune.farm.member import Member


@pytest.fixture(scope="session")
def installed_server():
    if not programs():
        unavailable("PostgreSQL's server is not installed")
    # Not under pytest's own folder, which the server's user may not be allowed to enter.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PG")]:
            patch.delenv(name)
        server = Server(Path(folder))
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture
def server(installed_server):
    installed_server.start()
    return installed_server


@pytest.fixture
def database(server):
    return server.new_database()


@pytest.fixture
def join(server, database, monkeypatch):
    """Makes workers in this process, which are patient enough for any machine."""
    monkeypatch.setattr("zyxc.tune.farm.member.HEARTBEAT_SECONDS", 0.2)
    with contextlib.ExitStack() as stack:

        def join(study="nightly", url=None, say=print):
            member = Member(url or server.url(database), study, 600, say)
            stack.callback(member.close)
            member.exchange()
            return member

        yield join


@pytest.fixture
def tune(capsys, monkeypatch):
    """Runs `zyxc tune` in this process, and gives its status and all that it printed."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def tune(*arguments):
        monkeypatch.setattr(sys, "orig_argv", ["zyxc", "tune", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main(sys.orig_argv[1:])
        return stop.value.code, "".join(capsys.readouterr())

    return tune
