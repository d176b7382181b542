"""The config file and the variables."""

import json
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.readers.damage import bounded, damaged_bytes, fuzzing, json_values, texts
from zyxc import BackendError, SettingError, settings
from zyxc.backends.devices import canonical_device

FILE = b'threads = 4\ntune = 1.5\ncache = "~/zyxc"\ncache_limit = "2G"\ncc = "cc -O2"\ndebug = 0\n'
words = st.sampled_from(
    ["nan", "-inf", "1e999", "1e300", "0x10", "1_0", "٣", "²", "9" * 5000, "~nobody/x", "'", "c:²"]
)
values = json_values.map(json.dumps) | words | words.map(json.dumps) | st.just("1979-05-27")
entries = st.dictionaries(st.sampled_from(sorted(settings.VARIABLES)), values, max_size=3)
files = entries.map(lambda given: "".join(f"{k} = {v}\n" for k, v in given.items()).encode())


@pytest.fixture
def config(tmp_path, monkeypatch):
    for variable in settings.VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(settings, "config_file", lambda: tmp_path / "config.toml")
    yield tmp_path / "config.toml"
    settings._resolve.cache_clear()


def assert_refused_or_sound():
    settings._resolve.cache_clear()
    with bounded(SettingError, BackendError):
        found = settings.current()
        assert 1 <= found.threads <= settings.MAX_THREADS and found.cache_limit > 0
        assert found.cache.is_absolute() and 0 <= (found.tune or 0) < float("inf")
        assert canonical_device(found.backend or "c")


def test_the_undamaged_file_is_read(config):
    config.write_bytes(FILE)
    settings._resolve.cache_clear()
    found = settings.current()
    assert (found.threads, found.tune, found.cc, found.debug) == (4, 1.5, "cc -O2", 0)
    assert (found.cache, found.cache_limit) == (Path.home() / "zyxc", 2 << 30)


@fuzzing(200)
@given(files | damaged_bytes(FILE))
@example(b"threads = " + b"[" * 5000)
@example(b"threads = 0x" + b"f" * 5000)
@example(b"threads = [0x" + b"f" * 5000 + b"]")
def test_any_file_is_refused_or_gives_sound_settings(config, contents):
    config.write_bytes(contents)
    assert_refused_or_sound()


@fuzzing(150)
@given(st.sampled_from(sorted(settings.VARIABLES.values())), texts | words)
def test_so_does_any_variable(config, variable, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(variable, text.replace("\0", ""))
        assert_refused_or_sound()


def test_old_line_ends_make_no_difference(config):
    config.write_bytes(b'threads = 3\rcc = "a = b"\r')
    settings._resolve.cache_clear()
    assert (settings.current().threads, settings.current().cc) == (3, "a = b")


def test_a_setting_that_is_made_twice_is_refused(config):
    config.write_text("threads = 2\nZYXC_THREADS = 3\n")
    settings._resolve.cache_clear()
    with pytest.raises(SettingError, match="sets threads twice"):
        settings.current()
