"""What the node cases leave out: older opsets and mixes of attributes, against ONNX Runtime."""

import inspect
import itertools

import numpy as np
import onnx
import pytest

import zyxc
from tests.onnx.models import assert_agrees, floats, of_one_node, parsed
from zyxc.onnx.ops import OPERATORS
from zyxc.onnx.reading.reader import operator_for
from zyxc.onnx.values import DTYPES

CUBE, IMAGE = floats(2, 3, 4), floats(2, 4, 7, 10)
NOTHING = np.empty(0, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def f32(*values):
    return np.array(values, np.float32)


def octets(*shape, dtype=np.uint8):
    return (floats(*shape) * 20).astype(np.int8).astype(dtype)


def case(op_type, opset, *inputs, **attributes):
    return pytest.param(op_type, opset, inputs, attributes, id=f"{op_type}-{opset}")


BY_OPSET = [
    *(case(name, n, CUBE) for name in ("Softmax", "LogSoftmax", "Hardmax") for n in (11, 13)),
    case("Softmax", 12, CUBE, axis=0),
    case("Softmax", 11, CUBE, axis=-2),
    case("ReduceSum", 11, CUBE, axes=[0, -1], keepdims=0),
    case("ReduceMean", 17, CUBE, axes=[1]),
    case("ReduceMean", 18, (CUBE * 9).astype(np.int32), ints(1)),
    case("ReduceL2", 13, CUBE),
    case("Squeeze", 11, floats(1, 3, 1), axes=[-1]),
    case("Squeeze", 13, floats(1, 3, 1)),
    case("Unsqueeze", 11, CUBE, axes=[-1, 1]),
    case("Split", 11, CUBE, outputs=2, axis=2, split=[1, 3]),
    case("Split", 13, CUBE, outputs=3, axis=1),
    case("Slice", 9, CUBE, starts=[1], ends=[99], axes=[2]),
    case("Slice", 11, CUBE, ints(-1, -9), ints(-(2**63), -99), ints(2, 1), ints(-2, -1)),
    case("Clip", 9, CUBE, min=-0.5),
    case("Clip", 11, CUBE, None, np.array(0.5, np.float32)),
    case("Pad", 10, CUBE, pads=[0, 1, 2, 0, 0, 1], value=1.5),
    case("Pad", 11, CUBE, ints(0, 2, -1, 0, 1, 2), mode="reflect"),
    case("Pad", 19, CUBE, ints(5, 7), None, ints(-1), mode="wrap"),
    case("TopK", 9, CUBE, outputs=2, k=2),
    case("TopK", 11, CUBE.round(), ints(2), outputs=2, axis=1, largest=0),
    case("Dropout", 10, CUBE, ratio=0.3),
    case("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5]),
    case("Upsample", 9, IMAGE, f32(1, 1, 2, 1.5), mode="linear"),
    case("Resize", 11, IMAGE, NOTHING, f32(1, 1, 2, 0.7), mode="linear"),
    case("Resize", 11, IMAGE, NOTHING, NOTHING, ints(2, 4, 3, 30), mode="cubic"),
    case("Resize", 13, floats(0, 1, 2, 2), None, None, ints(0, 1, 4, 4), mode="linear"),
    case(
        "Resize",
        11,
        *(IMAGE, NOTHING, f32(1, 1, 0.6, 2)),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
    case("BatchNormalization", 9, IMAGE, *floats(3, 4), floats(4) ** 2),
    case("GroupNormalization", 18, IMAGE, *floats(2, 2), num_groups=2),
    case("GridSample", 16, IMAGE, floats(2, 3, 3, 2), mode="bicubic", padding_mode="reflection"),
    case("RoiAlign", 10, IMAGE, f32([0, 1, 8, 5], [2, 2, 2.5, 9]), ints(1, 0), output_width=2),
    case("DFT", 17, floats(2, 6, 3, 1), np.array(8), onesided=1),
    case("Flatten", 11, CUBE, axis=-1),
    case("OneHot", 11, ints(0, -1, 7), ints(4), f32(-1, 3), axis=0),
]

WINDOWS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], **more}
    for more in (
        {"pads": [1, 0, 2, 1]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID"},
        {"pads": [1, 1, 1, 1], "dilations": [2, 3]},
    )
]
MAPPINGS = "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
SCALE, ZERO = np.array(0.05, np.float32), np.array(120, np.uint8)

MIXES = [
    *(case("Conv", 11, IMAGE, floats(6, 2, 3, 2), floats(6), group=2, **w) for w in WINDOWS),
    *(case("ConvTranspose", 11, IMAGE, floats(4, 3, 3, 2), floats(3), **w) for w in WINDOWS[::4]),
    *(
        case("ConvTranspose", 11, IMAGE, floats(4, 3, 4, 3), strides=[2, 2], group=2, **more)
        for more in (
            {"auto_pad": "SAME_UPPER"},
            {"auto_pad": "SAME_LOWER"},
            {"output_shape": [13, 20]},
            {"pads": [0, 2, 0, 1], "output_padding": [1, 1]},
        )
    ),
    *(case("MaxPool", 12, IMAGE, outputs=2, **w) for w in WINDOWS),
    case("MaxPool", 12, IMAGE, outputs=2, storage_order=1, ceil_mode=1, **WINDOWS[0]),
    *(case("AveragePool", 19, IMAGE, count_include_pad=n, **w) for w in WINDOWS for n in (0, 1)),
    case("AveragePool", 19, IMAGE, ceil_mode=1, count_include_pad=1, **WINDOWS[0]),
    case("MaxPool", 12, IMAGE, ceil_mode=1, **WINDOWS[3]),
    case("LpPool", 18, IMAGE, p=3, **WINDOWS[0]),
    *(
        case(
            "Resize",
            13,
            *(IMAGE, None, *target),
            coordinate_transformation_mode=mapping,
            nearest_mode=rounding,
        )
        for mapping, rounding in itertools.product(MAPPINGS, ROUNDINGS)
        for target in ([f32(1, 1, 2, 0.6)], [None, ints(2, 4, 2, 40)])
    ),
    *(
        case("Resize", 13, IMAGE, None, f32(1, 1, 1.1, 0.35), mode=mode, **more)
        for mode in ("linear", "cubic")
        for more in ({"coordinate_transformation_mode": mapping} for mapping in MAPPINGS)
    ),
    case("Gemm", 11, floats(4, 3), floats(5, 4), floats(3, 1), transA=1, transB=1, beta=0.5),
    case("GatherND", 12, CUBE, ints([[-1], [0]], [[1], [2]]), batch_dims=1),
    case("ScatterND", 18, CUBE, ints([0, -1], [0, 2]), floats(2, 4), reduction="add"),
    case("CumSum", 14, CUBE, np.array(-2), exclusive=1, reverse=1),
    case("Einsum", 12, CUBE, floats(4, 4), equation="...j,jj->..."),
    case("LRN", 13, IMAGE, size=3, alpha=0.5),
    case("LayerNormalization", 17, CUBE, floats(3, 4), axis=1, outputs=3),
    case("DynamicQuantizeLinear", 11, IMAGE, outputs=3),
    case("MatMulInteger", 10, octets(3, 8, dtype=np.int8), octets(2, 8, 5, dtype=np.int8)),
    case("MatMulInteger", 10, octets(2, 3, 8), octets(8, 5), ZERO, octets(5)),
    case(
        "QLinearConv",
        10,
        *(octets(1, 4, 5, 5), SCALE, ZERO, octets(3, 4, 3, 3, dtype=np.int8), f32(1, 2, 3) / 99),
        *(np.zeros(3, np.int8), np.array(SCALE * 9), ZERO, octets(3, dtype=np.int32)),
        pads=[1, 1, 1, 1],
    ),
]


def recurrent(op_type, gates, states, **attributes):
    """Five steps of three sequences of unequal lengths, both ways."""
    weights = floats(2, gates * 4, 2), floats(2, gates * 4, 4), floats(2, gates * 8)
    starts = [floats(2, 3, 4, seed=n) for n in range(states)]
    peepholes = [floats(2, 12)] * (op_type == "LSTM")
    inputs = floats(5, 3, 2), *weights, np.array([5, 2, 3], np.int32), *starts, *peepholes
    settings = {"outputs": 1 + states, "hidden_size": 4, "direction": "bidirectional"}
    return case(op_type, 14, *inputs, **settings, **attributes)


RECURRENT = [
    recurrent("RNN", 1, 1, activations=["Relu", "Tanh"], clip=2.0),
    recurrent("GRU", 3, 1),
    recurrent("GRU", 3, 1, linear_before_reset=1, clip=1.0),
    recurrent("LSTM", 4, 2),
    recurrent("LSTM", 4, 2, clip=0.7),
    recurrent("LSTM", 4, 2, input_forget=1),
    recurrent(
        "LSTM",
        4,
        2,
        activations=["HardSigmoid", "Softsign", "LeakyRelu"] * 2,
        activation_alpha=[0.1, 0.2, 0.3, 0.4],
        activation_beta=[0.5, 0.6],
    ),
]


@pytest.mark.parametrize(("op_type", "opset", "inputs", "attributes"), BY_OPSET + MIXES + RECURRENT)
@pytest.mark.filterwarnings("ignore:a shape or a branch")
def test_a_node_agrees_with_onnx_runtime(op_type, opset, inputs, attributes):
    assert_agrees(*of_one_node(op_type, opset, inputs, **attributes))


def test_every_version_of_an_op_has_its_attributes_and_their_defaults():
    faults = []
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain or schema.name not in OPERATORS:
            continue
        if schema.since_version < onnx.defs.get_schema(schema.name).since_version < 11:
            continue
        if (operator := operator_for(schema)) is None:
            continue
        parameters = {**inspect.signature(operator.passes_to or operator.function).parameters}
        parameters |= inspect.signature(operator.function).parameters
        for name, attribute in schema.attributes.items():
            if name not in parameters:
                faults.append((schema.name, name))
            elif attribute.default_value.type and parameters[name].default is not None:
                default = onnx.helper.get_attribute_value(attribute.default_value)
                if isinstance(default, bytes):
                    default = default.decode().replace("bilinear", "linear")
                elif operator.hints[name] is zyxc.DType:
                    default = DTYPES[default]
                if parameters[name].default != pytest.approx(default):
                    faults.append((schema.name, name, default))
    draws = ["Bernoulli", "Multinomial", *(name for name in OPERATORS if name.startswith("Random"))]
    refused = {("Constant", "value_string"), ("Constant", "value_strings")}
    assert set(faults) == refused | {(name, "seed") for name in draws}


def test_layer_normalization_cancels_nothing():
    model, feeds = of_one_node("LayerNormalization", 17, [f32(30000, 30002, 30004), f32(1, 1, 1)])
    assert zyxc.onnx.load(model)(**feeds)[0].tolist() == pytest.approx([-1.224743, 0, 1.224743])


@pytest.mark.parametrize(
    ("op_type", "shape", "attributes"),
    [
        ("LogSoftmax", (2, 3), {}),
        ("DFT", (1, 6, 2), {}),
        ("DFT", (1, 6, 1), {"onesided": 1}),
        ("DFT", (1, 4, 2), {"inverse": 1, "onesided": 1}),
        ("MaxPool", (1, 1, 7), {"kernel_shape": [3], "pads": [1, 0]}),
    ],
)
def test_gradients_match_differences(op_type, shape, attributes):
    x = floats(*shape).astype(np.float64)
    model = zyxc.onnx.load(of_one_node(op_type, 21, [x], **attributes)[0])
    source = zyxc.Tensor(x)
    with zyxc.Tape() as tape:
        (gradient,) = tape.gradient(model(source)[0].sin().sum(), [source])
    step = floats(*shape, seed=1) * np.float64(1e-6)
    above, below = (model(x + sign * step)[0].sin().sum().item() for sign in (1, -1))
    assert (gradient.numpy() * step).sum() == pytest.approx((above - below) / 2, rel=1e-5)


def test_a_draw_is_made_afresh_by_each_call():
    text = "f () => (float[4000] y) { y = RandomNormal<shape=[4000], mean=3.0, scale=2.0>() }"
    model = zyxc.onnx.load(parsed(text))
    zyxc.manual_seed(0)
    first, second = (model()[0].numpy() for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((3, 2), abs=0.1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_bernoulli_gives_ones_as_often_as_its_input_says():
    model, feeds = of_one_node("Bernoulli", 15, [np.full(4000, 0.9, np.float32)])
    zyxc.manual_seed(0)
    assert zyxc.onnx.load(model)(**feeds)[0].mean().item() == pytest.approx(0.9, abs=0.02)
