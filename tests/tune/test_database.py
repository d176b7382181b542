"""The tuning database: what it keeps, and what it survives."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tune.records import (
    DEVICE,
    KERNEL,
    SAMPLE,
    SEARCH,
    WITH_CODE,
    WITH_ESTIMATE,
    WITH_SCHEDULES,
    execute,
    new_trial,
)
from zyxc import BackendError, FormatError, ZyxcWarning
from zyxc.autotune_db import Store, Trial, Verdict, exchange, schema
from zyxc.autotune_db import store as store_module


def read(store):
    return store.trials(KERNEL.key, DEVICE.fingerprint)


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path / "a cache? 100%")) as store:
        yield store


@pytest.fixture
def filled(store):
    store.path.parent.mkdir()
    shutil.copyfile(Path(__file__).parent / "version_2.sqlite", store.path)
    return store


@pytest.fixture
def read_only(monkeypatch):
    """By SQLite's own mode, since permissions do not bind the superuser."""
    opened = store_module._open
    monkeypatch.setattr(store_module, "_open", lambda uri: opened(uri.replace("=rw", "=ro")))


@pytest.fixture
def next_version(tmp_path, monkeypatch):
    (tmp_path / "next.sql").write_text("CREATE TABLE notes (text TEXT);\n")
    monkeypatch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS | {5: tmp_path / "next.sql"})


def test_trials_come_back_whole_and_adding_twice_changes_nothing(store):
    assert read(store) == [] and not store.path.parent.exists()
    store.add(SAMPLE)
    store.add(SAMPLE)
    assert read(store) == SAMPLE and store.fastest("rows") == [SAMPLE[2]]
    assert store.trials(KERNEL.key, "another device") == store.fastest("another family") == []
    assert store.path.stat().st_mode & 0o077 == 0


def test_the_sample_of_version_2_grows(filled):
    filled.add([added := new_trial()])
    assert read(filled) == [*SAMPLE, added]


def test_the_sample_of_version_2_reads(filled):
    assert filled.everything() == [*SAMPLE, SEARCH]
    assert filled.searches(SEARCH.program, DEVICE.fingerprint) == [SEARCH]
    assert filled.trials(KERNEL.key, DEVICE.fingerprint, under=2e-6) == SAMPLE[1:]


def test_the_sample_of_version_3_reads(filled):
    shutil.copyfile(Path(__file__).parent / "version_3.sqlite", filled.path)
    assert filled.everything() == [*SAMPLE, WITH_CODE, SEARCH]
    assert exchange.read(Path(__file__).parent / "version_2.jsonl") == [*SAMPLE, WITH_CODE, SEARCH]


def test_the_sample_of_version_4_reads(filled):
    shutil.copyfile(Path(__file__).parent / "version_4.sqlite", filled.path)
    expected = [*SAMPLE, WITH_CODE, WITH_ESTIMATE, SEARCH, WITH_SCHEDULES]
    assert filled.everything() == expected
    assert exchange.read(Path(__file__).parent / "version_3.jsonl") == expected
    assert filled.residuals(DEVICE.fingerprint, 9) == [("1-abc", "rows", {"unroll": 2}, 3e-6, 2e-6)]


def test_nothing_is_half_added(filled):
    with pytest.raises(sqlite3.IntegrityError):
        filled.add([new_trial(), Trial(KERNEL, DEVICE, {}, "guess", Verdict.OK)])
    assert read(filled) == SAMPLE


@pytest.mark.parametrize("change", ["schedule = '[1]'", "schedule = '{'", "seconds = 'soon'"])
def test_a_senseless_row_is_passed_over(filled, change):
    execute(filled.path, f"UPDATE trials SET {change} WHERE identity = 'a'")
    assert read(filled) == SAMPLE[1:]


def test_an_older_format_is_upgraded(filled, next_version):
    assert read(filled) == SAMPLE
    assert execute(filled.path, "PRAGMA user_version") == [(max(schema.MIGRATIONS),)]
    assert execute(filled.path, "SELECT * FROM notes") == []


@pytest.mark.parametrize(("version", "remedy"), [(1, "zyxc db list"), (99, "upgrade zyxc")])
def test_an_unsupported_format_is_refused_and_left_untouched(filled, version, remedy):
    execute(filled.path, f"PRAGMA user_version = {version}")
    before = filled.path.read_bytes()
    for action in (lambda: read(filled), lambda: filled.add([new_trial()])):
        with pytest.raises(FormatError, match=rf"tuning\.sqlite .* format {version}\b.*{remedy}"):
            action()
    assert filled.path.read_bytes() == before and os.listdir(filled.path.parent) == [
        filled.path.name
    ]


DAMAGE = {
    "noise": lambda contents: b"not a database" * 100,
    "truncated": lambda contents: contents[: len(contents) // 2],
    "truncated header": lambda contents: contents[:60],
    "overwritten pages": lambda contents: contents[:4096].ljust(len(contents), b"\x07"),
    "another program's": lambda contents: contents[:68] + bytes(4) + contents[72:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("reads_first", [True, False])
def test_a_damaged_database_is_set_aside(filled, damage, reads_first):
    filled.path.write_bytes(damaged := DAMAGE[damage](filled.path.read_bytes()))
    with pytest.warns(ZyxcWarning, match="is damaged .* set aside as"):
        assert not reads_first or read(filled) == []
        filled.add([added := new_trial()])
    assert read(filled) == [added]
    assert [path.read_bytes() for path in filled.path.parent.glob("*damaged*")] == [damaged]


def test_a_store_follows_when_another_replaces_the_file(filled):
    assert read(filled) == SAMPLE
    filled.path.rename(filled.path.with_name("aside"))
    filled.add([added := new_trial()])
    assert read(filled) == [added]


def check_read_only(store):
    before = store.path.read_bytes()
    assert read(store) == SAMPLE
    with pytest.warns(ZyxcWarning, match="last only for this process") as caught:
        store.add([first := new_trial()])
        store.add([second := new_trial()])
    assert len(caught) == 1 and read(store) == [*SAMPLE, first, second]
    assert store.path.read_bytes() == before


def test_a_read_only_database_still_reads(filled, read_only):
    check_read_only(filled)


def test_a_read_only_database_of_an_older_format_still_reads(filled, read_only, next_version):
    check_read_only(filled)


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "cache")
    with pytest.warns(ZyxcWarning, match="set ZYXC_CACHE"):
        store.add(SAMPLE)
    assert read(store) == SAMPLE


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_a_full_disk_is_reported_and_loses_nothing(filled, monkeypatch, is_upgraded):
    opened = store_module._open

    def cramped(uri):
        connection = opened(uri)
        if uri != ":memory:":
            connection.execute("PRAGMA max_page_count = 1")
        return connection

    assert not is_upgraded or read(filled) == SAMPLE
    filled.close()
    monkeypatch.setattr(store_module, "_open", cramped)
    with pytest.warns(ZyxcWarning, match="disk is full.*set ZYXC_CACHE"):
        filled.add([added := new_trial("long " * 10_000)])
    assert read(filled) == [*SAMPLE, added] and filled.everything() == [*SAMPLE, SEARCH]


def test_a_database_that_stays_locked_is_reported_and_done_without(filled, monkeypatch):
    monkeypatch.setattr(store_module, "_LOCK_SECONDS", 0.01)
    with contextlib.closing(sqlite3.connect(filled.path)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.warns(ZyxcWarning, match="database is locked"):
            assert read(filled) == []
        filled.add([added := new_trial()])
        assert read(filled) == [added]
        with pytest.raises(BackendError, match=r"cannot read .*database is locked"):
            filled.everything()
    assert filled.everything() == [*SAMPLE, SEARCH]


EIGHT_WRITERS = """
import os, sys
from pathlib import Path
from zyxc.autotune_db import Device, Kernel, Store, Trial, Verdict

gate, opener = os.pipe()
for writer in range(8):
    if not os.fork():
        os.close(opener)
        os.read(gate, 1)
        store = Store(Path(sys.argv[1]))
        for number in range(10):
            store.trials("key", "chip")
            kernel, device = Kernel("key", "rows", (1,), ""), Device("chip", "c", "")
            store.add([Trial(kernel, device, {"at": 10 * writer + number}, "", Verdict.OK, "", 1)])
        os.kill(os.getpid(), 9)
os.close(opener)
sys.exit(any(os.wait()[1] != 9 for _ in range(8)))
"""


@pytest.mark.parametrize("is_damaged", [False, True])
def test_eight_processes_lose_nothing_even_when_killed(store, is_damaged):
    if is_damaged:
        store.path.parent.mkdir()
        store.path.write_text("not a database" * 100)
    subprocess.run([sys.executable, "-c", EIGHT_WRITERS, store.path.parent], check=True)
    assert sorted(trial.schedule["at"] for trial in store.trials("key", "chip")) == list(range(80))
    assert len(list(store.path.parent.glob("*damaged*"))) == is_damaged
