import pytest
import torch

from zyxc import FrozenTape


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    """Plans are left to the reference backend, except in tests that ask for `native`."""
    monkeypatch.setenv("ZYXC_BACKEND", "reference")
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.enable_grad():
        yield


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "c")


@pytest.fixture
def plans(monkeypatch):
    """Every plan that the test makes, in order."""
    made, freeze = [], FrozenTape.__init__

    def noting(frozen, *arguments, **options):
        freeze(frozen, *arguments, **options)
        made.append(frozen.plan)

    monkeypatch.setattr(FrozenTape, "__init__", noting)
    return made
