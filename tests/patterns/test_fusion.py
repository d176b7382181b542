"""Layers that need no pattern, since rules and generated code make one kernel of them."""

import numpy as np

import zyxc
from tests.patterns.harness import assert_agree, freeze, normal
from zyxc import Tensor, nn


def kernels_of(function, *shapes):
    arrays = normal(*shapes)
    frozen = freeze(function, arrays)
    assert_agree(frozen, freeze(function, arrays, device="reference"), arrays, tolerance=1e-4)
    return frozen


def test_linear_with_gelu_is_one_kernel():
    frozen = kernels_of(lambda _, x, w, b: [x.linear(w, b).gelu()], (64, 96), (128, 96), (128,))
    (kernel,) = frozen.plan.kernels
    assert {"contract", "add", "erf"} <= set(kernel.ops)


def test_a_residual_with_layer_norm_is_one_kernel():
    def block(_, x, y, weight, bias):
        total = x + y
        return [total.layer_norm((96,), weight, bias), total]

    (kernel,) = kernels_of(block, (64, 96), (64, 96), (96,), (96,)).plan.kernels
    assert {"add", "reduce"} <= set(kernel.ops)


def test_batch_norm_folds_into_its_convolution_with_relu():
    norm = nn.BatchNorm2d(16)
    model = nn.Sequential(nn.Conv2d(8, 16, 3), norm, nn.ReLU()).eval()
    image, mean, spread, weight = normal((2, 8, 14, 14), (16,), (16,), (16,))
    norm.running_mean.assign(mean), norm.running_var.assign(spread**2), norm.weight.assign(weight)
    x = Tensor(image)
    with zyxc.Tape(x) as tape:
        frozen = tape.freeze([model(x)], device="c")
    (product,) = [kernel for kernel in frozen.plan.kernels if set(kernel.ops) - {"reshape"}]
    assert "contract" in product.ops and not {"sqrt", "div"} & set(product.ops)
    np.testing.assert_allclose(frozen.replay([x])[0].numpy(), model(x).numpy(), atol=1e-4)


def test_matmuls_that_share_an_input_get_a_merged_form():
    layers, x = [nn.Linear(32, 16) for _ in range(3)], Tensor(*normal((24, 32)))
    with zyxc.Tape(x) as tape:
        frozen = tape.freeze([layer(x) for layer in layers], device="c")
    assert "merge-matmuls" in frozen.explain()
    for layer, result in zip(layers, frozen.replay([x]), strict=True):
        np.testing.assert_allclose(result.numpy(), layer(x).numpy(), atol=1e-5)
