import pytest
import torch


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
