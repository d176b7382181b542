"""The rows of the op tables against PyTorch, with their gradients, frozen for a GPU."""

import pytest

from tests import devices
from tests.ops.harness import check_frozen, tables

BATCH_SIZE = 20
ONE_IN = 16
ROWS = {
    f"{name}-{at}-{row}": row
    for name, rows in tables().items()
    for at, row in enumerate(rows)
    if row.frozen
}


def pytest_generate_tests(metafunc):
    cases = []
    for device in devices.GPUS:
        (name,), marks = getattr(device, "values", [device]), getattr(device, "marks", ())
        titles = [each for each in ROWS if devices.is_sampled(metafunc.config, name, each, ONE_IN)]
        for start in range(0, len(titles), BATCH_SIZE):
            part = titles[start : start + BATCH_SIZE]
            batch = tuple(map(ROWS.get, part))
            both = [*marks, pytest.mark.xdist_group(f"{name}-{start}")]
            for title, row in zip(part, batch, strict=True):
                cases.append(pytest.param(name, row, batch, id=f"{name}-{title}", marks=both))
    metafunc.parametrize(("device", "row", "batch"), cases)


def test_frozen(device, row, batch, monkeypatch):
    devices.use(device, monkeypatch)
    check_frozen(row, batch)
