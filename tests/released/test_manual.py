"""The Python blocks of each release's manual run unchanged.

A release's `manual` folder has each page under its own name, with nothing but those blocks.
"""

from pathlib import Path

import pytest

from tests.manual.pages import PAGES, ROOT, code_of
from tests.manual.test_code import check

PAGES_THEN = sorted(Path(__file__).parent.glob("*/manual/**/*.md"))


def lines_of(page):
    return [line for line in code_of(page).splitlines() if line]


@pytest.mark.parametrize("path", PAGES_THEN, ids=lambda path: "/".join(path.parts[-3:]))
def test_the_code_runs(path, tmp_path, monkeypatch, capsys):
    page = path.relative_to(ROOT).as_posix().partition("/manual/")[2]
    if page in PAGES and lines_of(page) == lines_of(path):
        pytest.skip("the page has the same program today, and tests/manual runs it")
    check(page, tmp_path, monkeypatch, capsys, source=path)
