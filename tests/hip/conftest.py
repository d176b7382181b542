import importlib
import sys
from pathlib import Path

import pytest

from tests import devices


@pytest.fixture(scope="session")
def hiprtc():
    """The class that compiles with it. `make .venv/rocm` installs it."""
    compiler = pytest.importorskip("zyxc.backends.hip.compiler").Compiler
    with pytest.MonkeyPatch.context() as patch:
        if (installed := Path(sys.prefix, "rocm")).exists():
            patch.setenv("ROCM_PATH", str(installed))
        try:
            importlib.import_module("rocm.bindings.hiprtc").hiprtcVersion()
        except RuntimeError as error:
            pytest.skip(f"needs hipRTC: {error}")
    return compiler


@pytest.fixture(params=["emulated", pytest.param("real-hip", marks=pytest.mark.gpu)])
def hip(request, monkeypatch):
    """Makes either the default device."""
    if request.param == "emulated":
        request.getfixturevalue("emulated_hip")
    else:
        devices.use(request.param, monkeypatch)
