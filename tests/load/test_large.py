"""Tensors of more than 2^31 elements. Those marked `large` take up to 5 GB: pytest -m large"""

import numpy as np
import pytest

from zyxc import DType, Tape, Tensor

ROWS, COLUMNS = 32_771, 65_539
SIZE = ROWS * COLUMNS
# On either side of where a 32-bit index wraps.
MARKS = {5: 1, 2**31 - 1: 2, 2**31: 4, 2**31 + 70_001: 8, SIZE - 1: 16}

pytestmark = pytest.mark.xdist_group("large")
large = pytest.mark.large


@pytest.fixture
def marked():
    """Zeros that are only read take no memory."""
    array = np.zeros(SIZE, np.uint8)
    array[list(MARKS)] = list(MARKS.values())
    return array


def replayed(function, *arrays):
    inputs = [Tensor.zeros(array.shape, dtype=array.dtype) for array in arrays]
    with Tape() as tape:
        step = tape.freeze([function(*inputs)], inputs=inputs)
    assert step.plan.device == "c"
    return step.replay(arrays)[0]._node.value  # `numpy` would copy it


def nonzero(array):
    flat, piece = array.reshape(-1), 1 << 26
    starts = [start for start in range(0, flat.size, piece) if flat[start : start + piece].any()]
    places = [start + at for start in starts for at in np.flatnonzero(flat[start : start + piece])]
    return {int(at): int(flat[at]) for at in places}


def test_gather(marked):
    indices = np.array([*MARKS, 2**31 + 1, -1])
    assert replayed(lambda x, at: x[at], marked, indices).tolist() == [*MARKS.values(), 0, 16]
    with pytest.raises(IndexError, match=f"index {SIZE} is out of range"):
        replayed(lambda x, at: x[at], marked, indices * 0 + SIZE)


def test_rows_gathered_by_narrow_indices(marked):
    table, rows = marked.reshape(ROWS, COLUMNS), np.array([ROWS - 1, 0, 2**31 // COLUMNS], np.int32)
    assert np.array_equal(replayed(lambda x, at: x[at], table, rows), table[rows])


def test_views(marked):
    def corner(x):
        return x.reshape(ROWS, COLUMNS).T[-40:, -40:]

    assert np.array_equal(replayed(lambda x: corner(x) * 3, marked), corner(marked) * 3)
    assert replayed(lambda x: x.flip(0)[:2], marked).tolist() == [16, 0]
    padded = replayed(lambda x: x.pad((3, 2), value=7)[2**31 + 2 :], marked)
    assert padded.tolist() == [*marked[2**31 - 1 :], 7, 7]


def test_reduce(marked):
    assert replayed(lambda x: x.sum(dtype=DType.U8), marked) == sum(MARKS.values())


@large
def test_reductions_along_each_axis(marked):
    table = marked.reshape(ROWS, COLUMNS)
    for axis in (0, 1):
        assert np.array_equal(replayed(lambda x, at=axis: x.max(at), table), table.max(axis))
    assert replayed(Tensor.argmax, marked) == SIZE - 1
    assert replayed(lambda x: (x == 0).sum(), marked) == SIZE - len(MARKS)


@large
def test_elementwise(marked):
    assert nonzero(replayed(lambda x: x * 3, marked)) == {at: 3 * n for at, n in MARKS.items()}


@large
def test_scatter(marked):
    indices, updates = np.array([SIZE - 2, 2**31, 0]), np.array([9, 10, 11], np.uint8)
    found = replayed(lambda x, *given: x.scatter_add(0, *given), marked, indices, updates)
    assert nonzero(found) == MARKS | {SIZE - 2: 9, 2**31: 14, 0: 11}


@large
def test_transpose(marked):
    found = replayed(lambda x: x.T, marked.reshape(ROWS, COLUMNS))
    assert nonzero(found) == {at % COLUMNS * ROWS + at // COLUMNS: n for at, n in MARKS.items()}


@large
def test_a_product_of_a_large_matrix(marked):
    table = marked.reshape(ROWS, COLUMNS)
    weights = np.random.default_rng(0).integers(1, 7, (COLUMNS, 3), np.uint8)
    expected = np.zeros((ROWS, 3), np.uint8)
    for at, mark in MARKS.items():
        expected[at // COLUMNS] += mark * weights[at % COLUMNS]
    assert np.array_equal(replayed(Tensor.matmul, table, weights), expected)


@large
def test_a_product_that_gives_a_large_matrix():
    left, right = np.zeros((ROWS, 2), np.uint8), np.zeros((2, COLUMNS), np.uint8)
    left[[0, -1]], right[:, [0, -1]] = [[1, 2], [3, 4]], [[5, 6], [7, 8]]
    corners = {0: 19, COLUMNS - 1: 22, SIZE - COLUMNS: 43, SIZE - 1: 50}
    assert nonzero(replayed(Tensor.matmul, left, right)) == corners


@large
def test_scan(marked):
    found = replayed(lambda x: x.cumsum(0, dtype=DType.U8), marked)
    assert found[list(MARKS)].tolist() == [1, 3, 7, 15, 31]
    assert found[[at - 1 for at in MARKS]].tolist() == [0, 1, 3, 7, 15]
