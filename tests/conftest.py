import os
import tempfile

import pytest


def pytest_configure(config):
    """Keep the user's cache and settings out of the tests. Workers inherit the same folder."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    home = tempfile.TemporaryDirectory(prefix="zyxc-tests-")
    config.add_cleanup(home.cleanup)
    for name in [name for name in os.environ if name.startswith("ZYXC_")]:
        del os.environ[name]
    os.environ.update(ZYXC_CACHE=f"{home.name}/cache", XDG_CONFIG_HOME=home.name, ZYXC_TUNE="0")


@pytest.fixture(params=["reference", "c"])
def backend(request, monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", request.param)
    return request.param


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
