"""Any legal schedule gives the interpreter's answer, with no race and no access out of bounds."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import devices
from tests.availability import unavailable
from tests.gpu.schedules import faults
from tests.kernel.fused_ops import CASES
from zyxc import settings
from zyxc.backends.devices import backend_for

SEEDS = range(3)


def sample(request, device, seed, one_in):
    return [x for x in CASES if devices.is_sampled(request.config, device, f"{x} {seed}", one_in)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_schedules(gpu, seed, request):
    names = sample(request, request.node.callspec.params["gpu"], seed, one_in=6)
    assert faults(backend_for(gpu, settings.current()), names, seed) == []


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_random_schedules_with_oneapis_subgroups(seed, request, monkeypatch):
    backend = backend_for(devices.use(devices.ONEAPI, monkeypatch), settings.current())
    assert backend.target.subgroup == 16
    assert faults(backend, sample(request, "opencl", f"oneapi {seed}", one_in=2), seed) == []


def under_oclgrind(script, log, *arguments):
    """What Oclgrind found. Its exit status never tells."""
    if not shutil.which("oclgrind"):
        unavailable("needs oclgrind")
    checks = ["--data-races", "--uniform-writes", "--check-api", "--log", log]
    environment = os.environ | {"PYOPENCL_NO_CACHE": "1", "ZYXC_BACKEND": "opencl"}
    command = ["oclgrind", *checks, sys.executable, "-c", _ON_OCLGRIND + script, *arguments]
    subprocess.run(command, env=environment, check=True)
    return log.read_text()


_ON_OCLGRIND = """
import sys
from zyxc import settings
from zyxc.backends.devices import backend_for
backend = backend_for("opencl", settings.current())
assert "Oclgrind" in backend.description, backend.description
"""
_SCHEDULES = """
from tests.gpu.schedules import run_alone
run_alone(backend, sys.argv[2:], sys.argv[1])
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_random_schedules_are_clean_under_oclgrind(seed, request, tmp_path):
    names = sample(request, "opencl", f"oclgrind {seed}", one_in=6)
    assert under_oclgrind(_SCHEDULES, tmp_path / "log", f"oclgrind {seed}", *names) == ""


def test_sizes_that_vary_are_clean_under_oclgrind(tmp_path):
    script = """
from tests.gpu.sizes import drawn
from tests.kernel.checking import faults_among
for name in "softmax", "channels first", "scan":
    assert not faults_among(drawn(backend, name, 0), backend)
"""
    assert under_oclgrind(script, tmp_path / "log") == ""


def test_attention_is_clean_under_oclgrind(tmp_path):
    script = """
from tests.tiled.attention import both_ways, operands, sdpa
from tests.patterns.harness import assert_agree
arrays = operands((1, 2), 35, 67, 5, 17, shared=(1, 1))
assert_agree(*both_ways(sdpa(is_causal=True), arrays), arrays)
"""
    assert under_oclgrind(script, tmp_path / "log") == ""


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("GpuBuilder.barrier = lambda self: None", "data race"),
        ("GpuBuilder.when = lambda self, *conditions: iter([None])", "Invalid"),
    ],
)
def test_oclgrind_finds_a_planted_fault(fault, finding, tmp_path):
    script = f"""
import contextlib
from tests.gpu.schedules import run_alone
from zyxc.kernel.gpu.grid import GpuBuilder
{fault}
with contextlib.suppress(AssertionError):
    run_alone(backend, ["matmul, both transposed"], 0)
"""
    assert finding in under_oclgrind(script, tmp_path / "log")
