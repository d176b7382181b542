import pytest


@pytest.fixture(autouse=True)
def on_the_reference_backend(request, monkeypatch):
    """What a graph means does not depend on the backend, so few of these tests compile."""
    if "backend" not in request.fixturenames:
        monkeypatch.setenv("ZYXC_BACKEND", "reference")
