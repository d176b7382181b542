import pytest

from zyxc.plan.hooks import intercepting


@pytest.fixture(autouse=True)
def on_the_reference_backend(request, monkeypatch):
    """What a graph means does not depend on the backend, so few of these tests compile."""
    if "backend" not in request.fixturenames:
        monkeypatch.setenv("ZYXC_BACKEND", "reference")


@pytest.fixture
def freezes():
    programs = []

    def note(planner, program, options):
        programs.append(program)
        return planner(program, options)

    with intercepting(note):
        yield programs
