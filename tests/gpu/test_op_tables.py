"""The rows of the op tables against PyTorch, with their gradients, frozen for a GPU."""

import functools

import pytest

from tests import devices
from tests.ops.harness import run_frozen, tables

# Freezing has a fixed cost, so rows share a tape.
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
            batch = tuple(titles[start : start + BATCH_SIZE])
            both = [*marks, pytest.mark.xdist_group(f"{name}-{start}")]
            cases += (pytest.param(name, x, batch, id=f"{name}-{x}", marks=both) for x in batch)
    metafunc.parametrize(("device", "title", "batch"), cases)


@functools.lru_cache(maxsize=1)
def replayed(device, batch):
    """The results by title, or the error if some row breaks the tape: each is then tried alone."""
    try:
        return dict(zip(batch, run_frozen([ROWS[title] for title in batch]), strict=True))
    except Exception as error:
        return error


def test_frozen(device, title, batch, monkeypatch):
    devices.use(device, monkeypatch)
    row, results = ROWS[title], replayed(device, batch)
    if not isinstance(results, Exception):
        row.check(results[title])
        return
    row.check(run_frozen([row])[0])
    if title == batch[0]:
        raise AssertionError("this row passes alone, but its batch failed") from results
