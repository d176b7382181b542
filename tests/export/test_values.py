"""Exported C gives the bits of a replay, however it is built."""

import subprocess
import sys

import numpy as np
import pytest

import zyxc
from tests.export.programs import STRICT, assert_same_bits, build, exported, run_on
from tests.kernel.cpus import on_x86
from zyxc import DType, Tape, Tensor, nn


def frozen(function, *inputs, **options):
    with Tape(*inputs) as tape:
        return tape.freeze(function(*inputs), device="c", **options)


def small_transformer():
    zyxc.manual_seed(0)
    table, layer = nn.Embedding(11, 24), nn.TransformerEncoderLayer(24, 2, 40, activation="gelu")
    layer.eval()
    ids = Tensor.randint(0, 11, (3, 7))
    return frozen(lambda ids: [layer(table(ids)).log_softmax(-1)], ids), [ids]


def test_a_convolutional_network_on_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_THREADS", "3")
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 9 * 9, 10)).eval()
    step = frozen(lambda x: [(y := network(x)).softmax(-1), y.argmax(1)], Tensor.ones(8, 3, 18, 18))
    build(folder := exported(step, tmp_path / "out"), *STRICT, "-std=c11")
    assert "#define MODEL_THREADS 3" in (folder / "model.h").read_text()
    assert step._plan.executable.prepacks
    images = Tensor.randn(8, 3, 18, 18)
    assert_same_bits(folder, [images], step.replay([images]))


def test_a_transformer_with_no_flags_or_many(tmp_path):
    step, inputs = small_transformer()
    folder = exported(step, tmp_path / "out")
    for flags in ([], ["-O3", "-march=native", *STRICT]):
        build(folder, *flags)
        assert_same_bits(folder, inputs, step.replay(inputs))


def test_clang_needs_no_flags_either(tmp_path):
    step = frozen(lambda x: [(x @ x.T).tanh() * 3 + 1], x := Tensor.randn(19, 19))
    folder = exported(step, tmp_path / "out")
    # Unlike any other Clang, Zig's assumes this CPU and traps on wrapping integers.
    as_usual = ["-mcpu=baseline", "-fno-sanitize=undefined"]
    build(folder, *as_usual, "-o", "a.out", compiler=[sys.executable, "-m", "ziglang", "cc"])
    assert_same_bits(folder, [x], step.replay([x]))


@on_x86
def test_code_for_an_older_cpu_keeps_its_bits_under_newer_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -march=x86-64")
    step = frozen(lambda x: [(x @ x.T / 9).exp().floor(), x.tanh()], x := Tensor.randn(19, 19))
    folder = exported(step, tmp_path / "out")
    assert "Needs:  x86-64\n" in (folder / "model.h").read_text()
    build(folder, "-march=native")
    assert_same_bits(folder, [x], step.replay([x]))


@on_x86
def test_a_cpu_without_the_instructions_gets_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -march=x86-64-v2")
    step = frozen(lambda x: [x + 1], x := Tensor.ones(4))
    (tmp_path / "cpuid.h").write_text("#define __get_cpuid_count(...) 0")
    build(folder := exported(step, tmp_path / "out"), f"-I{tmp_path}")
    result, (output,) = run_on(folder, [x], 1)
    assert result.returncode == 1 and "this CPU lacks sse4.1" in result.stderr
    assert not output.exists()
    with pytest.raises(subprocess.CalledProcessError):
        build(folder, "-ffast-math")


def test_every_dtype_and_odd_outputs(tmp_path):
    inputs = [Tensor([0, 1, 1, 0, 1]).to(dtype) for dtype in DType]
    held, empty = Tensor([1.5, float("nan"), -0.0]).realize(), Tensor.ones(0, 2)

    def outputs(empty, *values):
        return [*(x.flip(0) for x in values), empty * 2, values[0], held, held * 0, held.sum()]

    step = frozen(outputs, empty, *inputs)
    build(folder := exported(step, tmp_path / "out"), *STRICT)
    assert_same_bits(folder, [empty, *inputs], step.replay([empty, *inputs]))


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_mixed_precision(tmp_path, precision):
    layer = nn.Linear(64, 48)
    step = frozen(lambda x: [layer(x).relu()], x := Tensor.randn(24, 64), precision=precision)
    build(folder := exported(step, tmp_path / "out"))
    assert_same_bits(folder, [x], step.replay([x]))


def test_a_quantized_layer(tmp_path):
    x = Tensor.randn(24, 64)
    layer = zyxc.quantize(nn.Linear(64, 48), [x])
    step = frozen(lambda x: [layer(x)], x)
    build(folder := exported(step, tmp_path / "out"))
    assert_same_bits(folder, [-x], step.replay([-x]))
    assert (folder / "model.weights").stat().st_size < 2 * 64 * 48


def test_a_step_that_does_nothing(tmp_path):
    build(folder := exported(frozen(list), tmp_path / "out"), *STRICT)
    assert run_on(folder, [], 0)[0].returncode == 0


def test_failed_checks_say_what_a_replay_says(tmp_path):
    table, targets = Tensor.arange(5.0).realize(), Tensor([1.0]).realize()

    def outputs(at, divisor, chance):
        return [table[at], at // divisor, chance.binary_cross_entropy(targets.to(chance.dtype))]

    good = [Tensor([1]), Tensor([2]), Tensor([0.5]).to(DType.F16)]
    step = frozen(outputs, *good)
    build(folder := exported(step, tmp_path / "out"))
    for slot, bad in enumerate([Tensor([-6]), Tensor([0]), Tensor([-1.375]).to(DType.F16)]):
        inputs = [*good[:slot], bad, *good[slot + 1 :]]
        with pytest.raises((IndexError, ZeroDivisionError, ValueError)) as raised:
            step.replay(inputs)
        result, _ = run_on(folder, inputs, 3)
        assert (result.returncode, result.stderr) == (1, f"error: {raised.value}\n")
    assert_same_bits(folder, good, step.replay(good))

    result, _ = run_on(folder, [np.int32(1), *good[1:]], 3)
    assert result.returncode == 1 and "must hold I64[1], which is 8 bytes" in result.stderr
