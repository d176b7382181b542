"""Layers that need no pattern, since rules and generated code make one kernel of them."""

import numpy as np
import pytest

import zyxc
from tests.patterns.harness import assert_agree, freeze, normal
from zyxc import Tensor, nn
from zyxc.graph.ops import Op
from zyxc.tune.tunable import Generated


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


def test_batch_norm_and_relu_run_in_their_convolution_s_kernel():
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


@pytest.mark.parametrize("widths", [(16, 16, 16), (5, 33)])
def test_matmuls_that_share_an_input_run_as_one(widths, empty_cache, monkeypatch):
    def cost(kernel, schedule):
        """Every product costs the same, so that the merged form wins on any CPU."""
        ops = {each.op for each in kernel.fused_op.program.instructions}
        return 1e-3 if Op.CONTRACT in ops else 1e-6

    monkeypatch.setattr(Generated, "estimate", cost)
    layers, x = [nn.Linear(32, width) for width in widths], Tensor(*normal((24, 32)))
    with zyxc.Tape(x) as tape:
        outputs = [layer(x) for layer in layers]
        merged = tape.freeze(outputs, device="c")
    apart = tape.freeze(outputs, device="c", disable=["merge-matmuls"])
    assert "merge-matmuls" in merged.explain()
    for frozen, products in ((merged, 1), (apart, len(widths))):
        assert sum(kernel.ops.count("contract") for kernel in frozen.plan.kernels) == products
        for layer, result in zip(layers, frozen.replay([x]), strict=True):
            np.testing.assert_allclose(result.numpy(), layer(x).numpy(), atol=1e-5)
