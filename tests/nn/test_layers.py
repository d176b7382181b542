"""Each layer, given PyTorch's state dict, gives PyTorch's outputs, gradients and buffers."""

import inspect
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import zyxc
from zyxc import DType, Tensor, nn

random = np.random.default_rng(0)


def floats(*shape):
    return random.standard_normal(shape)


def shares(*shape):
    return random.uniform(0.05, 0.95, shape)


def hidden(*shape):
    """A mask that leaves the first key visible."""
    return (random.random(shape) < 0.4) & (np.arange(shape[-1]) > 0)


@dataclass
class Layer:
    name: str
    args: tuple
    options: dict
    inputs: tuple = ()
    keywords: dict = field(default_factory=dict)

    def on(self, *inputs, **keywords):
        return Layer(self.name, self.args, self.options, inputs, keywords)

    def built(self, library, convert):
        args = [a.built(library, convert) if isinstance(a, Layer) else a for a in self.args]
        options = mapped(convert, self.options)
        if library is torch.nn and self.name in BATCH_FIRST:
            options.setdefault("batch_first", True)
        with warnings.catch_warnings(action="ignore"):
            return getattr(library, self.name)(*args, **options)


def layer(name, *args, **options):
    return Layer(name, args, options)


def mapped(convert, value):
    if isinstance(value, dict):
        return {key: mapped(convert, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(mapped(convert, item) for item in value)
    return convert(value) if isinstance(value, np.ndarray) else value


def leaves(value):
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


BATCH_FIRST = {"RNN", "LSTM", "GRU", "MultiheadAttention", "Transformer"}
BATCH_FIRST |= {"TransformerEncoderLayer", "TransformerDecoderLayer"}
PLAIN = "ReLU ReLU6 SELU SiLU Mish Hardsigmoid Hardswish Sigmoid Tanh GELU Identity Flatten PReLU"
row, line, image, volume = floats(5, 4), floats(2, 4, 9), floats(2, 4, 7, 6), floats(2, 4, 5, 4, 3)
sequence, memory, labels = floats(3, 5, 4), floats(3, 6, 4), np.array([0, 3, 1, 1, 2])
causal = np.triu(np.ones((5, 5), bool), 1)
encoder = layer("TransformerEncoderLayer", 4, 2, 7, 0.0)
decoder = layer("TransformerDecoderLayer", 4, 2, 7, 0.0)

CASES = [
    *(layer(name).on(4 * line) for name in PLAIN.split()),
    layer("ReLU", inplace=False).on(line),
    layer("LeakyReLU", 0.3).on(line),
    layer("PReLU", 4, 0.1).on(image),
    layer("ELU", 0.7).on(line),
    layer("CELU", 0.7).on(line),
    layer("GELU", "tanh").on(line),
    layer("Softplus", 2.0, 1.5).on(line),
    layer("Softmax", 1).on(line),
    layer("LogSoftmax", 0).on(line),
    layer("Flatten", 0, 1).on(image),
    layer("Dropout", 0.0).on(line),
    layer("Dropout2d", 1.0).on(image),
    layer("Linear", 4, 3).on(sequence),
    layer("Linear", 4, 3, bias=False).on(row[0]),
    layer("Embedding", 6, 3).on(labels),
    layer("Embedding", 6, 3, padding_idx=-5).on(labels),
    layer("Sequential", layer("Linear", 4, 3), layer("Tanh"), layer("Linear", 3, 2)).on(row),
    layer("Conv1d", 4, 6, 3, 2, 1, 2, 2).on(line),
    layer("Conv1d", 4, 2, 4, padding="same", padding_mode="circular").on(line),
    layer("Conv2d", 4, 3, (3, 2), (2, 1), (1, 0), bias=False).on(image),
    layer("Conv2d", 4, 4, 3, padding="same", groups=4).on(image[0]),
    layer("Conv2d", 4, 3, 3, padding=(2, 1), padding_mode="reflect").on(image),
    layer("Conv2d", 4, 3, 3, padding="valid", padding_mode="replicate").on(image),
    layer("Conv3d", 4, 2, 2, padding=1).on(volume),
    layer("ConvTranspose1d", 4, 3, 3, 2, 1, 1).on(line),
    layer("ConvTranspose2d", 4, 6, (3, 2), 2, 1, (1, 0), 2, dilation=2).on(image),
    layer("ConvTranspose2d", 4, 2, 3, 3).on(image, output_size=(23, 19)),
    layer("ConvTranspose3d", 4, 2, 2, bias=False).on(volume),
    layer("MaxPool1d", 2, ceil_mode=True).on(line),
    layer("MaxPool2d", 3, 2, 1, return_indices=True).on(image),
    layer("MaxPool3d", 2, 1, dilation=2).on(volume),
    layer("AvgPool1d", 3, 2, 1, count_include_pad=False).on(line),
    layer("AvgPool2d", 2, ceil_mode=True, divisor_override=3).on(image),
    layer("AvgPool3d", 2).on(volume),
    layer("AdaptiveAvgPool1d", 4).on(line),
    layer("AdaptiveAvgPool2d", (3, None)).on(image),
    layer("AdaptiveAvgPool3d", 1).on(volume),
    layer("AdaptiveMaxPool1d", 4, True).on(line),
    layer("AdaptiveMaxPool2d", 3).on(image),
    layer("AdaptiveMaxPool3d", 2).on(volume),
    layer("Upsample", scale_factor=2).on(image),
    layer("Upsample", (5, 9), mode="bilinear", align_corners=True).on(image),
    layer("LayerNorm", 9, 1e-2).on(line),
    layer("LayerNorm", (7, 6), bias=False).on(image),
    layer("LayerNorm", [9], elementwise_affine=False).on(line),
    layer("RMSNorm", 9).on(line),
    layer("RMSNorm", (4, 9), 0.1, False).on(line),
    layer("GroupNorm", 2, 4).on(image),
    layer("GroupNorm", 4, 4, 0.1, False).on(line),
    layer("GroupNorm", 2, 4, bias=False).on(line),
    layer("BatchNorm1d", 4).on(row),
    layer("BatchNorm1d", 4, bias=False).on(row),
    layer("Identity", 4, eps=0.1).on(row),
    layer("MaxPool1d", np.int64(2)).on(line),
    layer("BatchNorm1d", 4, momentum=None, affine=False).on(line),
    layer("BatchNorm2d", 4, 0.1, 0.3).on(image),
    layer("BatchNorm2d", 4, track_running_stats=False).on(image),
    layer("BatchNorm3d", 4).on(volume),
    layer("RNNCell", 4, 3, nonlinearity="relu").on(row, floats(5, 3)),
    layer("LSTMCell", 4, 3).on(row, (floats(5, 3), floats(5, 3))),
    layer("LSTMCell", 4, 3, False).on(row[0]),
    layer("GRUCell", 4, 3).on(row),
    layer("RNN", 4, 3, 2, bidirectional=True).on(sequence),
    layer("RNN", 4, 3, 1, "relu", False, batch_first=False).on(sequence, floats(1, 5, 3)),
    layer("LSTM", 4, 3).on(sequence),
    layer("LSTM", 4, 3, 2, dropout=1.0).on(row),
    layer("LSTM", 4, 5, 2, bidirectional=True, proj_size=2).on(
        sequence, (floats(4, 3, 2), floats(4, 3, 5))
    ),
    layer("GRU", 4, 3, 2, bidirectional=True).on(sequence, floats(4, 3, 3)),
    layer("GRU", 4, 3, bias=False).on(row, floats(1, 3)),
    layer("MultiheadAttention", 4, 2).on(sequence, memory, memory),
    layer("MultiheadAttention", 4, 2, bias=False).on(row, row, row, hidden(5)),
    layer("MultiheadAttention", 4, 2, batch_first=False).on(
        sequence, sequence, sequence, attn_mask=floats(10, 3, 3), average_attn_weights=False
    ),
    layer("MultiheadAttention", 4, 2, kdim=3, vdim=2).on(
        sequence, floats(3, 6, 3), floats(3, 6, 2), hidden(3, 6), False, hidden(5, 6)
    ),
    layer("MultiheadAttention", 4, 1, add_bias_kv=True, add_zero_attn=True).on(
        sequence, memory, memory, hidden(3, 6)
    ),
    layer("MultiheadAttention", 4, 2).on(*[sequence] * 3, attn_mask=causal, is_causal=True),
    encoder.on(sequence, causal, hidden(3, 5)),
    layer("TransformerEncoderLayer", 4, 2, 7, 0.0, "gelu", norm_first=True, bias=False).on(row),
    decoder.on(sequence, memory, causal, hidden(5, 6), hidden(3, 5), hidden(3, 6)),
    layer("TransformerDecoderLayer", 4, 2, 7, 0.0, norm_first=True).on(
        sequence, memory, causal, tgt_is_causal=True
    ),
    layer("TransformerEncoder", encoder, 2, layer("LayerNorm", 4)).on(sequence, causal),
    layer("TransformerDecoder", decoder, 2).on(sequence, memory, memory_mask=hidden(5, 6)),
    layer("TransformerEncoder", encoder, 1, enable_nested_tensor=False).on(sequence),
    layer("Transformer", 4, 2, 1, 1, 7, 0.0, "relu", layer("TransformerEncoder", encoder, 2)).on(
        memory, sequence
    ),
    layer("Transformer", 4, 2, 1, 1, 7, 0.0).on(memory, sequence, tgt_mask=causal),
    layer("MSELoss").on(row, floats(5, 4)),
    layer("L1Loss", reduction="sum").on(row, floats(5, 4)),
    layer("HuberLoss", "none", 0.5).on(row, floats(5, 4)),
    layer("SmoothL1Loss", beta=0.5).on(row, floats(5, 4)),
    layer("BCELoss", weight=shares(4)).on(shares(5, 4), shares(5, 4)),
    layer("BCEWithLogitsLoss", weight=shares(4), pos_weight=shares(4)).on(row, shares(5, 4)),
    layer("NLLLoss", weight=shares(4), ignore_index=1).on(row, labels),
    layer("CrossEntropyLoss", weight=shares(4), ignore_index=3, label_smoothing=0.1).on(
        row, labels
    ),
    layer("KLDivLoss", reduction="batchmean", log_target=True).on(row, floats(5, 4)),
    layer("CosineSimilarity", 0).on(row, floats(5, 4)),
    layer("CosineEmbeddingLoss", 0.1).on(row, floats(5, 4), np.array([1, -1, -1, 1, -1])),
    layer("TripletMarginLoss", 2.0, 3.0, swap=True).on(row, floats(5, 4), floats(5, 4)),
    layer("CTCLoss", 2, "sum").on(-shares(6, 2, 4), np.array([[1, 3], [0, 0]]), [6, 5], [2, 2]),
]


def pair_of(case):
    """PyTorch's layer with random state, and ours after loading that state."""
    torch.manual_seed(0)
    theirs = case.built(torch.nn, torch.tensor).double()
    for tensor in theirs.state_dict().values():
        tensor += torch.rand_like(tensor) / 2 if tensor.is_floating_point() else 2
    ours = case.built(nn, Tensor).to(DType.F64)
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    return theirs, ours


def assert_close(ours, theirs, name=""):
    assert ours.shape == tuple(theirs.shape), name
    np.testing.assert_allclose(ours.numpy(), theirs.detach(), 1e-7, 1e-9, err_msg=name)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_layer_follows_pytorch(case):
    theirs, ours = pair_of(case)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [n for n, _ in ours.named_parameters()] == [n for n, _ in theirs.named_parameters()]
    for is_training in (True, False):
        theirs.train(is_training)
        ours.train(is_training)
        wanted = leaves(
            theirs(*mapped(torch.tensor, case.inputs), **mapped(torch.tensor, case.keywords))
        )
        with zyxc.Tape() as tape:
            got = leaves(ours(*mapped(Tensor, case.inputs), **mapped(Tensor, case.keywords)))
            gradients = tape.gradient(got[0].sin().sum(), ours)
        for output, expected in zip(got, wanted, strict=True):
            assert_close(output, expected)
        if gradients:
            expected = torch.autograd.grad(wanted[0].sin().sum(), list(theirs.parameters()))
            for gradient, their_gradient in zip(gradients, expected, strict=True):
                assert_close(gradient, their_gradient)
        for name, value in ours.state_dict().items():
            assert_close(value, theirs.state_dict()[name], name)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_layer_starts_as_pytorchs_does(case):
    """Constant tensors are equal, and drawn ones have about the same spread."""
    torch.manual_seed(0)
    zyxc.manual_seed(0)
    theirs, ours = case.built(torch.nn, torch.tensor), case.built(nn, Tensor)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for name, value in ours.state_dict().items():
        got, wanted = value.numpy(), theirs.state_dict()[name].numpy()
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.size > 1 and np.ptp(wanted) == 0:
            np.testing.assert_array_equal(got, wanted)
        elif wanted.size >= 40:
            assert got.std() == pytest.approx(wanted.std(), rel=0.35), name


def test_every_layer_of_pytorchs_has_a_case():
    shared = {name for name in nn.__all__ if inspect.isclass(getattr(torch.nn, name, None))}
    containers = {"Module", "ModuleDict", "ModuleList", "Parameter"}
    assert shared - containers == {case.name for case in CASES}


def test_causal_self_attention_is_masked_multihead_attention():
    theirs = torch.nn.MultiheadAttention(4, 2, batch_first=True).double()
    ours = nn.CausalSelfAttention(4, 2, dtype=DType.F64)
    ours.set_params([parameter.detach().numpy() for parameter in theirs.parameters()])
    x = torch.tensor(sequence)
    assert_close(ours(Tensor(sequence)), theirs(x, x, x, attn_mask=torch.tensor(causal))[0])


@pytest.mark.parametrize("need_weights", [False, True])
def test_is_causal_needs_no_mask(need_weights):
    attention, x = nn.MultiheadAttention(4, 2, dtype=DType.F64), Tensor(sequence)
    flagged, _ = attention(x, x, x, need_weights=need_weights, is_causal=True)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    np.testing.assert_allclose(flagged.numpy(), attention(x, x, x, attn_mask=mask)[0].numpy())


def test_attention_returns_the_weights_that_dropout_left():
    attention, x = nn.MultiheadAttention(4, 1, 0.5, bias=False), Tensor(sequence).float()
    output, weights = attention(x, x, x)
    assert (weights.numpy() == 0).any()
    expected = attention.out_proj(weights @ x.linear(attention.in_proj_weight[8:]))
    np.testing.assert_allclose(output.numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize("size", [128, (2, 3)])
def test_rms_norm_takes_its_size_as_dim(size):
    x = Tensor(np.float32(floats(4, *np.atleast_1d(size))))
    assert nn.RMSNorm(dim=size, eps=0.1)(x).tolist() == nn.RMSNorm(size, 0.1)(x).tolist()
    for sizes in ({}, {"dim": size, "normalized_shape": size}):
        with pytest.raises(zyxc.DTypeError, match="either normalized_shape or dim"):
            nn.RMSNorm(**sizes)


def test_positional_encoding():
    encoding = nn.PositionalEncoding(3, max_len=4)
    t = np.arange(4)
    table = np.stack([np.sin(t), np.cos(t), np.sin(t / 10000 ** (2 / 3))], 1)
    np.testing.assert_allclose(encoding(Tensor.ones(2, 4, 3)).numpy(), [table + 1] * 2, atol=1e-6)
    assert encoding.parameters() == []
    with pytest.raises(zyxc.ShapeError, match="raise max_len"):
        encoding(Tensor.ones(1, 5, 3))


def test_batch_norm_takes_any_rank():
    for x in (row, line, image):
        got = nn.BatchNorm(4, dtype=DType.F64)(Tensor(x))
        assert_close(
            got, torch.nn.functional.batch_norm(torch.tensor(x), None, None, training=True)
        )


def test_padding_row_starts_as_zeros_and_a_pretrained_table_is_fixed():
    assert nn.Embedding(3, 2, padding_idx=1).weight.tolist()[1] == [0, 0]
    table = nn.Embedding.from_pretrained(row)
    assert table.parameters() == []
    np.testing.assert_array_equal(table(Tensor([2])).numpy(), row[2:3])


def test_a_frozen_training_step_follows_pytorch():
    stages = [layer("Conv2d", 4, 3, 3), layer("BatchNorm2d", 3, momentum=None), layer("ReLU")]
    theirs, ours = pair_of(layer("Sequential", *stages, layer("Flatten"), layer("Linear", 60, 4)))
    their_optimizer, x = torch.optim.SGD(theirs.parameters(), 0.1), Tensor(image)
    with zyxc.Tape(ours) as tape:
        loss = ours(x).cross_entropy(Tensor(labels[:2]))
        zyxc.optim.SGD(0.1).update(ours, tape.gradient(loss, ours))
        step = tape.freeze([loss], inputs=[x])
    for batch in floats(3, *image.shape):
        their_optimizer.zero_grad()
        scores = theirs(torch.tensor(batch))
        wanted = torch.nn.functional.cross_entropy(scores, torch.tensor(labels[:2]))
        wanted.backward()
        their_optimizer.step()
        assert_close(step.replay([batch])[0], wanted)
    for name, value in ours.state_dict().items():
        assert_close(value, theirs.state_dict()[name], name)


ones = Tensor.ones


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: nn.Linear(-1, 2), zyxc.ShapeError, "Linear: in_features must be at least 0"),
        (lambda: nn.Linear(2, 2.5), zyxc.DTypeError, "out_features must be an integer, got 2.5"),
        (lambda: nn.Linear(2, 2, dtype=DType.I32), zyxc.DTypeError, "float type, got I32"),
        (lambda: nn.Conv2d(4, 3, 3, groups=2), zyxc.ShapeError, "multiple of groups, got 3 and 2"),
        (lambda: nn.Conv2d(4, 4, (3, 3, 3)), zyxc.ShapeError, "one integer or 2"),
        (lambda: nn.Conv2d(4, 4, 3, 2, "same"), ValueError, "needs a stride of 1"),
        (lambda: nn.Conv1d(4, 4, 3, padding_mode="wrap"), ValueError, "padding_mode .* 'wrap'"),
        (lambda: nn.ConvTranspose1d(1, 1, 3)(ones(1, 1, 4), 9), zyxc.ShapeError, "6 to 6 .* not 9"),
        (lambda: nn.Dropout(1.5), ValueError, "p must be from 0 to 1"),
        (lambda: nn.Embedding(3, 2, 3), IndexError, "padding_idx 3"),
        (lambda: nn.MSELoss(reduction="median"), ValueError, "reduction .* 'median'"),
        (lambda: nn.Sequential(nn.ReLU), zyxc.DTypeError, r"write nn.ReLU\(\)"),
        (lambda: nn.BatchNorm2d(3)(ones(2, 3)), zyxc.ShapeError, "with 4 axes"),
        (lambda: nn.BatchNorm(3, affine=False)(ones(2, 4)), zyxc.ShapeError, r"\(batch, 3, ...\)"),
        (lambda: nn.LSTM(4, 3)(ones(2, 5, 3)), zyxc.ShapeError, r"\(batch, time, 4\)"),
        (lambda: nn.LSTM(4, 3)(ones(2, 0, 4)), zyxc.ShapeError, "at least one time step"),
        (lambda: nn.LSTM(4, 3)(ones(2, 5, 4), ones(2, 2, 3)), zyxc.DTypeError, "a pair"),
        (lambda: nn.GRU(4, 3)(ones(2, 5, 4), ones(1, 1, 3)), zyxc.ShapeError, r"\(1, 2, 3\)"),
        (lambda: nn.MultiheadAttention(5, 2), zyxc.ShapeError, "multiple of num_heads"),
        (
            lambda: nn.MultiheadAttention(4, 2)(ones(2, 3, 4), ones(1, 3, 4), ones(1, 3, 4)),
            zyxc.ShapeError,
            "one batch size",
        ),
        (
            lambda: nn.TransformerEncoderLayer(4, 2, 4)(ones(2, 3, 4), ones(2, 3)),
            zyxc.ShapeError,
            r"attn_mask must have shape \(3, 3\)",
        ),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
