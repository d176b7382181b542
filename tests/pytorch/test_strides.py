"""Results have the strides of eager PyTorch, also where its tracing predicts others."""

import pytest
import torch
from torch.nn import functional

from tests.pytorch.harness import assert_like_eager, compiled, no_fallback


def _channels_last(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def _many_ops(x):
    return {
        "roll": x.roll(1, 2),
        "roll of channels": x.roll(1, 1),
        "roll, then more": x.roll((1, 1), (2, 3)).exp(),
        "roll, then contiguous": x.roll(1, 2).contiguous(),
        "flip": x.flip(2),
        "cat": torch.cat([x, x], 1),
        "cumsum": x.cumsum(1),
        "sort": x.sort(2).values,
        "tril": x.tril(),
        "softmax": x.softmax(1),
        "mean": x.mean((2, 3), keepdim=True),
        "pad": functional.pad(x, (1, 1)),
        "reflect": functional.pad(x, (1, 1, 1, 1), "reflect"),
        "max_pool": functional.max_pool2d(x, 2),
        "global pool": functional.adaptive_max_pool2d(x, 1),
        "group_norm": functional.group_norm(x, 1),
        "index_select": x.index_select(2, torch.tensor([1, 0])),
        "masked_fill": x.masked_fill(x > 0, 1),
    }


@pytest.mark.parametrize(
    "x",
    [_channels_last(2, 3, 4, 5), _channels_last(2, 1, 4, 5), torch.randn(5, 4, 3, 2).mT],
    ids=["channels-last", "one channel", "transposed"],
)
def test_strides_are_those_of_eager_pytorch(x):
    with no_fallback():
        found = compiled(_many_ops)(x)
    expected = _many_ops(x)
    torch.testing.assert_close(found, expected)
    assert {name: y.stride() for name, y in found.items()} == {
        name: y.stride() for name, y in expected.items()
    }


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_keeps_channels_last(mode):
    def function(x):
        return functional.interpolate(x, scale_factor=2, mode=mode)

    x = _channels_last(2, 3, 4, 5)
    torch.testing.assert_close(compiled(function)(x), function(x), check_stride=True)


def test_strides_with_gradients_and_sizes_that_vary():
    def function(x):
        return functional.max_pool2d(x.roll(1, 2), 2).roll(1, 1), x.roll(1, 3)

    assert_like_eager(function, _channels_last(2, 3, 4, 6).requires_grad_())
    run = compiled(function, dynamic=True)
    for x in _channels_last(2, 3, 4, 6), _channels_last(3, 5, 6, 8):
        found = run(x.requires_grad_())
        torch.testing.assert_close(found, function(x), check_stride=True)
        found[1].add_(1).sum().backward()
        assert x.grad.unique().tolist() == [1]
