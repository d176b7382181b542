import re

import pytest

from zyxc import BackendError, SettingError, Tape, Tensor, settings


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("ZYXC_TUNE")
    monkeypatch.delenv("ZYXC_BACKEND")
    path = settings.config_file()
    if not path.is_relative_to(tmp_path):
        pytest.skip("this platform does not follow XDG_CONFIG_HOME")
    path.parent.mkdir()
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_file_reads_the_same_however_it_was_saved(config, encoding, newline):
    text = '# café\nthreads = 3\n\nZYXC_TUNE = "1.5"\nDebug = 6\nbackend = "reference"\n'
    config.write_text(text, encoding=encoding, newline=newline)
    found = settings.current()
    assert (found.threads, found.tune, found.debug, found.backend) == (3, 1.5, 6, "reference")


def test_a_file_that_is_not_text_is_named_with_its_line(config):
    config.write_text("threads = 3\n# café", encoding="latin-1")
    with pytest.raises(SettingError, match=r"config\.toml, line 2: this is not UTF-8 text"):
        settings.current()


def test_a_variable_outranks_the_file_unless_it_is_empty(config, monkeypatch):
    config.write_text("threads = 3\ntune = 2")
    monkeypatch.setenv("ZYXC_THREADS", " 5 ")
    monkeypatch.setenv("ZYXC_TUNE", "")
    assert (settings.current().threads, settings.current().tune) == (5, 2)
    assert settings.origins()["tune"] == f"tune in {config}"


def test_a_relative_cache_in_the_file_lies_beside_it(config, monkeypatch):
    monkeypatch.delenv("ZYXC_CACHE")
    config.write_text('cache = "kept"')
    assert settings.current().cache == config.parent / "kept"


@pytest.mark.parametrize(
    ("variable", "value", "valid"),
    [
        ("ZYXC_THREADS", "0", "from 1 to 256"),
        ("ZYXC_THREADS", "1.5", "from 1 to 256"),
        ("ZYXC_TUNE", "inf", "seconds, 0 or more"),
        ("ZYXC_DEBUG", "32", r"1 \(devices\).* 16 \(source\)"),
        ("ZYXC_DEBUG", "yes", r"1 \(devices\)"),
        ("ZYXC_CACHE", "~nobody-by-this-name/cache", "folder"),
        ("CC", "'gcc", "quoted as in a shell"),
    ],
)
def test_a_bad_variable_is_named_with_its_valid_values(monkeypatch, variable, value, valid):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingError, match=f"{variable} is {re.escape(repr(value))}.*{valid}"):
        settings.current()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("threads = -1", "threads in .*config.toml is '-1'.*from 1 to"),
        ("thread = 1", "'thread'; the settings are .*threads"),
        ('cc = ["gcc"]', "cc in .*a number or to text"),
        ("threads 4", "cannot read .*config.toml.*line 1"),
    ],
)
def test_a_bad_entry_is_named_with_its_file(config, text, message):
    config.write_text(text)
    with pytest.raises(SettingError, match=message):
        settings.current()


def test_a_bad_backend_in_the_file_is_not_blamed_on_the_variable(config):
    config.write_text('backend = "tpu"')
    with pytest.raises(BackendError, match=r"backend in .*config.toml is 'tpu'.*use c, "):
        freeze()


def freeze():
    x = Tensor.ones(8, 8)
    with Tape(x) as tape:
        return tape.freeze([(x * 3).exp()])


SIGNS = {1: "device c is", 2: "planned in", 4: "E-graph: ", 8: "# mul+exp", 16: "void kernel("}


@pytest.mark.parametrize("bits", [0, *SIGNS, 31])
def test_each_debug_bit_prints_its_topic_even_for_a_stored_plan(
    bits, empty_cache, monkeypatch, capsys
):
    freeze()
    monkeypatch.setenv("ZYXC_DEBUG", str(bits))
    freeze()
    output, errors = capsys.readouterr()
    assert not output
    assert sum(bit for bit, sign in SIGNS.items() if sign in errors) == bits
