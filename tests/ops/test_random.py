import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zyxc
from zyxc import DType, Tape, Tensor

COUNT = 100_000


@pytest.fixture(autouse=True)
def seeded():
    zyxc.manual_seed(1)


def assert_follows(samples, distribution):
    """The Kolmogorov-Smirnov test, at a level of about one in a thousand."""
    ordered = np.sort(samples.double().numpy().ravel())
    ranks = (np.arange(ordered.size) + 0.5) / ordered.size
    assert np.abs(distribution(ordered) - ranks).max() < 2 / math.sqrt(ordered.size)


def assert_frequencies(samples, chances):
    found = np.bincount(samples.numpy().ravel(), minlength=len(chances)) / samples.numel()
    np.testing.assert_allclose(found, chances, atol=2 / math.sqrt(samples.numel()))
    assert not found[np.asarray(chances) == 0].any()


@pytest.mark.parametrize("dtype", [DType.F16, DType.F32, DType.F64])
def test_floats_follow_their_distributions(dtype):
    normal = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2)
    assert_follows(Tensor.rand(COUNT, dtype=dtype), lambda x: x)
    assert_follows(Tensor.randn(COUNT, dtype=dtype), normal)
    assert_follows(Tensor.uniform_(COUNT, from_=-1, to_=3, dtype=dtype), lambda x: (x + 1) / 4)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16])
def test_the_upper_bound_is_never_drawn(dtype):
    assert Tensor.rand(COUNT, dtype=dtype).max().item() < 1
    assert Tensor.uniform_(COUNT, from_=1, to_=2, dtype=dtype).max().item() < 2


def test_draws_are_unrelated_to_their_neighbours_and_to_each_other():
    first, second = Tensor.rand(COUNT).numpy(), Tensor.rand(COUNT).numpy()
    correlations = np.corrcoef([first, second, np.roll(first, 1), np.roll(second, 64)])
    assert np.abs(correlations - np.eye(4)).max() < 4 / math.sqrt(COUNT)


def test_discrete_draws_have_their_frequencies():
    weights, chances = Tensor([0.0, 1, 0, 3, 4, 0]), [0, 1 / 8, 0, 3 / 8, 1 / 2, 0]
    assert_frequencies(Tensor.randint(-2, 5, (COUNT,)) + 2, [1 / 7] * 7)
    assert_frequencies(Tensor.full((COUNT,), 0.3).bernoulli().long(), [0.7, 0.3])
    assert_frequencies(weights.multinomial(COUNT, replacement=True), chances)
    assert_frequencies(weights.expand(COUNT, 6).multinomial(1), chances)
    assert_frequencies(Tensor.stack([Tensor.randperm(3)[0] for _ in range(300)]), [1 / 3] * 3)


def test_multinomial_without_replacement_repeats_nothing():
    drawn = Tensor([1.0, 0, 3, 4]).expand(COUNT, 4).multinomial(3)
    assert (drawn.sort().values == Tensor([0, 2, 3])).all()
    assert_frequencies(drawn[:, 0], [1 / 8, 0, 3 / 8, 1 / 2])


def test_randint_reaches_the_whole_of_a_64_bit_range():
    assert_follows(Tensor.randint(-(2**63), 2**63, (COUNT,)), lambda x: x / 2**64 + 0.5)


def test_dropout_keeps_the_mean_and_drops_whole_channels_when_asked():
    dropped = Tensor.ones(COUNT).dropout(0.75)
    assert set(dropped.tolist()) == {0, 4}
    assert_frequencies(dropped.bool().long(), [0.75, 0.25])
    assert set(Tensor.ones(4, 9, 2, 3).dropout2d().sum((2, 3)).flatten().tolist()) == {0, 12}


@pytest.mark.parametrize(
    ("spatial", "rank", "independent"),
    [(1, 2, 1), (1, 3, 2), (2, 3, 2), (2, 4, 2), (2, 5, 2), (3, 4, 1), (3, 5, 2)],
)
def test_channel_dropout_draws_along_the_axes_that_pytorch_does(spatial, rank, independent):
    shape = (32, 8, 4, 3, 2)[:rank]
    dropped = getattr(Tensor.ones(shape), f"dropout{spatial}d")().numpy()
    varies = [bool(np.ptp(dropped, axis).any()) for axis in range(rank)]
    assert varies == [axis < independent for axis in range(rank)]


def test_values_depend_on_the_seed_and_the_order_of_creation_only():
    first, second = Tensor.rand(5), Tensor.randn(5)
    expected = [second.tolist(), first.tolist()][::-1]
    zyxc.manual_seed(1)
    with Tape():
        first = Tensor.rand(5)
    assert [first.tolist(), Tensor.randn(5).tolist()] == expected
    zyxc.manual_seed(2)
    assert Tensor.rand(5).tolist() != expected[0]


def test_replays_draw_what_a_plain_loop_would(backend):
    expected = [Tensor.rand(5).tolist() for _ in range(5)]
    with Tape() as tape:
        step = tape.freeze([Tensor.rand(5), Tensor.rand(5)])
    for _ in range(2):
        zyxc.manual_seed(1)
        drawn = [*step.replay([]), Tensor.rand(5), *step.replay([])]
        assert [tensor.tolist() for tensor in drawn] == expected


def test_threads_share_one_sequence():
    expected = sorted(Tensor.rand(()).item() for _ in range(200))
    zyxc.manual_seed(1)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: Tensor.rand(()).item(), range(200))) == expected


def test_a_draw_in_another_thread_does_not_make_a_tape_repeat_itself():
    with Tape() as tape, ThreadPoolExecutor(1) as pool:
        first = Tensor.rand(5)
        pool.submit(Tensor.rand, 5).result()
        step = tape.freeze([first, Tensor.rand(5)])
    assert len({tuple(tensor.tolist()) for _ in range(2) for tensor in step.replay([])}) == 4


def test_unseeded_processes_differ():
    command = [sys.executable, "-c", "import zyxc; print(zyxc.Tensor.rand(4).tolist())"]
    assert subprocess.check_output(command) != subprocess.check_output(command)
