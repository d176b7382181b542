import pytest


@pytest.fixture
def without_matcher(monkeypatch):
    """Only calls of handles can then bring a kernel into a plan."""
    monkeypatch.setattr("zyxc.egraph.match.matcher.Matcher._proven", lambda *_: iter(()))
