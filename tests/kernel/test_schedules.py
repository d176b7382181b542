"""Any legal schedule gives the interpreter's answer, on every target."""

import dataclasses
import os
import platform
import random
import shutil
import subprocess

import pytest

from tests.kernel.checking import faults_among
from tests.kernel.pieces import CASES, piece_of, random_schedule
from zyxc import settings
from zyxc.backends.c.backend import CBackend
from zyxc.backends.c.binaries import Binaries
from zyxc.backends.c.toolchain import find_toolchain
from zyxc.backends.executable import Executable
from zyxc.kernel.generator import Generator
from zyxc.kernel.listing import verify
from zyxc.tune.bench import forms_of

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")


def backend_with(cc=None, threads=2):
    current = settings.current()
    return CBackend(dataclasses.replace(current, cc=cc or current.cc, threads=threads))


def drawn(backend, names, seed):
    """For each name, on one, two or three threads, a piece under a random schedule."""
    for name in names:
        chance = random.Random(f"{name} {seed}")
        piece = piece_of(name, chance if chance.random() < 0.4 else None)
        target = dataclasses.replace(backend.target, threads=chance.randint(1, 3))
        generator = Generator(piece, target)
        schedule = random_schedule(generator.template, chance)
        assert generator.template.settled(schedule) == schedule
        kernel = generator.kernel(schedule)
        verify(kernel)
        executable = Executable.of_routine(backend.render(kernel), *forms_of(piece))
        yield f"{name} in {piece.layouts} under {schedule}", piece, executable


def compiled(backend, names, seed):
    kernels = list(drawn(backend, names, seed))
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
@pytest.mark.skipif(
    not shutil.which("aarch64-linux-gnu-gcc") and not os.environ.get("CI"),
    reason="needs aarch64-linux-gnu-gcc",
)
def test_code_compiles_for_aarch64(empty_cache, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    backend = backend_with("aarch64-linux-gnu-gcc")
    assert (backend.target.vector_bytes, backend.target.registers) == (16, 32)
    compiled(backend, list(CASES)[::2], seed=6)
    command = ["aarch64-linux-gnu-objdump", "-d", *empty_cache.rglob("*.so")]
    assert "fmla" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
