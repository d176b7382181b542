import dataclasses

import pytest

from zyxc import settings
from zyxc.backends.devices import backend_for
from zyxc.tune.tuner import Tuner


@pytest.fixture
def device():
    """Shared by all tests, so that its runtime is compiled once."""
    return backend_for("c", settings.current())


@pytest.fixture
def tuner(device):
    with Tuner(device, settings.current()) as tuner:
        yield tuner


@pytest.fixture
def own_settings(tmp_path):
    return dataclasses.replace(settings.current(), cache=tmp_path / "cache")
