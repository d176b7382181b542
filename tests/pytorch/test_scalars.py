"""Scalars that a tensor's dtype cannot hold."""

import pytest
import torch

from tests.pytorch.harness import assert_like_eager, compiled
from zyxc import ZyxcWarning

_BYTES = torch.tensor([0, 7, 255], dtype=torch.uint8)


def test_minus_one_is_the_largest_byte():
    assert compiled(lambda x: x != -1)(_BYTES).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("x", "scalar"),
    [
        (_BYTES, -1),
        (_BYTES, 263),
        (torch.tensor([-128, -56, 127], dtype=torch.int8), 200),
        (torch.tensor([-5, 7, 2**31 - 1], dtype=torch.int32), 2**32 + 7),
        (torch.tensor([-60000, 0.5, torch.inf], dtype=torch.float16), 70000.0),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_comparisons_and_arithmetic(x, scalar, dynamic):
    def function(x, s):
        compared = x == s, x != s, x < s, x <= s, x > s, x >= s
        divided = x / s, x // s, x % s, x.fmod(s), x.div(s, rounding_mode="trunc")
        return *compared, *divided, x + s, x - s, s - x, x * s

    assert_like_eager(function, x, scalar, tolerance=0, dynamic=dynamic)


def test_other_ops_leave_such_a_scalar_to_pytorch():
    with pytest.warns(ZyxcWarning, match="min=-1 does not fit in torch.uint8"):
        torch.testing.assert_close(compiled(lambda x: x.clamp(-1))(_BYTES), _BYTES.clamp(-1))
    with pytest.warns(ZyxcWarning), pytest.raises(RuntimeError, match="overflow"):
        compiled(lambda x: x.masked_fill(x > 0, -1e9))(torch.ones(2, dtype=torch.float16))
