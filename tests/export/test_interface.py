"""The C interface of an exported model, and its weights file."""

import shutil
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.availability import unavailable
from tests.export.programs import STRICT, build, exported, run, run_on, status_of
from tests.manual.pages import code_of
from zyxc import DType, Tape, Tensor, nn, optim
from zyxc.export import text

HERE = Path(__file__).parent


def ramp(*shape):
    return Tensor((np.arange(np.prod(shape)) % 7 / 8).astype(np.float32).reshape(shape))


def test_training_and_inference_share_a_threaded_cpp_program(tmp_path, monkeypatch):
    if not shutil.which("c++"):
        unavailable("there is no C++ compiler")
    monkeypatch.setenv("ZYXC_THREADS", "2")
    network = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.25), nn.Linear(8, 3))
    optimizer, batch = optim.Adam(0.1), [ramp(4, 5), Tensor([1] * 4)]
    with Tape(network) as tape:
        loss = network(batch[0]).cross_entropy(batch[1])
        optimizer.update(network, tape.gradient(loss, network))
        train = tape.freeze([loss], inputs=batch, device="c")
    train.replay(batch)
    layer, x = nn.Linear(128, 128), ramp(64, 128)
    with Tape(x) as tape:
        infer = tape.freeze([layer(x)], device="c")
    folder = exported(train, tmp_path / "out", "--name", "train")
    exported(infer, folder, "--name", "layer")
    assert "LAYER_THREADS 2" in (folder / "layer.h").read_text()

    source = HERE / "two_models.cpp"
    subprocess.run(["c++", *STRICT, "-I.", "-c", source, "-o", "own.o"], cwd=folder, check=True)
    subprocess.run(["cc", "-c", *folder.glob("*.c")], cwd=folder, check=True)
    subprocess.run(["c++", *sorted(folder.glob("*.o")), "-pthread"], cwd=folder, check=True)
    result = run(folder)
    assert (result.returncode, result.stderr) == (0, "")
    losses = [train.replay(batch)[0].item() for _ in range(6)]
    last = infer.replay([x])[0][-1, -1].item()
    assert list(map(float.fromhex, result.stdout.split())) == [*losses, last, last]
    assert len(set(losses)) == 6
    assert [path.name for path in folder.glob("checkpoint*")] == ["checkpoint"]


@pytest.fixture(scope="module")
def scaling(tmp_path_factory):
    scale, x = Tensor([2.0, 3.0]).realize(), Tensor.ones(2)
    with Tape(x) as tape:
        step = tape.freeze([x * scale], device="c")
    build(folder := exported(step, tmp_path_factory.mktemp("scaling") / "out"))
    return folder


def test_the_layout_of_format_1(scaling):
    contents = (scaling / "model.weights").read_bytes()
    tensors = struct.pack("<2f56x", 2, 3)
    assert contents[:24] == struct.pack("<8sIIQ", b"ZYXCWGHT", 1, zlib.crc32(tensors), 64)
    assert contents[56:] == bytes(8) + tensors


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: b"", "did not write it"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:8] + b"\2" + data[9:], "another version"),
        (lambda data: data[:24] + bytes(32) + data[56:], "another model"),
        (lambda data: data[:65] + b"\1" + data[66:], "damaged"),
    ],
)
def test_a_bad_weights_file_is_refused(scaling, damage, problem):
    (scaling / "bad").write_bytes(damage((scaling / "model.weights").read_bytes()))
    result, _ = run_on(scaling, [np.ones(2, np.float32)], 1, weights="bad")
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot load bad: ") and problem in result.stderr


def test_text_stays_text(tmp_path):
    message = 'a "%s %n" \\ ??/ */ é\n#error {} and {}7'
    arguments = text.formatting(message, [(DType.I8, "&small")])
    (tmp_path / "print.c").write_text(
        f"#include <stdint.h>\n#include <stdio.h>\n// {text.string(message + chr(92))}\n"
        f"int main(void) {{ int8_t small = -3; printf({arguments}); }}\n"
    )
    build(tmp_path, *STRICT, "-std=c11")
    assert run(tmp_path).stdout == message.replace("{}", "-3", 1)


def test_the_manual_works(tmp_path, monkeypatch):
    script, program = code_of("docs/export.md"), code_of("docs/export.md", "c")
    monkeypatch.chdir(tmp_path)
    Path("digits.py").write_text(script)
    assert status_of("digits.py", "-o", "out", "--name", "digits") == 0
    Path("out/main.c").write_text(program)
    build(tmp_path / "out", *STRICT)
    chances = list(map(float, run(tmp_path / "out").stdout.split()))
    assert len(chances) == 10 and sum(chances) == pytest.approx(1, abs=0.01)
