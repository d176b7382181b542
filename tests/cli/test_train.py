import functools
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.cli.running import strict_outcome_of
from tests.cli.stripes import write_stripes
from tests.io.idx_files import write
from zyxc.cli.train import datasets


@pytest.fixture
def run(capfd):
    return functools.partial(strict_outcome_of, capfd, "train")


def accuracy(output):
    return float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1])


def test_digits_are_learnt_outside_the_checkout(tmp_path):
    command = [sys.executable, "-m", "zyxc", "train"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "4,000 to train, 1,000 held out" in output
    assert "784-128-10" in output
    assert accuracy(output) >= 91
    last = r"accuracy: .*\nStep time: .*s, against .* (\d+) unfused, untuned kernels \(.*x\)\n$"
    assert int(re.search(last, output)[1]) > 2 * int(re.search(r"; (\d+) kernels", output)[1])
    assert output.isascii()
    assert "\x1b" not in output


def test_digits_do_not_import_mlxtend():
    assert set(datasets.digits().held_out.labels) == set(range(10))
    assert "mlxtend" not in sys.modules


def test_the_planner_can_choose_the_device(run, tmp_path):
    write_stripes(tmp_path, "train", 200)
    code, output, _ = run("--data", tmp_path, "--learning-rate", 0.02, "--device", "auto")
    assert code == 0 and "The planner chose " in output
    assert accuracy(output) == 100


def test_idx_files_of_any_size_and_labels_are_learnt(run, tmp_path, backend):
    folder = tmp_path / "[red] :smile:"
    write_stripes(folder, "train", 200)
    write_stripes(folder, "t10k", 31)
    code, output, _ = run("--data", folder, "--hidden", 9, "--learning-rate", 0.02)
    assert code == 0
    assert f"{folder}, 200 to train, 31 held out" in output
    assert "15-9-3" in output
    assert accuracy(output) == 100


def test_without_test_files_a_fifth_is_held_out(run, tmp_path):
    write_stripes(tmp_path, "train", 30)
    code, output, _ = run("--data", tmp_path, "--epochs", 1)
    assert code == 0
    assert "24 to train, 6 held out" in output
    assert "batches of 24" in output


def test_the_seed_decides_the_losses(run, tmp_path):
    write_stripes(tmp_path, "train", 30)
    first, again, other = (
        re.findall(r"loss [\d.]+", run("--data", tmp_path, "--epochs", 2, "--seed", seed)[1])
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("terminal", [False, True])
def test_tuning_shows_progress_and_both_plans(run, tmp_path, empty_cache, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    write_stripes(tmp_path, "train", 30)
    code, output, _ = run("--data", tmp_path, "--epochs", 1, "--tune", 2)
    assert code == 0
    assert "Tuning (" in output
    assert re.search(r"Plan: .*; greedy plan: ", output)
    assert ("\x1b" in output) == terminal


def truncate(folder):
    path = folder / "train-labels-idx1-ubyte"
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (truncate, "train-labels-idx1-ubyte is truncated"),
        (lambda folder: [path.unlink() for path in folder.iterdir()], "no training files"),
        (lambda folder: folder.rename(folder.with_name("moved")), "is not a folder"),
        (lambda folder: write_stripes(folder, "test", 6, width=4), "must be the same"),
        (lambda folder: write_stripes(folder, "test", 0), "no pixels to test on"),
        (lambda folder: write_stripes(folder, "train", 1), "no pixels to train on"),
        (
            lambda folder: write(folder / "train-images-idx3-ubyte.gz", np.full((30, 2), np.nan)),
            "NaN or infinite",
        ),
    ],
)
def test_bad_data_fails_with_one_line(run, tmp_path, spoil, message):
    write_stripes(tmp_path / "data", "train", 30)
    spoil(tmp_path / "data")
    code, _, errors = run("--data", tmp_path / "data")
    assert code == 1
    assert re.fullmatch(f"zyxc: error: .*{message}.*\n", errors)


def test_missing_digits_say_how_to_get_them(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlxtend", None)
    code, _, errors = run()
    assert code == 1
    assert re.fullmatch("zyxc: error: .*pip install mlxtend.*\n", errors)


def test_divergence_is_a_failure(run, tmp_path):
    write_stripes(tmp_path, "train", 30)
    code, _, errors = run("--data", tmp_path, "--learning-rate", 1e30)
    assert code == 1
    assert "lower --learning-rate" in errors


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("epochs", 0),
        ("batch-size", -1),
        ("learning-rate", "nan"),
        ("tune", -1),
        ("tune", "nan"),
        ("math", "quick"),
    ],
)
def test_bad_options_are_refused(run, option, value):
    code, _, errors = run(f"--{option}", value)
    assert code != 0
    assert option in errors


def test_the_cnn_learns_on_the_device_that_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "reference")
    write_stripes(tmp_path, "train", 200)
    options = ["--model", "cnn", "--device", "cpu", "--learning-rate", 0.02]
    code, output, _ = run("--data", tmp_path, *options)
    assert code == 0
    assert "conv8-conv16-32-128-3, Adam, batches of 64, on c\n" in output
    assert "greedy plan" in output
    assert accuracy(output) == 100


def test_the_cnn_needs_rows_and_columns(run, tmp_path):
    write_stripes(tmp_path, "train", 30)
    write(tmp_path / "train-images-idx3-ubyte.gz", np.ones((30, 15), np.uint8))
    code, _, errors = run("--data", tmp_path, "--model", "cnn")
    assert code == 1
    assert "use --model mlp" in errors


def test_away_from_a_terminal_tui_gives_plain_lines(run, tmp_path):
    write_stripes(tmp_path, "train", 30)
    _, output, _ = run("--data", tmp_path, "--tui", "--epochs", 3, "--device", "reference")
    assert len(re.findall(r"Epoch .* loss .* accuracy .* images/s\n", output)) == 3
    assert "\x1b" not in output
