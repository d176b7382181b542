import functools
import re

import pytest

from tests.cli.running import outcome_of


@pytest.fixture
def run(capsys):
    return functools.partial(outcome_of, capsys)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("trian", 2, "trian"),
        ("train --epoch", 2, "--epoch.*zyxc train --help"),
        ("train --model rnn", 2, "'mlp', 'cnn'"),
        ("train --device tpu", 1, "'tpu'.*wgpu, tenstorrent or reference"),
        ("explain", 2, "TARGET"),
        ("explain absent.py", 1, "absent.py"),
        ("explain absent.py --tune nan", 1, "tune is nan"),
        ("explain absent.py --html absent/page.html", 1, "no folder to write in"),
    ],
)
def test_a_failure_is_one_line(run, command, status, message):
    code, _, errors = run(*command.split())
    assert code == status
    assert re.fullmatch(f"zyxc: error: .*{message}.*\n", errors)


def test_a_compilers_many_lines_become_one(run, monkeypatch, empty_cache):
    monkeypatch.setenv("CC", "cc -Dzx_f32=")
    code, _, errors = run("train")
    assert code == 1
    assert re.fullmatch("zyxc: error: .*could not compile.*error.*\n", errors)


@pytest.mark.parametrize("command", ["train", "doctor", "explain", "tune", "run", "export", "db"])
def test_each_command_has_its_help(run, command):
    status, output, errors = run(command, "--help")
    assert (status, errors) == (0, "") and f"zyxc {command}" in output


def test_no_arguments_give_the_help(run):
    _, output, errors = run()
    assert all(command in output for command in ("train", "doctor", "explain"))
    assert not errors
