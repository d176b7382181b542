"""The vector math of generated C. Run as a module, this checks every one of the 2^32 inputs."""

import argparse
import functools
import math
import os
import platform
import shlex
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

APPROXIMATE = ["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos"]
EXACT = ["sqrt", "floor", "ceil", "trunc", "round"]
FUNCTIONS = APPROXIMATE + EXACT
WITHIN_ONE = ["tanh", "erf", "sin", "cos"]
BOUNDS = dict.fromkeys(APPROXIMATE, 4) | dict.fromkeys(EXACT, 0) | {"sqrt": 0.5}

# Lanes, compiler flags and the CPU features that they need. "wide" fits no register, so it
# takes the portable forms.
TARGETS = {"baseline": (4, [], []), "wide": (16, ["-Wno-psabi"], [])}
if platform.machine() == "x86_64":
    TARGETS |= {
        "sse4": (4, ["-msse4.1"], ["SSE41"]),
        "avx2": (8, ["-mavx2", "-mfma"], ["AVX2", "FMA3"]),
        "avx512": (16, ["-mavx512f", "-mavx512dq", "-mfma"], ["AVX512F", "AVX512DQ"]),
    }

inf, nan = math.inf, math.nan
POWERS = range(-149, 128)
# Pairs of an input and the one right result.
KNOWN = {
    "exp": [(0, 1), (-0.0, 1), (-inf, 0), (-1e9, 0), (-3e38, 0), (89, inf), (inf, inf)],
    "exp2": [(-inf, 0), (128, inf), (inf, inf), *((n, 2.0**n) for n in POWERS)],
    "expm1": [(0, 0), (-0.0, -0.0), (1e-45, 1e-45), (-inf, -1), (-50, -1), (inf, inf)],
    "log": [(1, 0), (0, -inf), (-0.0, -inf), (-1e-45, nan), (-inf, nan), (inf, inf)],
    "log2": [(0, -inf), (-0.0, -inf), (-1, nan), (inf, inf), *((2.0**n, n) for n in POWERS)],
    "log1p": [(0, 0), (-0.0, -0.0), (-1, -inf), (-2, nan), (-inf, nan), (inf, inf)],
    "tanh": [(0, 0), (-0.0, -0.0), (10, 1), (inf, 1), (-inf, -1)],
    "erf": [(0, 0), (-0.0, -0.0), (4, 1), (inf, 1), (-inf, -1)],
    "sin": [(0, 0), (-0.0, -0.0), (math.pi / 2, 1), (inf, nan), (-inf, nan)],
    "cos": [(0, 1), (-0.0, 1), (math.pi, -1), (inf, nan), (-inf, nan)],
    "sqrt": [(9, 3), (-0.0, -0.0), (-1, nan), (inf, inf)],
    "floor": [(-0.0, -0.0), (0.7, 0), (-0.2, -1), (2**23 + 1, 2**23 + 1), (-inf, -inf)],
    "ceil": [(0, 0), (-0.7, -0.0), (0.2, 1), (inf, inf)],
    "trunc": [(-0.7, -0.0), (1.9, 1), (-1.9, -1), (inf, inf)],
    "round": [(0.5, 0), (1.5, 2), (2.5, 2), (-0.5, -0.0), (0.49999997, 0), (inf, inf)],
}


def runnable(target):
    return all(__cpu_features__[feature] for feature in TARGETS[target][2])


def build(target, folder):
    lanes, flags, _ = TARGETS[target]
    headers = resources.files("zyxc.backends") / "c"
    table = " ".join(f"X({name}, {'rint' if name == 'round' else name})" for name in FUNCTIONS)
    source = [
        f"#define ZX_LANES {lanes}\n#define FUNCTIONS {table}",
        (headers / "vector.h").read_text(),
        (headers / "functions.h").read_text(),
        Path(__file__).with_name("accuracy.c").read_text(),
    ]
    program = Path(folder) / target
    program.with_suffix(".c").write_text("\n".join(source))
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = [*flags, "-O2", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Werror"]
    subprocess.run([*compiler, *flags, f"{program}.c", "-o", program, "-lm"], check=True)
    return program


def sweep(program, name, stride):
    """The worst error in ulp, the input that gave it, and the largest magnitude returned."""
    output = subprocess.check_output([program, str(FUNCTIONS.index(name)), str(stride)])
    return tuple(map(float, output.split()))


def apply(program, name, values):
    padded = np.pad(np.float32(values), (0, -len(values) % 16))
    output = subprocess.check_output([program, str(FUNCTIONS.index(name))], input=padded.tobytes())
    return np.frombuffer(output, np.float32)[: len(values)]


def bits(values):
    values = np.float32(values)
    return np.where(np.isnan(values), np.float32(nan), values).view(np.uint32).tolist()


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in TARGETS],
)
def program(request, tmp_path_factory):
    if not runnable(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    return build(request.param, tmp_path_factory.mktemp("functions"))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_bounded_over_the_whole_range(program, name):
    error, where, largest = sweep(program, name, stride=1021)
    assert error <= BOUNDS[name], f"{name}({where})"
    assert largest == 1 or name not in WITHIN_ONE


@pytest.mark.parametrize("name", FUNCTIONS)
def test_known_values_are_exact(program, name):
    inputs, expected = zip((nan, nan), *KNOWN[name], strict=True)
    assert bits(apply(program, name, inputs)) == bits(expected)


@pytest.mark.parametrize(("name", "exact"), [("sin", np.sin), ("cos", np.cos)])
def test_waves_are_accurate_next_to_their_zeros(program, name, exact):
    x = np.float32(np.arange(100_000) * np.pi / 2)
    np.testing.assert_array_max_ulp(apply(program, name, x), np.float32(exact(np.float64(x))), 4)


@pytest.mark.parametrize("name", APPROXIMATE)
def test_a_lane_does_not_depend_on_its_neighbours(program, name):
    x = np.linspace(-20, 20, 1024, dtype=np.float32)
    mixed = x.copy()
    mixed[1::2] = np.resize([1e30, nan, -inf, 1e-42, 0], 512)
    assert bits(apply(program, name, mixed)[::2]) == bits(apply(program, name, x)[::2])


def main():
    parser = argparse.ArgumentParser(description="Print each function's worst error in ulp.")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=filter(runnable, TARGETS))
    parser.add_argument("--functions", nargs="+", choices=FUNCTIONS, default=FUNCTIONS)
    parser.add_argument("--stride", type=int, default=1, help="check every n-th bit pattern")
    options = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for target in options.targets:
            measure = functools.partial(sweep, build(target, folder), stride=options.stride)
            for name in options.functions:
                error, where, largest = measure(name)
                wrong = error > BOUNDS[name] or (name in WITHIN_ONE and largest > 1)
                failed |= wrong
                verdict = f"  FAILED (largest result {largest})" if wrong else ""
                print(f"{target:9}{name:6}{error:5.2f} ulp at {where}{verdict}", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
