"""`zyxc db`, and the files that it exchanges."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from tests.cli.running import outcome_of
from tests.tune.records import DEVICE, SAMPLE, SEARCH
from zyxc import settings
from zyxc.autotune_db import Device, Store, exchange
from zyxc.autotune_db import store as store_module
from zyxc.backends.devices import backend_for

RECORDS = [*SAMPLE, SEARCH]
# Every release must read it.
EXPORTED = Path(__file__).parents[1] / "tune" / "version_1.jsonl"


@pytest.fixture
def run(capsys, empty_cache):
    return functools.partial(outcome_of, capsys, "db")


@pytest.fixture
def store(empty_cache):
    with contextlib.closing(Store(empty_cache)) as store:
        yield store


def test_an_empty_cache_is_listed_exported_and_pruned_without_being_made(run, tmp_path, store):
    for command in (["list"], ["export", tmp_path / "none.jsonl"], ["prune"]):
        status, output, _ = run(*command)
        assert status == 0 and "0 trials and 0 searches" in output
    assert run("merge", tmp_path / "none.jsonl")[0] == 0 and not store.path.exists()


def test_merging_twice_changes_nothing_and_export_gives_the_records_back(run, store, tmp_path):
    assert "4 new, 4 known" in run("merge", EXPORTED, EXPORTED)[1]
    before = store.path.read_bytes()
    assert "0 new, 4 known" in run("merge", EXPORTED)[1]
    assert store.path.read_bytes() == before and store.everything() == RECORDS
    assert run("export", tmp_path / "again.jsonl")[0] == 0
    assert exchange.read(tmp_path / "again.jsonl") == RECORDS


FORMS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "joined": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_however_a_file_was_saved_it_reads_the_same(form, tmp_path):
    (tmp_path / "file").write_bytes(FORMS[form](EXPORTED.read_text()))
    assert exchange.read(tmp_path / "file") == RECORDS


def changed(**fields):
    return json.dumps(json.loads(EXPORTED.read_text().splitlines()[0]) | fields).encode()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (changed()[:-9], "it is not JSON"),
        (b"[" * 100_000, "it is not JSON"),
        (b"[1]", "Expected `object`, got `array`"),
        (b"{}", "missing required field `format`"),
        (changed().replace(b'"identity"', b'"name"'), "missing required field `identity`"),
        (changed(format=2), "missing required field `code`"),
        (b"\xff\xfe", "this is not UTF-8 text"),
        (changed(format=99, kind="new"), "a record of format 99"),
        (changed(schedule={"unroll": "4); evil("}), "got `str` - at `$.schedule[...]`"),
        (changed(schedule={"unroll": True}), "got `bool` - at `$.schedule[...]`"),
        (changed(schedule={"unroll": 2**63}), "<= 9223372036854775807 - at `$.schedule[...]`"),
        (changed(seconds=0), "> 0.0 - at `$.seconds`"),
        (changed(seconds=float("nan")), "at `$.seconds`"),
        (changed(finished=float("inf")), "at `$.finished`"),
        (changed(verdict="hung"), "`seconds` must be a number if the verdict"),
        (changed(seconds=None), "`seconds` must be a number if the verdict"),
        (changed(verdict="fine"), "value 'fine' - at `$.verdict`"),
        (changed(verdict="long\n" * 1000), "at `$.verdict`"),
        (changed(origin="\ud800"), "at `$.origin`"),
        (changed(verdict="\ud800"), "surrogates not allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_nothing_is_merged(run, store, tmp_path, line, complaint):
    (bad := tmp_path / "bad.jsonl").write_bytes(changed(identity="z") + b"\r\n\r\n" + line)
    status, _, errors = run("merge", EXPORTED, bad)
    assert status == 1 and errors.count("\n") == 1 and len(errors) < 500
    assert "bad.jsonl, line 3: " in errors and complaint in errors
    assert store.everything() == []


def test_a_database_is_neither_merged_nor_overwritten(run, store):
    store.add(RECORDS)
    assert "run `zyxc db export FILE`" in run("merge", store.path)[2]
    assert "the tuning database itself" in run("export", store.path)[2]
    assert store.everything() == RECORDS


def test_a_newer_database_is_refused_by_every_command(run, store, tmp_path):
    store.add(RECORDS)
    with contextlib.closing(sqlite3.connect(store.path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = store.path.read_bytes()
    for command in (["list"], ["export", tmp_path / "file"], ["merge", EXPORTED], ["prune"]):
        status, _, errors = run(*command)
        assert status == 1 and "tuning.sqlite is a tuning database of format 99" in errors
    assert store.path.read_bytes() == before


@pytest.mark.parametrize(
    ("pragma", "complaint"),
    [("max_page_count = 1", "disk is full); set ZYXC_CACHE"), ("query_only = 1", "cannot write")],
)
def test_a_merge_that_cannot_be_kept_fails(run, store, tmp_path, monkeypatch, pragma, complaint):
    def hindered(uri):
        connection = opened(uri)
        connection.execute(f"PRAGMA {pragma}")
        return connection

    store.add(SAMPLE)
    long = dataclasses.replace(SAMPLE[1], identity="z", detail="long " * 10_000)
    exchange.write(tmp_path / "file", [SEARCH, long])
    opened = store_module._open
    monkeypatch.setattr(store_module, "_open", hindered)
    status, _, errors = run("merge", tmp_path / "file")
    assert status == 1 and complaint in errors and store.everything() == SAMPLE


def test_the_list_shows_times_and_gains_and_keeps_text_as_text(run, store):
    kernel = dataclasses.replace(SAMPLE[0].kernel, key="1-odd", description="[bold]\x1b[2J")
    store.add([*RECORDS, dataclasses.replace(SAMPLE[0], kernel=kernel, identity="z")])
    lines = [" ".join(line.split()) for line in run("list")[1].splitlines()]
    assert f"c: {DEVICE.description} [f00d, seeds only]: 4 trials and 1 search" in lines
    assert lines[-2:] == [
        r"[bold]\x1b[2J 1 0 2.0 us 1.00x",
        "add: F32[64, 10] -> F32[64] 3 1 1.0 us 2.00x",
    ]
    assert "1 more" in run("list", "--limit", 1)[1]


def test_the_list_does_not_show_the_time_of_code_that_has_been_replaced(run, store):
    again = dataclasses.replace(SAMPLE[2], seconds=5e-6, finished=9.0, identity="z", code="new")
    store.add([*SAMPLE, again])
    assert run("list")[1].split()[-5:-1] == ["3", "0", "5.0", "us"]


def test_prune_removes_only_what_it_is_asked_to(run, store):
    def trial(identity, key, device=DEVICE, days=0, code=""):
        kernel, then = dataclasses.replace(SAMPLE[0].kernel, key=key), time.time() - days * 86400
        return dataclasses.replace(
            SAMPLE[0], kernel=kernel, device=device, finished=then, identity=identity, code=code
        )

    def left_after(*options):
        assert run("prune", *options)[0] == 0
        return "".join(sorted(record.identity for record in store.everything()))

    here = Device(backend_for("c", settings.current()).fingerprint, "c", "")
    store.add([trial("a", "x", days=1, code="old"), trial("c", "x", code="new")])
    store.add([trial("b", "y", days=9)])
    store.add([trial("d", "pattern-x", here, days=9), trial("e", "pattern-x", here)])
    assert left_after("--dry-run", "--older-than", 0) == "abcde"
    assert left_after() == "bcde"
    assert left_after("--older-than", 7) == "cde"
    assert left_after("--other-devices") == "de"


@pytest.mark.unsampled
def test_every_device_of_this_machine_is_its_own(run, store, gpu, monkeypatch):
    for name in ("c", gpu):
        device = Device(backend_for(name, settings.current()).fingerprint, name, "")
        store.add([dataclasses.replace(SEARCH, program="x", device=device, identity=name)])
    assert run("list")[1].count("this machine") == 2
    assert run("prune", "--other-devices")[0] == 0
    monkeypatch.setenv("CC", "no-such-compiler")
    status, _, error = run("prune", "--other-devices")
    assert status == 1 and "c runs no kernels" in error
    assert len(store.everything()) == 2


def test_prune_brings_the_files_within_the_limit(run, empty_cache, monkeypatch):
    (empty_cache / "binaries").mkdir(parents=True)
    os.utime(shutil.copy(EXPORTED, empty_cache / "binaries"), (0, 0))
    assert run("prune")[0] == 0 and os.listdir(empty_cache / "binaries")
    monkeypatch.setenv("ZYXC_CACHE_LIMIT", "1K")
    assert run("prune")[0] == 0 and not os.listdir(empty_cache / "binaries")
