import ctypes
import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests import devices
from tests.availability import unavailable
from tests.cuda import emulator
from zyxc import BackendError
from zyxc.backends.gpu.platforms import survey
from zyxc.tune.measure.worker import WORKER


@pytest.fixture(scope="session")
def nvrtc():
    """The module that compiles with it."""
    try:
        compiler = importlib.import_module("zyxc.backends.cuda.compiler")
        compiler.nvrtc_version()
    except (ImportError, BackendError) as error:
        unavailable(f"needs NVRTC: {error}")
    return compiler


def _is_driver_loaded():
    try:
        return bool(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD))
    except OSError:
        return False


def _forget_devices():
    for name in ("pycuda", "pycuda.driver"):
        sys.modules.pop(name, None)
    survey.cache_clear()
    importlib.import_module("zyxc.backends.cuda.context").pycuda.cache_clear()
    WORKER.stop()


@pytest.fixture
def emulated(nvrtc, monkeypatch):
    """Makes the emulator the default device, here and in new processes. Gives its libraries."""
    if not shutil.which("g++"):
        unavailable("needs g++")
    if not emulator.gpu.cache_info().currsize and _is_driver_loaded():
        pytest.skip("this process has loaded NVIDIA's own driver")
    folder = Path(os.environ["ZYXC_CACHE"]).with_name("emulator")
    for name, value in (emulator.environment(folder) | {"ZYXC_BACKEND": "cuda"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ZYXC_CACHE", str(folder / "cache"))
    monkeypatch.syspath_prepend(folder)
    _forget_devices()
    yield emulator.gpu()
    _forget_devices()


@pytest.fixture(params=["emulated", pytest.param("real-cuda", marks=pytest.mark.gpu)])
def cuda(request, monkeypatch):
    """Makes either the default device. True for the real one."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
        return False
    return bool(devices.use(request.param, monkeypatch))
