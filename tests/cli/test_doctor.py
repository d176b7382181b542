import json
import re
import sqlite3
import subprocess
import sys

import pytest

from tests.cli.running import strict_outcome_of
from zyxc.backends.c import toolchain
from zyxc.backends.devices import ON_HOST
from zyxc.cli.doctor import probes


@pytest.fixture
def doctor(capfd, empty_cache, monkeypatch):
    monkeypatch.setattr(probes, "BACKENDS", ON_HOST)  # GPUs take seconds each.

    def doctor(*arguments):
        code, output, errors = strict_outcome_of(capfd, "doctor", *arguments)
        return code, json.loads(output) if arguments else output, errors

    return doctor


def backends(checkup):
    return {backend["name"]: backend for backend in checkup["backends"]}


def test_a_sound_machine_passes_and_its_cache_is_left_alone(doctor, empty_cache):
    code, checkup, errors = doctor("--json")
    assert (code, errors, checkup["problems"]) == (0, "", [])
    assert [each["problem"] for each in checkup["backends"]] == [None, None]
    assert list(backends(checkup)) == ["c", "reference"]
    assert checkup["cpu"]["model"] in backends(checkup)["c"]["devices"][0]
    assert {"sse2", "neon"} & set(checkup["cpu"]["features"])
    assert sum(compiler["used"] for compiler in checkup["compilers"]) == 1
    assert checkup["settings"]["cache"] == {"value": str(empty_cache), "origin": "ZYXC_CACHE"}
    assert not empty_cache.exists()


def test_plug_ins_load_in_the_worker_that_tries_devices(doctor, monkeypatch):
    monkeypatch.setattr(probes, "ON_HOST", ())
    monkeypatch.setattr(probes.Examiner, "devices", lambda _: {"c": ""})
    code, checkup, errors = doctor("--json")
    assert (code, errors, checkup["warnings"]) == (0, "", [])


def test_the_text_shows_paths_as_they_are(doctor, tmp_path, monkeypatch):
    folder = tmp_path / "[red]"
    (folder / "plans").mkdir(parents=True)
    (folder / "plans" / "one").write_bytes(bytes(3072))
    monkeypatch.setenv("ZYXC_CACHE", str(folder))
    monkeypatch.setenv("ZYXC_THRAEDS", "1")
    code, output, _ = doctor()
    assert code == 0
    assert "[red]" in output
    assert "plans 3 KiB" in output
    assert "Warning: ZYXC_THRAEDS is no setting" in output
    assert "No problems found." in output


def test_with_no_compiler_it_says_how_to_get_one(tmp_path):
    script = "import sys; sys.modules['ziglang'] = None; import zyxc.cli; zyxc.cli.main()"
    environment = {"PATH": "", "ZYXC_CACHE": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
    environment["ZYXC_BACKEND"] = "c"
    command = [sys.executable, "-c", script, "doctor", "--json"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    found = backends(json.loads(result.stdout))
    assert result.returncode == 1
    assert (found["c"]["devices"], found["reference"]["problem"]) == ([], None)
    assert found["c"]["fix"] == 'run `pip install ".[cc]"` in zyxc\'s folder'
    # With no linker, PoCL aborts, and may say so first.
    last_line = result.stderr.splitlines()[-1]
    assert re.fullmatch("zyxc: error: .*no usable C compiler.*pip install.*", last_line)


def test_a_gpu_is_checked(doctor, gpu, monkeypatch):
    monkeypatch.setattr(probes, "BACKENDS", [gpu])
    code, checkup, _ = doctor("--json")
    found = backends(checkup)[gpu]
    assert (code, found["default"], found["problem"], len(found["devices"])) == (0, True, None, 1)


@pytest.mark.parametrize(
    ("driver", "finding"),
    [
        ("import os; os.abort()", "a driver crashed (Abort"),
        ("import signal; signal.raise_signal(signal.SIGALRM)", "a driver gave no answer"),
        ("raise OSError('bad ELF header')", "bad ELF header"),
    ],
)
def test_a_broken_driver_is_a_finding(doctor, driver, finding, tmp_path, monkeypatch):
    (tmp_path / "pyopencl.py").write_text(driver)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("ZYXC_BACKEND", "opencl")
    monkeypatch.setattr(probes, "BACKENDS", ["opencl", "reference"])
    code, checkup, _ = doctor("--json")
    assert code == 1
    assert finding in checkup["problems"][0]
    assert finding in checkup["unavailable"]["opencl"]
    assert backends(checkup)["reference"]["problem"] is None


@pytest.mark.parametrize(("default", "status"), [("c", 1), ("reference", 0)])
def test_a_broken_backend_fails_only_if_it_is_the_default(doctor, monkeypatch, default, status):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("ZYXC_BACKEND", default)
    code, checkup, _ = doctor("--json")
    assert code == status
    assert backends(checkup)["c"]["fix"] == "correct or remove CC"
    assert "no-such-compiler" in checkup["compilers"][0]["problem"]


def test_a_compiler_that_gives_wrong_code_is_caught(doctor, monkeypatch):
    build = toolchain.Toolchain.build

    def halve(self, source, *rest):
        build(self, source.replace("zx_tanh(v", "0.5f * zx_tanh(v"), *rest)

    monkeypatch.setattr(toolchain.Toolchain, "build", halve)
    code, checkup, _ = doctor("--json")
    assert code == 1
    assert "wrong by" in backends(checkup)["c"]["problem"]


@pytest.mark.parametrize(
    ("variable", "value", "valid"),
    [("ZYXC_THREADS", "many", "from 1 to"), ("ZYXC_BACKEND", "tpu", "use c, .* or reference")],
)
def test_a_bad_setting_is_a_finding(doctor, monkeypatch, variable, value, valid):
    monkeypatch.setenv(variable, value)
    code, checkup, _ = doctor("--json")
    assert code == 1
    assert re.match(f"{variable} is '{value}'.*{valid}", checkup["problems"][0])


def newer(path):
    connection = sqlite3.connect(path)
    connection.execute("PRAGMA user_version = 999")
    connection.close()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(newer, "format 999"), (lambda path: path.write_text("junk" * 100), "cannot be read")],
)
def test_an_unusable_database_is_named_and_left(doctor, empty_cache, spoil, message):
    empty_cache.mkdir()
    spoil(path := empty_cache / "tuning.sqlite")
    before = path.read_bytes()
    code, _, errors = doctor("--json")
    assert code == 1
    assert message in errors
    assert (list(empty_cache.iterdir()), path.read_bytes()) == ([path], before)


def test_a_file_in_the_place_of_the_cache_is_a_problem(doctor, empty_cache):
    empty_cache.touch()
    code, _, errors = doctor()
    assert code == 1
    assert f"{empty_cache} is a file" in errors
