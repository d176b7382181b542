"""Files of tuning records, and the database that they are merged into."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.readers.damage import bounded, damaged_bytes, damaged_json, fuzzing, json_values, texts
from tests.tune.records import DEVICE, KERNEL, SAMPLE, SEARCH, execute, new_trial
from zyxc import FormatError
from zyxc.autotune_db import Store, exchange
from zyxc.autotune_db.encoding import encoded
from zyxc.cli import db

pytestmark = pytest.mark.filterwarnings("ignore::zyxc.ZyxcWarning")

RECORDS = json.loads(json.dumps([encoded(record) for record in (*SAMPLE, SEARCH)]))
DATABASE = (Path(__file__).parents[1] / "tune" / "version_2.sqlite").read_bytes()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.fixture
def new_store(tmp_path_factory, monkeypatch):
    def make(contents=None):
        monkeypatch.setenv("ZYXC_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        store = Store(folder)
        if contents is not None:
            store.path.write_bytes(contents)
        return contextlib.closing(store)

    return make


def use(store):
    """Whatever the store gives out can be shown, and exported to a file that merges again."""
    store.trials(KERNEL.key, DEVICE.fingerprint)
    store.fastest(KERNEL.family)
    store.searches(SEARCH.program, DEVICE.fingerprint)
    store.add([new_trial()])
    exchange.write(path := store.path.with_name("out.jsonl"), records := store.everything())
    assert exchange.read(path) == records
    db.list_()


@pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")
def test_an_undamaged_file_merges_whole(new_store, tmp_path):
    (path := tmp_path / "records.jsonl").write_bytes(lines(RECORDS))
    with new_store() as store, bounded():
        store.merge(exchange.read(path))
        assert store.everything() == [*SAMPLE, SEARCH]
        use(store)


@pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")
def test_an_undamaged_database_is_used_whole(new_store):
    with new_store(DATABASE) as store, bounded():
        with contextlib.closing(sqlite3.connect(store.path)) as connection:
            query = "SELECT identity FROM trials UNION SELECT identity FROM searches"
            identities = {identity for (identity,) in connection.execute(query)}
        assert identities and {record.identity for record in store.everything()} == identities
        use(store)


@fuzzing(60)
@given(damaged_json(RECORDS).map(lines) | damaged_bytes(lines(RECORDS)))
def test_a_file_is_refused_or_merges(new_store, tmp_path, capsys, contents):
    (path := tmp_path / "records.jsonl").write_bytes(contents)
    records = None
    with bounded(FormatError):
        records = exchange.read(path)
    if records is not None:
        with new_store() as store:
            assert store.merge(records) == len({(type(x), x.identity) for x in records})
            use(store)
    assert not {"\x1b", "\x9b", "\0"} & set(capsys.readouterr().out)


_COLUMNS = {
    "devices": ["backend", "description"],
    "kernels": ["family", "sizes", "description"],
    "trials": ["identity", "schedule", "origin", "verdict", "seconds", "samples", "finished"],
    "searches": ["identity", "program", "effort", "outcome", "finished"],
}
columns = st.sampled_from([(table, name) for table, names in _COLUMNS.items() for name in names])
cells = st.one_of(
    json_values.map(json.dumps),
    st.floats() | st.integers(-2, 2) | st.binary(max_size=3) | texts,
    st.just("[" * 5000),
)


@fuzzing(60)
@given(columns, cells)
def test_any_cell_is_passed_over_or_is_sound(new_store, column, cell):
    with new_store(DATABASE) as store:
        with (
            contextlib.closing(sqlite3.connect(store.path)) as connection,
            contextlib.suppress(sqlite3.IntegrityError),
            connection,
        ):
            connection.execute("PRAGMA ignore_check_constraints = 1")
            connection.execute("UPDATE {} SET {} = ? WHERE rowid = 1".format(*column), [cell])
        with bounded():
            use(store)


@fuzzing(60)
@given(damaged_bytes(DATABASE, [at for at, byte in enumerate(DATABASE) if byte]))
def test_a_damaged_database_is_used_or_set_aside(new_store, contents):
    with new_store(contents) as store, bounded():
        try:
            use(store)
        except FormatError as error:
            assert "is a tuning database of format" in str(error)


@pytest.mark.parametrize(
    "statement",
    [
        "DROP TABLE searches",
        "ALTER TABLE trials ADD COLUMN note TEXT",
        "CREATE UNIQUE INDEX one_each ON trials (origin)",
        "CREATE TRIGGER no BEFORE INSERT ON trials BEGIN SELECT raise(ABORT, 'no'); END",
    ],
)
def test_so_is_one_with_other_tables(new_store, statement):
    with new_store(DATABASE) as store:
        execute(store.path, statement)
        use(store)
        assert len(store.everything()) >= 1
