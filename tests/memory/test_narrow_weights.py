"""Narrow weights are widened in registers, and behave as the floats that they stand for."""

import gguf
import numpy as np
import pytest
import safetensors.numpy

import zyxc
from tests.io.tape_files import SAMPLES
from tests.io.weight_files import write_gguf
from zyxc import DType, DTypeError, FormatError, SettingError, Tape, Tensor, nn, optim
from zyxc.graph.encoded import encoding_of

OUTPUTS, INPUTS = 1000, 512
FLOAT_BYTES = 4 * OUTPUTS * INPUTS
# Where each block's F16 scales are.
KINDS = {"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}


def from_gguf(path, kind, seed=0):
    """A weight of random blocks, and its values as the gguf package decodes them."""
    random, scales, kind = np.random.default_rng(seed), KINDS[kind], gguf.GGMLQuantizationType[kind]
    length, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(OUTPUTS, INPUTS // length, nbytes), dtype=np.uint8)
    for at in scales:
        values = random.normal(0, 0.01, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., at : at + 2] = values.view(np.uint8)
    write_gguf(path, blocks.reshape(OUTPUTS, -1), kind)
    return zyxc.load_weights(path)["w"], gguf.dequantize(blocks.reshape(OUTPUTS, -1), kind)


def held_bytes(step):
    return step._plan.executable.bytes_of("input") + step.plan.peak_bytes


def product(weight, rows):
    x = Tensor.randn(rows, INPUTS).realize()
    with Tape() as tape:
        return tape.freeze([x.linear(weight())], [x]), x


def assert_product(found, x, weight):
    expected = x.numpy() @ weight.T
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_gguf_blocks_stay_narrow(compiled, tmp_path, kind, rows):
    weight, expected = from_gguf(tmp_path / "w.gguf", kind)
    assert weight.dtype is DType.F32
    np.testing.assert_array_equal(weight, expected)
    step, x = product(lambda: weight, rows)
    assert_product(step.replay([x])[0], x, expected)
    assert held_bytes(step) < 0.9 * FLOAT_BYTES


def _interleaved(packed, scales):
    steps = Tensor.stack([packed & 15, packed >> 4], -1).flatten(-2).float() - 8
    return (steps * scales).flatten(1)


def _halves(packed, scales):
    return ((Tensor.cat([packed & 15, packed >> 4], -1).float() - 8) * scales).flatten(1)


def _from_table(packed, scales):
    table = Tensor.linspace(-1, 1, 16) ** 3
    return (table[Tensor.cat([packed & 15, packed >> 4], -1).long()] * scales).flatten(1)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("dequantize", [_interleaved, _halves, _from_table])
def test_a_dequantization_in_plain_ops_is_never_stored(dequantize, rows):
    packed = Tensor.randint(0, 256, (OUTPUTS, INPUTS // 32, 16)).to(DType.U8).realize()
    scales = Tensor.rand(OUTPUTS, INPUTS // 32, 1).realize()
    step, x = product(lambda: dequantize(packed, scales), rows)
    assert_product(step.replay([x])[0], x, dequantize(packed, scales).numpy())
    assert held_bytes(step) < 0.9 * FLOAT_BYTES


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.I8])
def test_a_cast_weight_is_never_stored_wide(dtype):
    weight = (Tensor.randn(OUTPUTS, INPUTS) * 20).to(dtype).realize()
    for rows in (1, 7):
        step, x = product(weight.float, rows)
        assert_product(step.replay([x])[0], x, weight.numpy().astype(np.float32))
        assert step.plan.peak_bytes < 0.7 * FLOAT_BYTES


def test_a_quantized_weight_in_bf16_is_not_packed_wide():
    weight = zyxc.quantize(nn.Linear(INPUTS, OUTPUTS, dtype=DType.BF16), bits=4).weight
    step, x = product(weight.float, 7)
    assert_product(step.replay([x])[0], x, weight.numpy().astype(np.float32))
    assert not step._plan.executable.prepacks


def test_a_tape_follows_assigns_between_formats(tmp_path):
    weight, expected = from_gguf(tmp_path / "w.gguf", "Q4_0")
    step, x = product(lambda: weight, 2)
    others = [from_gguf(tmp_path / kind, kind, 1) for kind in ("Q4_0", "Q8_0")]
    for value, values in [(Tensor(weight), expected), others[0], (expected * 2,) * 2, others[1]]:
        weight.assign(value)
        assert_product(step.replay([x])[0], x, values)
    assert held_bytes(step) < 0.9 * FLOAT_BYTES


def test_a_narrow_weight_works_wherever_floats_do(tmp_path):
    weight, expected = from_gguf(tmp_path / "w.gguf", "Q4_0")
    x = Tensor.randn(3, INPUTS).realize()
    np.testing.assert_array_equal(weight[Tensor([5, 2])], expected[[5, 2]])
    assert_product(x.linear(weight), x, expected)
    assert_product(zyxc.jit(Tensor.linear)(x, weight), x, expected)
    step, x = product(lambda: weight, 3)
    step.save(tmp_path / "step.zyxc")
    assert (tmp_path / "step.zyxc").stat().st_size < FLOAT_BYTES / 5
    assert_product(zyxc.load(tmp_path / "step.zyxc").replay([x])[0], x, expected)
    zyxc.save_weights(tmp_path / "w.safetensors", {"w": weight})
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(tmp_path / "w.safetensors")["w"], expected
    )
    with Tape() as tape:
        optim.SGD(1.0).update([weight], tape.gradient(step.replay([x])[0].sum(), [weight]))
        training = tape.freeze([], [])
    training.replay([])
    np.testing.assert_allclose(weight, expected - x.numpy().sum(0), atol=1e-5)
    assert_product(step.replay([x])[0], x, weight.numpy())


class Network(nn.Module):
    def __init__(self):
        zyxc.manual_seed(0)
        self.words, self.mix = nn.Embedding(50, 64), nn.Conv1d(64, 40, 3)
        self.head = nn.Linear(40, 300)
        self.fast = zyxc.jit(self.forward)

    def forward(self, ids):
        return self.head(self.mix(self.words(ids).transpose(1, 2)).relu().transpose(1, 2))


@pytest.mark.parametrize(("bits", "error"), [(8, 0.015), (4, 0.2)])
def test_weight_only_quantization(tmp_path, bits, error):
    model, ids = Network(), Tensor.randint(0, 50, (2, 9))
    model(ids).numpy()  # The first run also draws the weights, and so may round in another way.
    expected, small = model(ids).numpy(), zyxc.quantize(model, bits=bits)
    found = small(ids).numpy()
    assert 0 < np.linalg.norm(found - expected) < error * np.linalg.norm(expected)
    np.testing.assert_allclose(small.fast(ids), found, atol=1e-5)
    np.testing.assert_array_equal(model(ids), expected)
    assert [name for name, _ in small.named_parameters()] == ["mix.bias", "head.bias"]

    paths = tmp_path / "floats.safetensors", tmp_path / "small.safetensors"
    for path, each in zip(paths, (model, small), strict=True):
        zyxc.save_weights(path, each)
    assert paths[1].stat().st_size < (bits + 2) / 32 * paths[0].stat().st_size
    model.load_state_dict(zyxc.load_weights(paths[1]))
    np.testing.assert_array_equal(model(ids), found)
    assert encoding_of(model.head.weight._node)


def test_quantization_keeps_any_magnitude_and_zeros():
    layer = nn.Linear(32, 4)
    layer.weight.assign(layer.weight * Tensor([[1e-30], [0.0], [1.0], [1e30]]))
    found, expected = zyxc.quantize(layer).weight.numpy(), layer.weight.numpy()
    assert (np.abs(found - expected) <= np.abs(expected).max(1, keepdims=True) / 200).all()


def test_what_cannot_be_quantized_is_named(tmp_path):
    model = Network()
    assert not encoding_of(zyxc.quantize(model, skip=[model.head]).head.weight._node)
    with pytest.raises(SettingError, match="bits must be 8, or 4 with no calibration"):
        zyxc.quantize(model, bits=3)
    with pytest.raises(SettingError, match="found no weight"):
        zyxc.quantize(nn.Linear(3, 5))
    with pytest.raises(DTypeError, match="give calibration"):
        zyxc.quantize(lambda x: x)
    model.head.weight.assign(model.head.weight / 0)
    with pytest.raises(SettingError, match=r"head\.weight has infinity or NaN"):
        zyxc.quantize(model)
    metadata = {"zyxc_format": "2", "zyxc_quantized": '{"w": [4, "F32", [3, 32]]}'}
    safetensors.numpy.save_file({"w": np.zeros((2, 1, 18), np.uint8)}, tmp_path / "w", metadata)
    with pytest.raises(FormatError, match="blocks of 'w' do not fit"):
        zyxc.load_weights(tmp_path / "w")


def test_the_sample_of_format_2_opens():
    weights, steps = zyxc.load_weights(SAMPLES / "quantized_2.safetensors"), np.arange(32) % 16 - 8
    np.testing.assert_array_equal(weights["four"], [steps, steps * -0.5])
    np.testing.assert_array_equal(weights["eight"], [np.arange(32) * 8 - 127])
