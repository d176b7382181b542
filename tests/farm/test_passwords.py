"""No spelling of a password reaches the terminal, a log, the script, the cache or the server."""

import logging
import traceback

import pytest

from tests.farm.server import ENCODED, PASSWORD
from zyxc import SettingError
from zyxc.tune.farm.address import Address

pytestmark = pytest.mark.xdist_group("farm")

PARTS = "c0rrect", "h0rse", "b4ttery", "st4ple"
NOSY = """
import sys, zyxc
print(sys.argv, sys.orig_argv)
zyxc.jit(lambda x: x * 2)(zyxc.Tensor.ones(3))
"""
MALFORMED = [
    "postgresql://ada:c0rrect@h0rse@{at}/farm",
    "postgresql://ada:c0rrect/h0rse@{at}/farm",
    "postgresql://ada:1/h0rse@{at}/farm",
    "postgresql://ada:c0rrect?h0rse@{at}/farm",
    "postgresql://ada:c0rrect%h0rse@{at}/farm",
    "postgresql://ada:c0rrect%ffh0rse@{at}/farm",
    "postgresql://ada:c0rrect%00h0rse@{at}/farm",
    "postgresql://ada:c0rrect\udcffh0rse@{at}/farm",
    "postgresql://ada%3Ac0rrect@{at}/farm",
    "postgresql://ada:c0rrect/farm",
    "postgresql://ada:c0rrect@[{at}/farm",
    "postgresql://{at}?password=c0rrect@h0rse",
    "postgresql://{at}/farm?password=c0rrect&h0rse",
    "postgresql://{at}/farm?pwd=c0rrect",
    "postgresql://{at}/farm&password=c0rrect",
    "postgresql://{at}/farm?sslmode=disable?password=c0rrect",
    "postgresql:/ada:c0rrect@{at}/farm",
    "mysql://ada:c0rrect@{at}/farm",
    "ada:c0rrect@{at}/farm",
    "dbname=farm password=c0rrect",
]


def leaks(text):
    return [part for part in PARTS if part in text]


@pytest.mark.parametrize("url", MALFORMED)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(SettingError, match="must have the form") as refusal:
        Address(url.format(at="127.0.0.1"))
    assert not leaks("".join(traceback.format_exception(refusal.value)))
    assert refusal.value.__context__ is None


@pytest.mark.parametrize(
    "form",
    [
        "postgres://ada:{password}@{at}/{database}",
        " postgresql+psycopg2://ada:{password}@{at}/{database}\r\n",
        "postgresql://{at}/{database}?user=ada&password={password}&sslmode=disable",
    ],
)
def test_each_form_of_url_joins(form, join, server, database):
    join(url=form.format(password=ENCODED, at=f"127.0.0.1:{server.port}", database=database))
    assert join().size == 2


def test_the_password_may_come_from_the_environment(join, server, database, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert join(url=server.url(database).replace(f":{ENCODED}", "")).size == 1


def test_a_whole_run_leaves_no_trace(server, database, tune, empty_cache, tmp_path, caplog):
    (script := tmp_path / "nosy.py").write_text(NOSY)
    for name in ("", "sqlalchemy", "sqlalchemy.engine", "alembic"):
        caplog.set_level(logging.DEBUG, name)
    options = "--study", "nightly", "--budget", 3600, "--timeout", 600
    status, output = tune(script, "--storage", server.url(database), *options)
    assert status == 0 and "nosy.py']" in output and "INSERT INTO" in caplog.text
    files = [path.read_text("latin-1") for path in empty_cache.rglob("*") if path.is_file()]
    tables = server.query(database, "SELECT schema_to_xml('public', true, true, '')::text")[0][0]
    assert "nightly" in tables
    assert not leaks("".join([output, caplog.text, *files, tables, server.log]))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("c0rrect", "c0rrect2", "authentication failed"), ("/farm_", "/barn_", "does not exist")],
)
def test_a_refusal_gives_the_servers_reason(server, database, tune, old, new, complaint):
    url = server.url(database).replace(old, new)
    status, output = tune("step.zyxc", "--storage", url, "--study", "a", "--timeout", 600)
    assert status == 1 and complaint in output and output.count("\n") == 1 and not leaks(output)


@pytest.mark.parametrize(
    "line",
    [
        "URL",
        "TAPE URL",
        "TAPE --budget URL",
        "TAPE --storge=URL",
        "TAPE --storage nightly --study URL",
        "TAPE -- --storage=URL",
    ],
)
@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ada:c0rrect @h0rse'/@127.0.0.1/farm",
        "postgres://127.0.0.1/farm?password=c0rrect h0rse",
    ],
)
def test_a_url_in_the_wrong_place_is_not_repeated(tune, tmp_path, line, url):
    (tape := tmp_path / "step.zyxc").write_bytes(b"\0")
    status, output = tune(*(a.replace("TAPE", str(tape)).replace("URL", url) for a in line.split()))
    assert status and "zyxc: error:" in output and not leaks(output)
