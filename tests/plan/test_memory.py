"""State is overwritten only when that is safe, and the arena reuses what is free."""

import itertools
import random
import weakref

import numpy as np
import pytest

from tests.plan.steps import arrays, frozen
from zyxc import DType, Tape, Tensor
from zyxc.graph.host.memory import allocator
from zyxc.plan.lower import arena

SIDE = 45
# Each takes two states, and gives their next values and then the outputs. NumPy can run them too.
STEPS = {
    "swap": lambda a, b: (b, a),
    "swap with work": lambda a, b: (b * 2, a - 1),
    "both from both": lambda a, b: (a + b, a - b),
    "one value for both": lambda a, b: (a + b, a + b),
    "shift along": lambda a, b: (a + 1, a),
    "transpose": lambda a, b: (a.T, b + b.T),
    "each other's transpose": lambda a, b: (a + b.T, b - a.T),
    "reverse": lambda a, b: (a[::-1] + 1, b[:, ::-1]),
    "own row": lambda a, b: (a - a[0], b - b[:, -1:]),
    "own mean": lambda a, b: (a - a.mean(0) + 1, b - b.mean() + 1),
    "own product": lambda a, b: (a @ a / SIDE, b + a @ b / SIDE),
    "unchanged": lambda a, b: (a, b.T.T, a),
    "old state is an output": lambda a, b: (a + 1, b * a, a, b.T),
    "new state is an output twice": lambda a, b: (a + 1, b, a + 1, a + 1),
    "old state is read last": lambda a, b: (a + 1, b, ((a + 1) @ b).T @ a / SIDE),
}


@pytest.mark.parametrize("name", STEPS)
def test_updates_in_place(name):
    expected = arrays((SIDE, SIDE), (SIDE, SIDE))
    a, b = map(Tensor, expected)
    with Tape() as tape:
        next_a, next_b, *outputs = STEPS[name](Tensor(a), Tensor(b))
        a.assign(next_a)
        b.assign(next_b)
        step = tape.freeze(outputs, device="c")
    for _ in range(3):
        outputs, expected = step.replay([]), STEPS[name](*expected[:2])
        for found, wanted in zip((a, b, *outputs), expected, strict=True):
            np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("written", "sweeps"),
    [
        (lambda table, at, rows: table.index_copy(0, at, rows), 0),
        (lambda table, at, rows: table.index_add(0, at, rows), 0),
        (lambda table, at, rows: (table * 2).index_copy(0, at, rows), 1),
        (lambda table, at, rows: table.T.index_copy(0, at, rows), 2),
        (lambda table, at, rows: table.index_copy(0, at, table[:1] + rows), 2),
    ],
)
def test_writing_a_row_of_state_leaves_the_others_alone(written, sweeps):
    table, rows = map(Tensor, arrays((SIDE, SIDE), (1, SIDE)))
    expected, at = Tensor(table), Tensor([0])
    with Tape(at, rows) as tape:
        table.assign(written(table, at, rows))
        step = tape.freeze([], device="c")
    for row in (3, 0, 3, SIDE - 1):
        step.replay([Tensor([row]), rows])
        expected = written(expected, Tensor([row]), rows)
        np.testing.assert_array_equal(table.numpy(), expected.numpy())
    places = step._plan.executable.places
    on_table = [
        each
        for each in step._plan.executable.steps
        if any(places[buffer].type.shape == table.shape for buffer in each.touched)
    ]
    assert len(on_table) <= 1 + sweeps


def test_a_late_check_comes_before_the_first_write_to_state():
    w, at = Tensor([1.0, 2.0]), Tensor([0])
    with Tape(at) as tape:
        w.assign(w + 1)
        step = tape.freeze([w[w.sum().long() * at]], device="c")
    step.replay([at])
    with pytest.raises(IndexError, match="index 7"):
        step.replay([Tensor([1])])
    assert w.tolist() == [2, 3]


def test_a_deep_network_needs_no_more_memory_than_a_shallow_one():
    def peak(depth):
        def network(x, w):
            for _ in range(depth):
                x = (x @ w / 8).tanh()
            return x

        return frozen(network, (128, 64), (64, 64)).plan.peak_bytes

    assert peak(24) < peak(4) + 2 * 128 * 64 * 4


def test_buffers_share_the_arena_only_if_their_lives_do_not_overlap():
    chance = random.Random(0)
    starts = [chance.randrange(100) for _ in range(200)]
    lives = [
        arena.LiveRange(at, at + chance.randrange(8), chance.randrange(1, 5000)) for at in starts
    ]
    offsets, total = arena.place(lives)
    placed = list(zip(offsets, lives, strict=True))
    assert all(at % 64 == 0 and at + life.nbytes <= total for at, life in placed)
    for (at, life), (other_at, other) in itertools.combinations(placed, 2):
        if life.first <= other.last and other.first <= life.last:
            assert at + life.nbytes <= other_at or other_at + other.nbytes <= at
    most = max(sum(x.nbytes for x in lives if x.first <= time <= x.last) for time in range(100))
    assert total < 1.5 * most


def test_an_outputs_memory_is_reused_only_once_no_view_of_it_is_left():
    allocate = allocator((64, 64), DType.F32)
    first = allocate()
    address, view = first.ctypes.data, first.T[3:].view(np.int32)
    del first
    assert all(allocate().ctypes.data != address for _ in range(2))
    del view
    assert allocate().ctypes.data == address


def test_a_replay_keeps_no_input_alive(backend):
    x = Tensor.ones(1024)
    with Tape(x) as tape:
        step = tape.freeze([x * 2])
    batch = np.ones(1024, np.float32)
    reference = weakref.ref(batch)
    (doubled,) = step.replay([batch])
    del batch
    assert reference() is None
    assert doubled.tolist() == [2] * 1024
