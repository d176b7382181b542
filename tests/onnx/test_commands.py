"""`zyxc run`, and ONNX files as the target of other commands."""

import functools
import os

import numpy as np
import onnx
import pytest

import zyxc
from tests.cli.running import outcome_of
from tests.onnx.models import floats, parsed

TEXT = """f (float[n, 3] x, int64[n] rows) => (float[n, 2] y, float[n, 2] file) {
    y = MatMul(x, weight)
    file = Gather(y, rows)
}"""
BOTH = "--input", "x=x.npy", "--input", "rows=rows.npy"


@pytest.fixture
def zyxc_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(TEXT, weight=floats(3, 2)), "m.onnx")
    np.save("x.npy", np.asfortranarray(floats(4, 3).astype(">f4")))
    np.save("rows.npy", np.array([3, 2, 1, 0]))
    return functools.partial(outcome_of, capsys)


def test_run_shows_and_saves_the_outputs(zyxc_command):
    expected = floats(4, 3) @ floats(3, 2)
    status, shown, _ = zyxc_command("run", "m.onnx", *BOTH)
    assert status == 0 and "y: F32[4, 2]" in shown and f"{expected[0, 0]:.7f}"[:5] in shown
    assert zyxc_command("run", "m.onnx", *BOTH, "-o", "out.npz")[0] == 0
    with np.load("out.npz") as saved:
        np.testing.assert_allclose(saved["y"], expected, atol=1e-6)
        np.testing.assert_allclose(saved["file"], expected[::-1], atol=1e-6)


def test_math_reaches_the_plan(zyxc_command, monkeypatch):
    monkeypatch.setenv("ZYXC_DEBUG", "4")
    monkeypatch.setenv("ZYXC_BACKEND", "c")
    for command in (["run"], ["explain"], ["tune", "--budget", 0.1], ["export", "-o", "out"]):
        status, _, plans = zyxc_command(*command, "m.onnx", *BOTH, "--math", "fast")
        assert status == 0 and "Math: fast" in plans and "Math: strict" not in plans
    assert "Math: strict" in zyxc_command("run", "m.onnx", *BOTH)[2]
    assert zyxc_command("run", "m.onnx", "--math", "quick")[0] == 2


def test_one_input_and_one_output_need_no_names(zyxc_command):
    onnx.save(parsed("f (float[4, 3] a) => (float[4, 3] b) { b = Neg(a) }"), "neg.onnx")
    assert zyxc_command("run", "neg.onnx", "-i", "x.npy", "-o", "out.npy")[0] == 0
    assert np.load("out.npy").tolist() == (-floats(4, 3)).tolist()


@pytest.mark.parametrize(
    ("given", "file"),
    [
        ("runs/lr=0.1/x.npy", "runs/lr=0.1/x.npy"),
        ("a=runs/lr=0.1/x.npy", "runs/lr=0.1/x.npy"),
        ("epoch=3.npy", "epoch=3.npy"),
        ("./a=x.npy", "a=x.npy"),
    ],
)
def test_a_path_may_hold_an_equals_sign(zyxc_command, given, file):
    onnx.save(parsed("f (float[2] a) => (float[2] b) { b = Neg(a) }"), "neg.onnx")
    os.makedirs("runs/lr=0.1")
    np.save(file, np.float32([1, 2]))
    status, _, errors = zyxc_command("run", "neg.onnx", "-i", given, "-o", "out.npy")
    assert (status, errors, np.load("out.npy").tolist()) == (0, "", [-1, -2])
    assert "lr=0.2/x.npy" in zyxc_command("run", "neg.onnx", "-i", "runs/lr=0.2/x.npy")[2]
    assert "'typo'" in zyxc_command("run", "neg.onnx", "-i", "typo=x.npy")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run m.onnx -i x=x.npy", "'rows' is missing"),
        ("run m.onnx -i x.npy", "--input takes NAME=FILE.npy"),
        ("run m.onnx -i x=x.npy -i x=x.npy", "gives 'x' twice"),
        ("run m.onnx -i x=m.onnx", "m.onnx is no whole .npy file"),
        ("run m.onnx -i x=gone.npy", "gone.npy"),
        ("run m.onnx -i x=x.npy -i rows=far.npy", "index 9 is out of range"),
        ("run m.onnx -i x=rows.npy -i rows=rows.npy", "'x' is F32[n, 3], got I64[4]"),
        ("run m.onnx -o out.npy", "--output needs an .npz file"),
        ("run x.npy", "no ONNX file"),
        ("explain m.onnx --dim m=2", "no dimension 'm'; they have n"),
        ("explain m.onnx --dim n=two", "needs a whole number"),
        ("explain x.npy --dim n=2", "are for ONNX models"),
    ],
)
def test_a_mistake_is_one_line(zyxc_command, arguments, message):
    np.save("far.npy", np.array([0, 0, 0, 9]))
    status, _, errors = zyxc_command(*arguments.split())
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors


@pytest.mark.parametrize(
    ("options", "rows", "warns"),
    [(["--dim", "n=7"], 7, False), (BOTH[:2], 4, False), ([], 1, True)],
)
def test_explain_takes_sizes_from_options_and_files(zyxc_command, options, rows, warns):
    status, shown, errors = zyxc_command("explain", "m.onnx", *options)
    assert status == 0 and f"F32[{rows}, 2]" in shown
    assert ("is taken to be 1" in errors) == warns


@pytest.mark.parametrize("backend", ["c"], indirect=True)
def test_a_later_load_gets_the_plan_that_tune_found(zyxc_command, backend, empty_cache):
    status, shown, _ = zyxc_command("tune", "m.onnx", "--dim", "n=4", "--budget", "1")
    assert status == 0 and "m.onnx: tuning" in shown
    stored = set(empty_cache.glob("plans/**/*"))
    (y, _) = zyxc.onnx.load("m.onnx")(rows=np.load("rows.npy"), x=np.load("x.npy"))
    np.testing.assert_allclose(y.numpy(), floats(4, 3) @ floats(3, 2), atol=1e-6)
    assert stored and set(empty_cache.glob("plans/**/*")) == stored


@pytest.mark.parametrize("backend", ["c"], indirect=True)
def test_export_takes_a_model(zyxc_command, backend):
    status, shown, _ = zyxc_command("export", "m.onnx", "--dim", "n=4", "-o", "out")
    assert status == 0 and "(F32[4, 3], I64[4]) -> (F32[4, 2], F32[4, 2])" in shown


def test_a_model_that_runs_in_parts_is_not_taken_for_its_first(zyxc_command):
    text = "f (float[4] x) => (int64[1, ?] y) { r = Relu(x) y = NonZero(r) }"
    onnx.save(parsed(text), "parts.onnx")
    status, _, errors = zyxc_command("explain", "parts.onnx")
    assert status == 1 and "has no single plan" in errors
