"""Models as real exporters write them."""

import warnings

import numpy as np
import pytest

import zyxc
from tests.onnx.models import assert_agrees, floats, parsed
from tests.tiled.forcing import forced, tiled
from zyxc import Tape, Tensor

# As PyTorch writes scaled_dot_product_attention before opset 23.
ATTENTION = """f (float[1, 2, 64, 16] q, float[1, 2, 16, 64] k, float[1, 2, 64, 16] v,
    float[64, 64] mask) => (float[1, 2, 64, 16] y) <float root = {0.5}, float zero = {0}> {
    left = Mul(q, root)
    right = Mul(k, root)
    scores = MatMul(left, right)
    masked = Add(scores, mask)
    weights = Softmax<axis=-1>(masked)
    is_nan = IsNaN(weights)
    guarded = Where(is_nan, zero, weights)
    y = MatMul(guarded, v)
}"""


def test_a_jax_function_runs_at_any_batch_and_has_jax_s_gradient():
    import jax
    import jax2onnx

    kernel, weight = floats(4, 2, 3, 3), floats(4, 5)

    def predict(images):
        features = jax.nn.gelu(jax.lax.conv(images, kernel, (2, 2), "SAME")).mean((2, 3))
        _, sums = jax.lax.scan(lambda total, row: (total / 2 + row,) * 2, weight[0], weight)
        return jax.nn.log_softmax(jax.nn.standardize(features) @ sums)

    model = zyxc.onnx.load(jax2onnx.to_onnx(predict, [("batch", 2, 8, 8)]))
    for batch in (1, 3):
        images = floats(batch, 2, 8, 8)
        np.testing.assert_allclose(model(images)[0].numpy(), predict(images), atol=1e-4)
    source = Tensor(images)
    with Tape() as tape:
        (gradient,) = tape.gradient(model(source)[0][:, 0].sum(), [source])
    expected = jax.grad(lambda images: predict(images)[:, 0].sum())(images)
    np.testing.assert_allclose(gradient.numpy(), expected, atol=1e-4)


def test_a_pytorch_model_has_pytorch_s_values_and_gradients(tmp_path):
    import torch
    from torch import nn

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.Upsample(scale_factor=2))
            self.norm, self.lstm = nn.LayerNorm(4), nn.LSTM(4, 3, bidirectional=True)

        def forward(self, x):
            return self.lstm(self.norm(self.stem(x).permute(2, 0, 1)))[0].softmax(0)

    torch.manual_seed(0)
    reference, path = Reader().eval(), tmp_path / "m.onnx"
    with warnings.catch_warnings(action="ignore"):
        axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 2: "time"}}}
        torch.onnx.export(
            reference, torch.ones(1, 2, 4), path, opset_version=11, dynamo=False, **axes
        )
    model, x = zyxc.onnx.load(path), floats(3, 2, 6)
    expected = reference(torch.tensor(x))
    expected[0].sum().backward()
    np.testing.assert_allclose(model(x=x)[0].numpy(), expected.detach(), atol=1e-5)
    with Tape(model) as tape:
        weight = dict(model.named_parameters())["stem.0.weight"]
        (gradient,) = tape.gradient(model(x=x)[0][0].sum(), [weight])
    np.testing.assert_allclose(gradient.numpy(), reference.stem[0].weight.grad, atol=1e-5)


def test_pytorch_s_attention_reaches_the_tiled_kernel_and_keeps_its_nans(backend):
    source = parsed(ATTENTION)
    q, k, v = floats(3, 1, 2, 64, 16)
    feeds = {"q": q, "k": k.mT.copy(), "v": v, "mask": floats(64, 64)}
    feeds["mask"][3], q[0, 0, 5, 0], v[0, 1, 7, 2] = -np.inf, np.nan, np.nan
    model, inputs = zyxc.onnx.load(source), list(map(Tensor, feeds.values()))
    assert_agrees(source, feeds, model)
    if backend == "c":
        with forced(), Tape(inputs) as tape:
            frozen = tape.freeze(model(*inputs))
        assert tiled(frozen.plan.kernels)
        np.testing.assert_allclose(frozen.replay(inputs)[0], model(*inputs)[0], atol=1e-5)


def test_pytorch_s_attention_scales_a_huge_masked_key_before_the_product():
    q, k, v = floats(3, 1, 2, 64, 16)
    mask = np.zeros((64, 64), np.float32)
    q[:], mask[:, 60:] = 1, -np.inf
    model = zyxc.onnx.load(parsed(ATTENTION))
    (expected,) = model(q, k.mT.copy(), v, mask)
    k[:, :, 60:] = 5e37
    assert model(q, k.mT.copy(), v, mask)[0].tolist() == expected.tolist()


@pytest.mark.published
@pytest.mark.parametrize("backend", ["c"], indirect=True)
def test_minilm_s_published_file_agrees_with_onnx_runtime(backend):
    from bench import minilm
    from examples.published import file_of

    differences = minilm.largest_differences(file_of(minilm.MODEL, "onnx/model.onnx"), [19])
    assert dict(differences)[19] < minilm.TOLERANCE
