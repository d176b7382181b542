"""A stored plan does not outlive the compiler that made it."""

import pytest

from zyxc.plan.cache import store


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("plan/search.py", True),
        ("backends/c/vector.h", True),
        ("backends/wgpu/library/floats.wgsl", True),
        ("plan/__pycache__/search.cpython-311.pyc", False),
    ],
)
def test_the_key_covers_source_in_any_language(name, matters, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_PACKAGE", tmp_path)
    (path := tmp_path / name).parent.mkdir(parents=True)
    digests = set()
    for text in ("before", "after"):
        path.write_text(text)
        digests.add(store.source_digest.__wrapped__())
    assert len(digests) == (2 if matters else 1)
