"""ONNX Runtime's contrib ops, against ONNX Runtime."""

import copy
import inspect
import itertools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import zyxc
from tests.onnx.models import assert_agrees, floats, judged, of_one_node, parsed
from zyxc.errors import FormatError
from zyxc.onnx import UnsupportedError
from zyxc.onnx.contrib import CONTRIB
from zyxc.onnx.reading.schemas import qualified
from zyxc.onnx.values import DTYPES

pytestmark = pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")

DOMAIN = "com.microsoft"
X, ROW, OTHER_ROW = floats(2, 5, 16), floats(16), floats(16, seed=1)


def i32(values):
    return np.array(values, np.int32)


def below(end, *shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(end, size=shape).astype(dtype)


def octets(*shape, dtype=np.uint8):
    return below(256, *shape).view(dtype)


def scales(*shape):
    return np.asarray(abs(floats(*shape)) / 200 + np.float32(0.001))


def node(op_type, *inputs, domain=DOMAIN, outputs=1, stored=(), **attributes):
    """A model and its feeds. The inputs at the positions `stored` are initializers."""
    model, feeds = of_one_node(op_type, 14, inputs, outputs, domain=domain, **attributes)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    for port in list(model.graph.input):
        if int(port.name[1:]) in stored:
            model.graph.input.remove(port)
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(port.name), port.name))
    return pytest.param(model, feeds, id=op_type)


def by_blocks(bits, block_size, K, zero=None, bias=None, N=6, **attributes):
    blocks = -(-K // block_size)
    packed, scale = octets(N, blocks, block_size * bits // 8), scales(N * blocks)
    zeros = {"packed": octets(N * -(-blocks * bits // 8)), "float": floats(N, blocks) + 7}
    inputs = floats(2, 3, K), packed, scale, zeros.get(zero), None, bias
    attributes |= {"K": K, "N": N, "bits": bits, "block_size": block_size}
    return node("MatMulNBits", *inputs, stored=range(1, 6), **attributes)


def gathered(table, scale, zero=None, **attributes):
    inputs = table, np.array([[2, 0, -1], [1, 1, 0]]), scale, zero
    return node("GatherBlockQuantized", *inputs, stored=(0, 2, 3), block_size=16, **attributes)


def nibbles(dtype, *shape):
    return below(16, *shape).astype(dtype)


BLOCKS = [
    *(
        by_blocks(bits, block_size, K, zero)
        for bits, zero in itertools.product((2, 4, 8), (None, "packed"))
        for block_size, K in ((32, 64), (16, 41), (128, 24))
    ),
    by_blocks(4, 16, 41, "float"),
    by_blocks(4, 32, 64, "packed", floats(6), accuracy_level=1),
    *(
        node("MatMulBnb4", floats(2, 3, K), octets(-(-5 * K // 2)), scales(-(-5 * K // 16)) * 200,
             K=K, N=5, block_size=16, quant_type=kind)
        for kind, K in ((0, 32), (1, 32), (1, 21))
    ),
    *(gathered(octets(4, 6 * bits), scales(4, 3), bits=bits) for bits in (2, 4, 8)),
    gathered(octets(4, 24), scales(4, 3), octets(4, 2)),
    gathered(octets(4, 8), scales(4, 1)),
    gathered(octets(4, 40), scales(4, 3), octets(4, 3), bits=8),
    gathered(nibbles(ml_dtypes.uint4, 4, 8), scales(4, 1)),
    gathered(nibbles(ml_dtypes.uint4, 4, 40), scales(4, 3), nibbles(ml_dtypes.uint4, 4, 3)),
    gathered(nibbles(ml_dtypes.int4, 20, 4), scales(2, 4), quantize_axis=0),
    gathered(nibbles(ml_dtypes.int4, 20, 4), scales(2, 4), quantize_axis=0, gather_axis=1),
]  # fmt: skip

# Without VNNI, ONNX Runtime's products of full bytes saturate.
SIGNED = below(128, 16, 6, dtype=np.int8) - np.int8(64)
IMAGE, FILTER = floats(1, 2, 5, 6), floats(4, 2, 3, 3)
PRODUCTS = [
    node("DynamicQuantizeMatMul", X, SIGNED, scales()),
    node("DynamicQuantizeMatMul", abs(X), octets(16, 6), scales(6), octets(6), floats(6)),
    node("DynamicQuantizeMatMul", 0 * X, SIGNED, scales(6), None, floats(6)),
    node("MatMulIntegerToFloat", octets(2, 5, 16), SIGNED, scales(), scales(1)),
    node("MatMulIntegerToFloat", octets(5, 16), octets(16, 6), scales(1), scales(6), octets(1),
         octets(6), floats(6)),
    node("QuantizeLinear", X, scales(), octets(1).reshape(())),
    node("QuantizeLinear", X, scales(16), below(99, 16, dtype=np.int16), axis=2),
    node("DequantizeLinear", octets(2, 5, dtype=np.int8), scales(5), octets(5, dtype=np.int8)),
    node("FusedMatMul", X, X, transB=1, alpha=0.25),
    node("FusedMatMul", ROW, floats(16, 3), transA=1),
    node("FusedMatMul", floats(4, 2, 3, 5), floats(4, 2, 3, 6), transA=1, transBatchA=1,
         transBatchB=1),
    node("FusedGemm", X[0], X[1], floats(5), transB=1, beta=2.0, activation="Relu"),
    node("FusedGemm", X[0], X[1], transA=1, activation="HardSigmoid", activation_alpha=0.1,
         activation_beta=0.3),
    node("FusedConv", IMAGE, FILTER, floats(4), pads=[1, 0, 1, 1], activation="Tanh"),
    node("FusedConv", IMAGE, FILTER, None, floats(1, 4, 3, 4), activation="Clip",
         activation_params=[-1.0, 2.0]),
    node("FusedConv", IMAGE, FILTER, activation="LeakyRelu", activation_params=[0.3]),
]  # fmt: skip

IDS, FLAGS = below(9, 2, 5, dtype=np.int32), i32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
WORDS, PLACES = floats(9, 16), floats(12, 16)
POINTWISE_AND_NORMS = [
    node("Gelu", X),
    node("BiasGelu", X, ROW),
    node("FastGelu", X),
    node("FastGelu", X, ROW),
    node("QuickGelu", X),
    node("QuickGelu", X, alpha=1.0),
    node("LayerNormalization", X, ROW, OTHER_ROW, domain="", outputs=3, epsilon=0.1),
    node("SimplifiedLayerNormalization", X, ROW, domain="", outputs=2, stash_type=1),
    node("SimplifiedLayerNormalization", X, X[0], domain="", axis=1, epsilon=0.1),
    node("SkipLayerNormalization", X, X[0], ROW),
    node("SkipLayerNormalization", X, X[::-1], ROW, OTHER_ROW, -ROW, outputs=4, epsilon=0.1),
    node("SkipSimplifiedLayerNormalization", X, X[:1], ROW),
    node("SkipSimplifiedLayerNormalization", X, X[::-1], ROW, OTHER_ROW, outputs=4, epsilon=0.1),
    node("EmbedLayerNormalization", IDS, None, WORDS, PLACES, None, ROW, OTHER_ROW, outputs=2),
    node("EmbedLayerNormalization", IDS, FLAGS, WORDS, PLACES, floats(2, 16), ROW, OTHER_ROW,
         FLAGS, IDS[1:], outputs=3, epsilon=0.1, mask_index_type=1),
    node("QEmbedLayerNormalization", IDS, FLAGS, octets(9, 16), octets(12, 16), octets(2, 16),
         *octets(2, 16), FLAGS, *scales(5, 1), *octets(5, 1), outputs=2),
]  # fmt: skip

WEIGHT, BIAS = floats(16, 48) / 4, floats(48)
PAST, LONG_FLAGS = floats(2, 2, 2, 3, 8), np.hstack([np.ones((2, 3), np.int32), FLAGS])
KEYS, VALUES = floats(2, 7, 16), floats(2, 7, 12)


def fused(*inputs, **attributes):
    return node("Attention", X, WEIGHT, BIAS, *inputs, num_heads=2, **attributes)


def multi_head(*inputs, **attributes):
    return node("MultiHeadAttention", X, *inputs, num_heads=2, **attributes)


ATTENTION = [
    fused(),
    fused(i32([3, 5]), scale=0.2),
    fused(i32([3, 5, 1, 2])),
    fused(FLAGS, mask_filter_value=-1.0),
    fused(np.tril(np.ones((2, 5, 5), np.int32)), None, floats(1, 2, 5, 5)),
    fused(unidirectional=1, outputs=2),
    fused(FLAGS, unidirectional=1),
    fused(None, PAST, unidirectional=1, outputs=2),
    fused(LONG_FLAGS, PAST, unidirectional=1, outputs=2),
    fused(qkv_hidden_sizes=[12, 12, 24]),
    node("QAttention", octets(2, 5, 16), np.tile(SIGNED, 8), BIAS, scales(), scales(48), FLAGS,
         octets(1), num_heads=2),
    node("QAttention", octets(2, 5, 16), octets(16, 48), BIAS, scales(), scales(), None, octets(1),
         octets(1), PAST, num_heads=2, unidirectional=1, outputs=2),
    multi_head(KEYS, VALUES),
    multi_head(KEYS, VALUES, floats(44), i32([4, 7]), floats(2, 1, 5, 7), scale=0.2),
    multi_head(*PAST, BIAS),
    multi_head(X[::-1], -X, None, FLAGS, unidirectional=1, outputs=3),
    multi_head(X[::-1], -X, BIAS, LONG_FLAGS, None, *PAST, unidirectional=1, outputs=3),
]  # fmt: skip

COS, SIN = np.cos(floats(32, 8)), np.sin(floats(32, 8))


def grouped(length, past, lasts, *rest, width=16, is_packed=False, total=None, **attributes):
    """Four heads of queries and two of keys, over sequences whose last places are `lasts`."""
    batch = len(lasts)
    operands = [floats(batch, length, n * width, seed=at) for at, n in enumerate((4, 2, 2))]
    operands = [np.concatenate(operands, -1), None, None] if is_packed else operands
    pasts = [None] * 2 if past is None else floats(2, batch, 2, past, width)
    inputs = *operands, *pasts, i32(lasts), i32(total or max(lasts) + 1), *rest
    return node(
        "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes
    )


def rotary(x, positions, half, **attributes):
    return node("RotaryEmbedding", x, positions, COS[:, :half], SIN[:, :half], **attributes)


GROUPED = [
    rotary(X, IDS.astype(np.int64), 4),
    rotary(X, np.array([3]), 2, interleaved=1),
    rotary(X, IDS.astype(np.int64), 2, num_heads=2, rotary_embedding_dim=4, interleaved=1),
    rotary(floats(2, 3, 5, 8), np.array([3]), 4),
    rotary(floats(2, 3, 5, 8), IDS.astype(np.int64), 3, num_heads=3, rotary_embedding_dim=6),
    grouped(5, None, [4, 4]),
    grouped(5, 0, [4, 2], COS, SIN, do_rotary=1, scale=0.1),
    grouped(5, 9, [4, 4], is_packed=True),
    grouped(1, 6, [6, 3], COS, SIN, do_rotary=1, rotary_interleaved=1, is_packed=True),
    grouped(1, 9, [5, 2], COS, SIN, do_rotary=1, width=32),
    grouped(3, 4, [6], COS, SIN, do_rotary=1),
    grouped(3, 4, [6], COS, SIN, np.array([[9, 2, 5]]), do_rotary=1),
    grouped(3, 0, [2], COS, SIN, np.array([[9, 2, 5]]), do_rotary=1),
    grouped(6, 0, [5], local_window_size=2),
    grouped(1, 6, [6, 1], local_window_size=3, softcap=0.7),
    grouped(3, 4, [6], None, None, None, floats(1, 4, 3, 7)),
    grouped(3, 4, [6], None, None, None, floats(1, 1, 3, 7), softcap=2.0),
]


@pytest.mark.parametrize(
    ("model", "feeds"), BLOCKS + PRODUCTS + POINTWISE_AND_NORMS + ATTENTION + GROUPED
)
def test_a_node_agrees_with_onnx_runtime(model, feeds):
    assert_agrees(model, feeds)


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        by_blocks(4, 16, 41, "packed", floats(6)),
        gathered(octets(4, 24), scales(4, 3)),
        node("SkipSimplifiedLayerNormalization", 300 * X, X[:1], ROW, outputs=4),
        rotary(X, np.array([3]), 4),
        grouped(1, 6, [6, 3], COS, SIN, do_rotary=1),
        grouped(3, 4, [6], softcap=2.0),
    ],
)
def test_half_precision_agrees_with_onnx_runtime(model, feeds):
    def halved(x):
        return x.astype(np.float16) if x.dtype == np.float32 else x

    model, feeds = copy.deepcopy(model), {name: halved(x) for name, x in feeds.items()}
    for port in model.graph.input:
        port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(feeds[port.name].dtype)
    for each in model.graph.initializer:
        each.CopyFrom(numpy_helper.from_array(halved(numpy_helper.to_array(each)), each.name))
    for got, expected in zip(zyxc.onnx.load(model)(**feeds), judged(model, feeds), strict=True):
        np.testing.assert_allclose(got.numpy(), expected, rtol=4e-3, atol=4e-3, strict=True)


def test_packed_operands_mean_the_same_as_separate_ones():
    """ONNX Runtime takes them only on a GPU."""
    operands = floats(3, 2, 5, 16)
    (expected,) = judged(*node("MultiHeadAttention", *operands, num_heads=2).values)
    packed = np.stack(operands.reshape(3, 2, 5, 2, 8), 3)
    for inputs in ([packed], [operands[0], packed[:, :, :, 1:]]):
        model, feeds = node("MultiHeadAttention", *inputs, num_heads=2).values
        np.testing.assert_allclose(zyxc.onnx.load(model)(**feeds)[0], expected, atol=1e-5)


def test_every_attribute_has_onnx_runtime_s_default():
    """A model that ONNX Runtime saves spells out all defaults."""
    for schema in onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        if not (operator := CONTRIB.get(qualified(schema.domain, schema.name))):
            continue
        parameters = {**inspect.signature(operator.passes_to or operator.function).parameters}
        parameters |= inspect.signature(operator.function).parameters
        for name, attribute in schema.attributes.items():
            declared = onnx.AttributeProto.FromString(attribute._default_value)
            if declared.type and parameters[name].default is not None:
                default = helper.get_attribute_value(declared)
                default = default.decode() if isinstance(default, bytes) else default
                default = DTYPES[default] if operator.hints[name] is zyxc.DType else default
                assert parameters[name].default == pytest.approx(default), (schema.name, name)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (node("MatMulNBits", X, IDS, ROW, None, IDS, K=1, N=1, block_size=16), "input g_idx"),
        (by_blocks(3, 16, 16), "MatMulNBits with bits=3"),
        (gathered(octets(4, 8), scales(1, 16), quantize_axis=0), "along their last axis"),
        (node("Gelu", X, approximate="tanh"), "attribute approximate of com.microsoft.Gelu"),
        (node("FastGelu", X, bias=1.0), "attribute bias"),
        (node("Gelu", X, X), "input 1 of"),
        (node("FusedGemm", X, X, activation="ScaledTanh"), "activation='ScaledTanh'"),
        (node("FusedConv", IMAGE, FILTER, activation="Relu", activation_params=[1.0]), "settings"),
        (fused(do_rotary=1), "do_rotary=1"),
        (fused(past_present_share_buffer=1), "past_present_share_buffer=1"),
        (fused(np.ones((2, 1, 5, 5), np.int32)), "a mask of 4 axes"),
        (multi_head(X, X, outputs=4), "output 3 of"),
        (grouped(1, 0, [0], smooth_softmax=1), "smooth_softmax=1"),
        (grouped(1, 0, [0], *[None] * 4, floats(4)), "input head_sink"),
        (rotary(X, np.array([0]), 4, scale=2.0), "scale=2.0"),
        (node("MoE", X), "the op com.microsoft.MoE"),
    ],
)
def test_what_is_not_supported_is_refused_at_load(case, message):
    with pytest.raises(UnsupportedError, match=message):
        zyxc.onnx.load(case.values[0])


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (node("BiasGelu", X), FormatError, "lacks its input bias"),
        (node("Attention", X, WEIGHT), FormatError, "lacks its attribute num_heads"),
        (node("QuickGelu", X, alpha="1"), FormatError, "'1' as its attribute alpha"),
        (fused(i32(range(8))), UnsupportedError, r"a mask of shape \(8,\)"),
        (multi_head(KEYS, VALUES, unidirectional=1), UnsupportedError, "more or fewer new keys"),
        (grouped(1, 3, [5]), ValueError, "seqlens_k does not fit"),
        (grouped(1, 9, [5], total=4), ValueError, "seqlens_k does not fit"),
        (rotary(X, np.array([30]), 4), IndexError, "out of range"),
    ],
)
def test_a_node_that_does_not_fit_its_inputs_raises(case, error, message):
    model, feeds = case.values
    with pytest.raises(error, match=message):
        zyxc.onnx.load(model)(**feeds)


def test_packed_weights_stay_packed():
    model = zyxc.onnx.load(by_blocks(4, 32, 256, N=64).values[0])
    assert model.state_dict()["x1"].dtype is zyxc.DType.U8
    assert model.state_dict()["x1"].shape == (64, 8, 16)


ENCODER = """f (int32[b, n] ids, int32[b, n] mask) => (y) {
    x, lengths = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", g, g, mask)
    a = com.microsoft.Attention<num_heads=2>(x, weight, bias, lengths)
    m = com.microsoft.MultiHeadAttention<num_heads=2>(a, x, x, bias, mask)
    s, "", "", sum = com.microsoft.SkipLayerNormalization(m, x, g, g, g)
    q = com.microsoft.DynamicQuantizeMatMul(x, signed, scale)
    r = com.microsoft.BiasGelu(s, g)
    y = Concat<axis=2>(r, sum, q)
}"""


def test_one_more_plan_serves_all_sizes_of_an_encoder(freezes):
    tables = {"words": WORDS, "places": PLACES, "signed": SIGNED, "scale": scales()}
    model = zyxc.onnx.load(source := parsed(ENCODER, g=ROW, weight=WEIGHT, bias=BIAS, **tables))
    for batch, length in [(5, 12), (3, 9), (4, 4), (1, 7), (2, 2)]:
        mask = i32(np.arange(length) < length - np.arange(batch)[:, None])
        assert_agrees(source, {"ids": below(9, batch, length, dtype="i4"), "mask": mask}, model)
    assert len(freezes) == 2


DECODER = """f (float[b, n, 16] x, int64[b, t] mask, float[b, 1, p, 16] k, float[b, 1, p, 16] v)
    => (y, keys, values) <int64 one = {1}, int64[1] second = {1}> {
    counts = ReduceSum(mask, second) last = Sub(counts, one) lasts = Cast<to=6>(last)
    shape = Shape(mask) size = Gather(shape, one) total = Cast<to=6>(size)
    h = SimplifiedLayerNormalization(x, g)
    qkv = com.microsoft.MatMulNBits<K=16, N=64, bits=4, block_size=16>(h, packed, scale)
    y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
        qkv, "", "", k, v, lasts, total, cos, sin)
}"""


def test_scales_and_rotary_tables_are_not_trained():
    weights = {"g": ROW, "packed": octets(64, 1, 8), "scale": scales(64)}
    model = zyxc.onnx.load(parsed(DECODER, cos=COS, sin=SIN, **weights))
    assert list(dict(model.named_parameters())) == ["g"]
    with zyxc.Tape(model) as tape:
        y, _, _ = model(X, np.ones((2, 8), np.int64), *floats(2, 2, 1, 3, 16))
        (gradient,) = tape.gradient(y.square().sum(), list(model.parameters()))
    assert np.isfinite(gradient.numpy()).all() and gradient.numpy().all()


@pytest.mark.parametrize("room", [0, 16], ids=["growing", "of a fixed size"])
def test_a_decoder_s_cache_needs_few_plans(backend, freezes, room):
    weights = {"g": ROW, "packed": octets(64, 1, 8), "scale": scales(64) * 10}
    model = zyxc.onnx.load(source := parsed(DECODER, cos=COS, sin=SIN, **weights), tune=0)
    k = v = np.zeros((2, 1, room, 16), np.float32)
    mask = np.zeros((2, 0), np.int64)
    for seed, count in enumerate([3, *[1] * 12]):
        mask = np.hstack([mask, np.ones((2, count), np.int64)])
        feeds = {"x": floats(2, count, 16, seed=seed), "mask": mask, "k": k, "v": v}
        assert_agrees(source, feeds, model)
        _, k, v = (each.numpy() for each in model(**feeds))
    assert len(freezes) == 2


@pytest.mark.parametrize("is_fused", [False, True], ids=["MultiHeadAttention", "Attention"])
def test_a_past_that_is_appended_to_needs_few_plans(freezes, is_fused):
    attributes = "<num_heads=2, unidirectional=1>"
    if is_fused:
        body = f"y, present = com.microsoft.Attention{attributes}(x, weight, bias, mask, past)"
    else:
        body = f"""k = Gather(past, zero) v = Gather(past, one) at = Unsqueeze(zero, first)
        h = com.microsoft.RotaryEmbedding(x, at, cos, sin)
        y, p, q = com.microsoft.MultiHeadAttention{attributes}(h, h, x, bias, mask, "", k, v)
        r = Unsqueeze(p, first) s = Unsqueeze(q, first) present = Concat<axis=0>(r, s)"""
    text = f"""f (float[b, n, 16] x, int32[b, t] mask, float[2, b, 2, p, 8] past) => (y, present)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}> {{ {body} }}"""
    source = parsed(text, weight=WEIGHT, bias=BIAS, cos=COS[:, :4], sin=SIN[:, :4])
    model, past = zyxc.onnx.load(source), floats(2, 2, 2, 0, 8)
    for count in (4, 2, 1, 1, 3, 1, 2):
        mask = np.ones((2, past.shape[3] + count), np.int32)
        assert_agrees(
            source, feeds := {"x": floats(2, count, 16), "mask": mask, "past": past}, model
        )
        past = model(**feeds)[1].numpy()
    assert len(freezes) == 2


def test_a_model_that_onnx_runtime_has_optimized(tmp_path):
    text = """f (float[n, 16] x) => (float[n, n] y)
        <float half = {0.5}, float one = {1}, float root = {1.4142135}> {
        p = Gemm(x, w, g) r = LeakyRelu<alpha=0.2>(p)
        m = MatMul(r, w) d = Div(m, root) e = Erf(d) f = Add(e, one) h = Mul(m, f) a = Mul(h, half)
        s = Sigmoid(a) q = Mul(a, s) t = Transpose(q) u = MatMul(x, t) y = Mul(u, half)
    }"""
    source, options = parsed(text, 17, w=floats(16, 16) / 4, g=ROW), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(source.SerializeToString(), options)
    assert {each.domain for each in onnx.load(path).graph.node} >= {DOMAIN}
    assert_agrees(source, {"x": X[0]}, zyxc.onnx.load(path))
