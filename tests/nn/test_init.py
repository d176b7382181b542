import numpy as np
import pytest
import torch

import zyxc
from zyxc import Tensor, nn

CASES = [
    ("constant_", {"val": 0.25}),
    ("zeros_", {}),
    ("ones_", {}),
    ("uniform_", {"a": -1.0, "b": 3.0}),
    ("normal_", {"mean": 1.0, "std": 0.5}),
    ("trunc_normal_", {"mean": 0.5, "std": 2.0, "a": -1.0}),
    ("trunc_normal_", {"std": 0.02}),
    ("xavier_uniform_", {"gain": 2.0}),
    ("xavier_normal_", {}),
    ("kaiming_uniform_", {"a": 2.0}),
    ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_initializer_has_pytorchs_distribution(name, options):
    zyxc.manual_seed(0)
    torch.manual_seed(0)
    shape, levels = (100, 20, 3, 3), [0.02, 0.2, 0.5, 0.8, 0.98]
    weight = Tensor.full(shape, 9.0)
    assert getattr(nn.init, name)(weight, **options) is weight
    wanted = getattr(torch.nn.init, name)(torch.empty(shape), **options).numpy()
    np.testing.assert_allclose(
        np.quantile(weight.numpy(), levels), np.quantile(wanted, levels), atol=0.1 * wanted.std()
    )


@pytest.mark.parametrize("name", ["linear", "conv2d", "sigmoid", "relu", "leaky_relu", "selu"])
def test_gain(name):
    assert nn.init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))


def test_mistakes_are_named():
    with pytest.raises(zyxc.ShapeError, match="two or more axes"):
        nn.init.xavier_uniform_(Tensor.zeros(3))
    with pytest.raises(ValueError, match="mode must be 'fan_in' or 'fan_out'"):
        nn.init.kaiming_normal_(Tensor.zeros(3, 3), mode="in")
    with pytest.raises(zyxc.DTypeError, match="float tensor, got I64"):
        nn.init.normal_(Tensor([1, 2]))
