"""Any legal schedule gives the interpreter's answer, on every target."""

import dataclasses
import shutil

import pytest

from tests.kernel.checking import drawn, faults_among
from tests.kernel.cpus import (
    backend_for_aarch64,
    backend_with,
    instructions_in,
    on_up_to_three_threads,
    on_x86,
)
from tests.kernel.fused_ops import CASES
from zyxc import settings
from zyxc.backends.c.binaries import Binaries
from zyxc.backends.c.toolchain import find_toolchain


def compiled(backend, names, seed):
    kernels = list(drawn(backend, names, seed, on_up_to_three_threads))
    backend.compile(code for _, _, executable in kernels for code in executable.codes)
    return kernels


def faults(backend, names, seed):
    return faults_among(compiled(backend, names, seed), backend)


@pytest.mark.parametrize("seed", range(2))
def test_at_the_hosts_width(seed):
    assert faults(backend_with(), CASES, seed) == []


def test_at_sixteen_lanes_on_any_cpu():
    """The compiler splits vectors that are too wide, so AVX-512's loops run without it."""
    backend, current = backend_with(), settings.current()
    backend.target = dataclasses.replace(backend.target, vector_bytes=64, registers=32)
    backend._has_avx = False
    backend._binaries = Binaries(find_toolchain(current.cc), 16, current)
    assert faults(backend, list(CASES)[::2], seed=5) == []


@on_x86
def test_at_the_width_of_sse():
    backend = backend_with("cc -mno-avx")
    assert backend.target.vector_bytes == 16
    assert faults(backend, CASES, seed=2) == []


@on_x86
def test_without_avx512():
    backend = backend_with("cc -mno-avx512f")
    assert backend.target.vector_bytes <= 32
    assert faults(backend, list(CASES)[::3], seed=3) == []


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_with_clang():
    assert faults(backend_with("clang"), CASES, seed=4) == []


@on_x86
def test_code_compiles_for_avx512(empty_cache):
    backend = backend_with("cc -march=skylake-avx512")
    assert backend.target.vector_bytes == 64
    compiled(backend, list(CASES)[1::3], seed=5)
    assert list(empty_cache.rglob("*.so"))


@on_x86
def test_code_compiles_for_aarch64(empty_cache, monkeypatch):
    backend = backend_for_aarch64(monkeypatch)
    assert (backend.target.vector_bytes, backend.target.registers) == (16, 32)
    compiled(backend, list(CASES)[::2], seed=6)
    assert "fmla" in instructions_in(empty_cache, "aarch64-linux-gnu-objdump")
