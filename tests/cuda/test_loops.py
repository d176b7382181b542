"""The launches between two jumps are one graph, which a loop launches again."""

import pytest

import zyxc
from tests.transforms.programs import XS, W
from tests.transforms.test_devices import assert_replays, every_kind, frozen
from zyxc import Tensor

pytestmark = pytest.mark.slow


def test_loops_branches_and_their_gradients(cuda):
    assert_replays(frozen(every_kind, W, XS), every_kind)


def test_a_failed_check_leaves_the_loop(cuda):
    table = Tensor([1, 2, 7])
    follow = zyxc.jit(lambda at: zyxc.while_loop(lambda at: at != 1, lambda at: table[at], at))
    with pytest.raises(IndexError, match="index 7"):
        follow(Tensor(2))
    assert follow(Tensor(0)).item() == 1
