"""The cache of binaries and plans: its limit and its privacy."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import processes
from zyxc import BackendError, SettingError, ZyxcWarning, settings
from zyxc.backends import cache
from zyxc.backends.cache import Cache

BLOCK = 4096


def age(root, seconds):
    for path in root.rglob("*"):
        os.utime(path, (then := path.stat().st_mtime - seconds, then))


def test_the_least_recently_used_files_leave_and_records_never_do(tmp_path):
    (tmp_path / "tuning.sqlite").write_bytes(bytes(100 * BLOCK))
    binaries, plans = (Cache(tmp_path, name, 10 * BLOCK) for name in cache.FOLDERS)
    for number in range(40):
        (plans if number % 2 else binaries).write(str(number), b"contents")
        assert binaries.read("0") == b"contents"
        age(tmp_path, 3600)
    kept = sorted(int(entry.path.name) for entry in cache.entries(tmp_path))
    assert 8 <= len(kept) <= 10 and kept == [0, *range(41 - len(kept), 40)]
    assert (tmp_path / "tuning.sqlite").stat().st_size == 100 * BLOCK


def test_files_in_use_stay_even_beyond_the_limit(tmp_path):
    binaries = Cache(tmp_path, "binaries", 1)
    for name in "abc":
        binaries.write(name, b"contents")
    assert [entry.used > time.time() - 600 for entry in cache.entries(tmp_path)] == [True] * 3


@pytest.mark.parametrize(("text", "nbytes"), [("500M", 500 << 20), ("1.5 gib", 3 << 29), ("9", 9)])
def test_the_limit_is_a_setting(text, nbytes, monkeypatch):
    monkeypatch.setenv("ZYXC_CACHE_LIMIT", text)
    assert settings.current().cache_limit == nbytes
    monkeypatch.setenv("ZYXC_CACHE_LIMIT", f"-{text}")
    with pytest.raises(SettingError, match=r"ZYXC_CACHE_LIMIT .* such as 500M"):
        settings.current()


def test_it_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        Cache(tmp_path / "cache", "plans", BLOCK).write("key", b"contents")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


@pytest.mark.parametrize("opened", ["binaries", "binaries/key"])
def test_what_others_could_have_changed_is_made_again(tmp_path, opened, monkeypatch):
    binaries = Cache(tmp_path, "binaries")
    binaries.write("key", b"theirs")
    (tmp_path / opened).chmod(0o777)
    monkeypatch.setattr(cache, "_writable", {})  # as in a new process
    with pytest.warns(ZyxcWarning, match="another user could have changed"):
        assert binaries.read("key") is None
    binaries.write("key", b"ours")
    assert binaries.read("key") == b"ours"


def fill(monkeypatch, folder):
    def write_bytes(path, contents):
        if path.is_relative_to(folder):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(path, contents)

    original = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", write_bytes)


def test_a_disk_that_fills_up_is_reported_once_and_still_read(tmp_path, monkeypatch):
    plans = Cache(tmp_path, "plans")
    plans.write("early", b"kept")
    fill(monkeypatch, tmp_path)
    with pytest.warns(ZyxcWarning, match="No space left on device.*set ZYXC_CACHE") as caught:
        plans.write("late", b"contents")
        Cache(tmp_path, "binaries").write("later", b"")
    assert len(caught) == len(cache.entries(tmp_path)) == 1
    assert (plans.read("early"), plans.read("late")) == (b"kept", b"contents")


def test_with_no_room_anywhere_both_folders_are_named(tmp_path, monkeypatch):
    fill(monkeypatch, "/")
    with pytest.warns(ZyxcWarning), pytest.raises(BackendError, match="ZYXC_CACHE and TMPDIR"):
        Cache(tmp_path, "plans").write("key", b"contents")


WORK = """
    import json, os, warnings
    import numpy as np
    import zyxc
    from zyxc import Tensor

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        zyxc.save_weights(os.environ["SAVED"], {"w": Tensor(np.ones((5, 1 << 20), "f")) * 2 + 1})
        sums = [zyxc.jit(lambda x: (x * n).sum(), tune=0.5)(Tensor.ones(99)).item() for n in (2, 3)]
    saved = float(zyxc.load_weights(os.environ["SAVED"])["w"].numpy().max())
    print(json.dumps([saved, sums, [str(each.message) for each in caught]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs LD_PRELOAD")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("WRITE_ERROR=ENOSPC", "No space left"),
        ("LOCK_ERROR=ENOLCK", "no locks"),
        ("LOCK_ERROR=ENOSYS", "no locks"),
    ],
)
def test_work_goes_on_without_a_file_system_that_fails(tmp_path, empty_cache, fault, cause):
    source, library = Path(__file__).with_name("failing_disk.c"), tmp_path / "failing_disk.so"
    flags = "-shared", "-fPIC", f"-D{fault}", f'-DFOLDER="{empty_cache}"'
    subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True)
    saved, sums, warned = processes.run(WORK, LD_PRELOAD=str(library), SAVED=str(tmp_path / "w"))
    assert (saved, sums) == (3, [198, 297])
    assert len(warned) == 1 and cause in warned[0]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"x" + b[1:]])
def test_a_damaged_file_is_a_miss_until_it_is_written_again(tmp_path, damage):
    plans = Cache(tmp_path, "plans")
    plans.write("key", b"contents")
    path, _ = plans.find("key")
    path.write_bytes(damage(path.read_bytes()))
    assert plans.read("key") is None
    plans.write("key", b"")
    assert plans.read("key") == b""


def test_a_folder_that_cannot_be_made_is_reported_and_done_without(tmp_path):
    (tmp_path / "file").touch()
    plans = Cache(tmp_path / "file" / "cache", "plans")
    assert plans.read("key") is None
    with pytest.warns(ZyxcWarning, match="set ZYXC_CACHE"):
        plans.write("key", b"contents")
    assert plans.read("key") == b"contents"


def test_a_file_system_without_permissions_is_reported_and_done_without(tmp_path, monkeypatch):
    def open_to_all(dir):
        file = (dir / "probe").open("wb")
        os.fchmod(file.fileno(), 0o777)
        return file

    monkeypatch.setattr(cache.tempfile, "TemporaryFile", open_to_all)
    plans = Cache(tmp_path, "plans")
    with pytest.warns(ZyxcWarning, match="cannot keep files private.*set ZYXC_CACHE"):
        plans.write("key", b"contents")
    assert plans.read("key") == b"contents" and cache.entries(tmp_path) == []
