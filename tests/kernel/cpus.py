"""The C backend for other CPUs than this one, and a look at what it compiled."""

import dataclasses
import platform
import shutil
import subprocess

import pytest

from tests.availability import unavailable
from zyxc import settings
from zyxc.backends.c.backend import CBackend

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")


def backend_with(cc=None):
    current = settings.current()
    return CBackend(dataclasses.replace(current, cc=cc or current.cc, threads=2))


def backend_for_aarch64(monkeypatch):
    if not shutil.which(cc := "aarch64-linux-gnu-gcc"):
        unavailable(f"needs {cc}")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    return backend_with(cc)


def on_up_to_three_threads(target, chance):
    return dataclasses.replace(target, threads=chance.randint(1, 3))


def instructions_in(cache, objdump="objdump"):
    command = [objdump, "-d", *cache.rglob("*.so")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
