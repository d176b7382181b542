"""Every row of every table against PyTorch, eager and frozen."""

import functools

import pytest

from tests.ops.harness import run_eagerly, run_frozen, tables
from zyxc import TapeError

# Freezing has a fixed cost, so rows share a tape.
BATCH_SIZE = 60
TABLES = tables()


def cases():
    for name, rows in TABLES.items():
        for start in range(0, len(rows), BATCH_SIZE):
            batch = tuple(rows[start : start + BATCH_SIZE])
            group = pytest.mark.xdist_group(f"ops-{name}-{start}")
            for at, row in enumerate(batch, start):
                yield pytest.param(row, batch, id=f"{name}-{at}-{row}", marks=group)


@functools.cache
def replayed(batch):
    """The results by row, or the error if some row breaks the tape: each is then tried alone."""
    rows = [row for row in batch if row.frozen]
    try:
        return dict(zip(rows, run_frozen(rows), strict=True))
    except Exception as error:
        return error


@pytest.mark.parametrize(("row", "batch"), list(cases()))
def test_eager(row, batch):
    row.check(run_eagerly(row))


@pytest.mark.parametrize(("row", "batch"), list(cases()))
def test_frozen(row, batch):
    if not row.frozen:
        with pytest.raises(TapeError, match="read a value"):
            run_frozen([row])
        return
    results = replayed(batch)
    if isinstance(results, Exception):
        row.check(run_frozen([row])[0])
        # A fault that only the whole batch shows is reported once, on its first row.
        if row is next(other for other in batch if other.frozen):
            raise AssertionError("this row passes alone, but its batch failed") from results
    else:
        row.check(results[row])
