"""`zyxc.quantize`: its arithmetic, the models that it takes, and what it saves."""

import numpy as np
import pytest

import zyxc
from tests.precision.values import error, first, normal
from zyxc import DType, DTypeError, SettingError, Tape, TapeError, Tensor, nn
from zyxc.graph.node import ancestors
from zyxc.graph.ops import Op


@pytest.fixture(autouse=True)
def seeded():
    zyxc.manual_seed(0)


def frozen(model, x, **options):
    """On other values than it is replayed with."""
    with Tape(x := Tensor(np.zeros_like(x.numpy()))) as tape:
        return tape.freeze([first(model(x))], **options)


def products_in(step):
    """The dtypes of the products that a replay computes."""
    program = step._trace.program()
    live = ancestors([program.nodes()[program.outputs[0]]])
    return [node.dtype for node in live if node.op is Op.CONTRACT]


def bytes_in(model):
    return [name for name, tensor in model.state_dict().items() if tensor.dtype is DType.I8]


def test_the_arithmetic_of_a_linear_layer(backend):
    layer, x = nn.Linear(67, 19), normal(13, 67) + 1
    small = zyxc.quantize(layer, [x[:5], x[5:]])
    weight, step = layer.weight.numpy(), (x.max() - x.min()) / 255
    scale, zero = np.abs(weight).max(1, keepdims=True) / 127, np.rint(-x.min() / step)
    beyond = 2 * x
    inputs = (np.clip(np.rint(beyond / step) + zero, 0, 255) - zero) * step
    expected = inputs @ (np.rint(weight / scale) * scale).T + layer.bias.numpy()
    compiled = zyxc.jit(small)
    compiled(x)
    np.testing.assert_allclose(compiled(beyond), expected, atol=1e-5)
    np.testing.assert_allclose(small(beyond), expected, atol=1e-5)


def test_each_channel_has_its_own_scale():
    layer, x = nn.Linear(32, 3, bias=False), Tensor(normal(50, 32))
    layer.weight.assign(layer.weight * Tensor([[1e-4], [1e4], [0.0]]))
    got, expected = zyxc.quantize(layer, x)(x), layer(x)
    assert max(error(got[:, channel], expected[:, channel]) for channel in (0, 1)) < 0.02
    assert got[:, 2].tolist() == [0] * 50


LAYERS = {
    "Conv1d": (lambda: nn.Conv1d(5, 7, 3, dilation=2), (2, 5, 20), 1),
    "Conv2d": (lambda: nn.Conv2d(6, 20, 3, padding=1), (2, 6, 7, 9), 1),
    "Conv3d": (lambda: nn.Conv3d(2, 4, 2, stride=2), (1, 2, 4, 6, 5), 1),
    "grouped": (
        lambda: nn.Conv2d(6, 8, 3, groups=2, padding_mode="reflect", padding=1),
        (2, 6, 5, 5),
        1,
    ),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, groups=6, padding=1), (2, 6, 5, 5), 1),
    "transposed": (lambda: nn.ConvTranspose2d(6, 4, 3, stride=2, groups=2), (2, 6, 5, 5), 1),
    "LSTM": (lambda: nn.LSTM(12, 16), (3, 4, 12), 2),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32), (2, 5, 16), 4),
    "in halves": (lambda: nn.Linear(16, 8, dtype=DType.BF16), (4, 16), 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_run_in_integers(name):
    make, shape, weights = LAYERS[name]
    layer = make()
    x = Tensor(normal(*shape) + 0.5, layer.parameters()[0].dtype)
    small = zyxc.quantize(layer, [x])
    assert len(bytes_in(small)) == weights
    step = frozen(small, x, device="c" if name in ("Conv2d", "encoder") else "reference")
    assert 0 < error(step.replay([x])[0], first(layer.eval()(x))) < 0.025
    assert products_in(step).count(DType.F32) == 2 * (name == "encoder")


class Tied(nn.Module):
    def __init__(self):
        self.table, self.norm = nn.Embedding(300, 128), nn.LayerNorm(128)
        self.layers = [nn.Linear(128, 128) for _ in range(2)]
        self.head = nn.Linear(128, 300, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids, gain=1.0):
        x = self.table(ids)
        for layer in self.layers:
            x = x + layer(x).gelu()
        return {"logits": self.head(self.norm(x)) * gain}


IDS = np.arange(300).reshape(10, 30)


def test_tables_ties_names_and_other_shapes():
    model = Tied()
    small = zyxc.quantize(model, [{"ids": IDS}, (IDS[:2], 2.0)])
    assert bytes_in(small) == ["table.weight", "layers.0.weight", "layers.1.weight"]
    ids = Tensor([[7, 299, 0]])
    assert error(small(ids=ids, gain=3.0)["logits"], model(ids, 3.0)["logits"]) < 0.02
    with pytest.raises(IndexError):
        small(Tensor([300]) + 0)["logits"].numpy()


def test_a_product_that_calibration_never_reached_is_in_floats():
    table = Tensor.randn(10, 8)

    def model(ids, is_scored=False):
        return table[ids] @ table.T if is_scored else table[ids]

    ids = Tensor([1, 2, 7])
    assert error(zyxc.quantize(model, [ids])(ids, True), model(ids, True)) < 0.02


def test_weights_save_in_a_quarter_of_the_space_and_load(tmp_path):
    model = nn.Sequential(nn.Embedding(300, 256), nn.Linear(256, 256), nn.Linear(256, 99))
    small = zyxc.quantize(model, IDS[:2])
    zyxc.save_weights(floats := tmp_path / "floats.safetensors", model)
    zyxc.save_weights(path := tmp_path / "bytes.safetensors", small)
    assert path.stat().st_size < 0.26 * floats.stat().st_size

    for parameter in model.parameters():
        parameter.assign(Tensor.randn(*parameter.shape))
    other = zyxc.quantize(model, IDS[:1, :1])
    step = frozen(other, ids := Tensor(IDS[0]))
    step.replay([ids])
    other.load_state_dict(zyxc.load_weights(path))
    np.testing.assert_allclose(step.replay([ids])[0], small(ids), atol=1e-5)

    step.save(tape := tmp_path / "step.zyxc")
    assert tape.stat().st_size < 0.29 * floats.stat().st_size
    assert zyxc.load(tape).replay([ids])[0].tolist() == step.replay([ids])[0].tolist()


def test_the_model_is_left_as_it_was_and_its_twin_is_for_inference():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    before = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    small = zyxc.quantize(model, x := Tensor(normal(16, 8)))
    assert model.training
    assert {name: tensor.tolist() for name, tensor in model.state_dict().items()} == before
    assert error(got := small.train()(x), model.eval()(x)) < 0.02
    model[0].bias.assign(100.0)
    assert small(x).tolist() == got.tolist()
    assert small.parameters() == []


def test_a_function_with_state():
    weight, total = Tensor(normal(16, 4)), Tensor.zeros(5, 4)

    def accumulate(x):
        return total.assign(total + zyxc.einsum("mk,kn->mn", x, weight)) * 1

    small = zyxc.quantize(accumulate, [x := normal(5, 16, seed=1)])
    assert not total.numpy().any()
    once = small(x).numpy()
    assert 0 < error(once, x @ weight.numpy()) < 0.02
    np.testing.assert_allclose(zyxc.jit(small)(x), 2 * once, rtol=1e-6)
    np.testing.assert_allclose(total, 2 * once, rtol=1e-6)
    weight.assign(0.0)
    with pytest.raises(TapeError, match="assigned since"):
        small(x)


def test_a_model_may_branch_on_its_values():
    class Branching(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y if y.sum().item() > 0 else -y

    model, x = Branching(8, 8, bias=False), Tensor(normal(4, 8))
    small = zyxc.quantize(model, [x, -x])
    assert max(error(small(each), model(each)) for each in (x, -x)) < 0.02


def test_skipped_layers_stay_in_floats():
    model = Tied()
    small = zyxc.quantize(model, IDS, skip=[model.head, model.layers[0].weight])
    assert bytes_in(small) == ["layers.1.weight"]


def test_a_sum_that_could_leave_32_bits_is_in_floats():
    layer, x = nn.Linear(70_000, 1, bias=False), Tensor.ones(1, 70_000)
    layer.weight.assign(1.0)
    assert zyxc.quantize(layer, x)(x).item() == pytest.approx(70_000, rel=1e-4)


def test_gradients_pass_through_the_rounding():
    layer, x = nn.Linear(8, 8), Tensor(normal(4, 8))
    small = zyxc.quantize(layer, x)
    with Tape() as tape:
        got, expected = (tape.gradient(each(x).square().sum(), x)[0] for each in (small, layer))
    assert error(got, expected) < 0.03


def test_other_tensors_are_read_at_their_current_values():
    weight, prompt = Tensor(normal(8, 8)), Tensor(normal(3, 8, seed=1))
    small = zyxc.quantize(lambda gain: prompt @ weight * gain, Tensor(1.0), skip=prompt)
    compiled = zyxc.jit(small)
    before = compiled(Tensor(1.0))
    prompt.assign(prompt.flip(0))
    np.testing.assert_allclose(compiled(Tensor(1.0)), before.flip(0), atol=1e-6)


def test_what_is_refused():
    layer, x = nn.Linear(4, 4), Tensor.ones(2, 4)
    broken = nn.Linear(4, 4)
    broken.weight.assign(float("nan"))
    for kind, message, arguments, options in [
        (SettingError, "no calibration data", (layer, []), {}),
        (DTypeError, "batches of inputs", (layer, 3), {}),
        (SettingError, "batch 2.*infinity or NaN", (layer, [x, x / 0]), {}),
        (SettingError, "'weight' holds infinity or NaN", (broken, x), {}),
        (SettingError, "found no weight", (Tensor.matmul, [(x, x.T)]), {}),
        (SettingError, "no part of the model", (layer, x), {"skip": broken}),
        (DTypeError, "a module or a function", (layer.state_dict(), x), {}),
        (DTypeError, "in floats", (zyxc.quantize(layer, x), x), {}),
    ]:
        with pytest.raises(kind, match=message):
            zyxc.quantize(*arguments, **options)
