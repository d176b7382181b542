"""Every row of every table against PyTorch, eager and frozen."""

import pytest

from tests.ops.harness import check_frozen, run_eagerly, run_frozen, tables
from zyxc import TapeError

BATCH_SIZE = 60


def cases():
    """A batch stays with one worker, which freezes it and asks PyTorch only once."""
    for name, rows in tables().items():
        for start in range(0, len(rows), BATCH_SIZE):
            part = rows[start : start + BATCH_SIZE]
            batch = tuple(row for row in part if row.frozen)
            group = pytest.mark.xdist_group(f"ops-{name}-{start}")
            for at, row in enumerate(part, start):
                yield pytest.param(row, batch, id=f"{name}-{at}-{row}", marks=group)


pytestmark = pytest.mark.parametrize(("row", "batch"), list(cases()))


def test_eager(row, batch):
    row.check(run_eagerly(row))


def test_frozen(row, batch):
    if row.frozen:
        check_frozen(row, batch)
    else:
        with pytest.raises(TapeError, match="read a value"):
            run_frozen([row])
