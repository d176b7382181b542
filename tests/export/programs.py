"""Exporting a step, building it as a user would, and running the result."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from zyxc.cli import main

STRICT = ["-Wall", "-Wextra", "-Werror"]


def status_of(*arguments):
    with mock.patch.object(sys, "path", list(sys.path)), pytest.raises(SystemExit) as stop:
        main(["export", *map(str, arguments)])
    return stop.value.code


def exported(step, folder, *options):
    """The folder, with the step exported into it by way of a saved tape."""
    step.save(tape := folder.with_suffix(".zyxc"))
    assert status_of(tape, "-o", folder, *options) == 0
    return folder


def build(folder, *flags, compiler=("cc",)):
    files = sorted(path.name for path in folder.glob("*.c"))
    subprocess.run([*compiler, *flags, *files, "-lm", "-pthread"], cwd=folder, check=True)


def run(folder, *arguments):
    """With an empty environment, in which no Python or compiler is to be found."""
    command = [folder / "a.out", *arguments]
    return subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True, timeout=60)


def run_on(folder, inputs, output_count, weights="model.weights"):
    """The result of the exported `main`, and the files that it was told to write."""
    given = [folder / f"input{at}" for at in range(len(inputs))]
    written = [folder / f"output{at}" for at in range(output_count)]
    for path, value in zip(given, inputs, strict=True):
        path.write_bytes(np.asarray(value).tobytes())
    return run(folder, weights, *given, *written), written


def assert_same_bits(folder, inputs, expected):
    result, written = run_on(folder, inputs, len(expected))
    assert (result.returncode, result.stderr) == (0, "")
    for path, tensor in zip(written, expected, strict=True):
        found = np.frombuffer(path.read_bytes(), tensor.dtype.numpy).reshape(tensor.shape)
        np.testing.assert_array_equal(found, tensor.numpy())
        assert found.tobytes() == tensor.numpy().tobytes()
