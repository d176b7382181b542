"""Files that are damaged, that point elsewhere, or that need what zyxc lacks."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest

import zyxc
from tests.onnx.models import floats, of_one_node, parsed
from zyxc import FormatError
from zyxc.onnx import UnsupportedError

WEIGHT = floats(5)
SCALED = "f (float[5] x) => (float[5] y) { y = Mul(x, w) }"


def save_with_external(path, location, **entries):
    model = parsed(SCALED, w=WEIGHT)
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def weight_in(path):
    return zyxc.onnx.load(path)(x=[1] * 5)[0].tolist()


def test_external_data_as_onnx_writes_it(tmp_path):
    model = parsed(SCALED, unused=floats(9), w=WEIGHT)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert weight_in(str(tmp_path / "m.onnx")) == WEIGHT.tolist()


@pytest.mark.parametrize("location", ["data/w.bin", "./data/w.bin", "data\\w.bin"])
def test_external_data_in_a_subfolder(tmp_path, location):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"abc" + WEIGHT.tobytes())
    assert weight_in(save_with_external(tmp_path / "m.onnx", location, offset=3)) == WEIGHT.tolist()


@pytest.mark.parametrize(
    ("place", "is_allowed"), [("repo/blobs/2e", True), ("blobs/ab/abc", True), ("home/a/b", False)]
)
def test_a_model_and_its_data_may_be_links_to_blobs(tmp_path, place, is_allowed):
    snapshot, blobs, data = (
        tmp_path / "repo/snapshots/main",
        tmp_path / "repo/blobs",
        tmp_path / place,
    )
    for folder in (snapshot, blobs, data.parent):
        folder.mkdir(parents=True, exist_ok=True)
    save_with_external(blobs / "1f", "w.bin")
    WEIGHT.tofile(data)
    if data.parent != blobs:
        (blobs / "2e").symlink_to(data)
    (snapshot / "m.onnx").symlink_to("../../blobs/1f")
    (snapshot / "w.bin").symlink_to("../../blobs/2e")
    if is_allowed:
        assert weight_in(snapshot / "m.onnx") == WEIGHT.tolist()
    else:
        with pytest.raises(FormatError, match="outside the model's folder"):
            weight_in(snapshot / "m.onnx")


@pytest.mark.parametrize(
    "location", ["../other", "a/../../other", "..\\other", "{}/other", "link", "up/other"]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    WEIGHT.tofile(tmp_path / "other")
    path = save_with_external(tmp_path / "model/m.onnx", location.format(tmp_path))
    (tmp_path / "model/link").symlink_to("../other")
    (tmp_path / "model/up").symlink_to("..")
    with pytest.raises(FormatError, match="outside the model's folder"):
        zyxc.onnx.load(path)


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("gone", {}, "'gone' is missing"),
        ("pipe", {}, "'pipe' is missing"),
        ("w", {"offset": 4}, "has only 20"),
        ("w", {"offset": -4}, "is damaged"),
        ("w", {"offset": "four"}, "is damaged"),
        ("w", {"length": 8}, "needs 20 bytes"),
    ],
)
def test_external_data_that_does_not_fit(tmp_path, location, entries, message):
    WEIGHT.tofile(tmp_path / "w")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FormatError, match=message):
        zyxc.onnx.load(save_with_external(tmp_path / "m.onnx", location, **entries))


@pytest.mark.parametrize("is_external", [False, True])
def test_four_bit_weights_may_only_be_dequantized(tmp_path, is_external):
    text = "f (float scale) => (float[3] y) { y = DequantizeLinear(w, scale) }"
    model = parsed(text, w=np.array([-8, 7, -1], ml_dtypes.int4))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external, size_threshold=0)
    assert zyxc.onnx.load(tmp_path / "m.onnx")(0.5)[0].tolist() == [-4, 3.5, -0.5]
    text = "f (float x) => (float y) { q = QuantizeLinear(x, x, w) y = DequantizeLinear(q, x, w) }"
    with pytest.raises(UnsupportedError, match="INT4"):
        zyxc.onnx.load(parsed(text, w=np.array(1, ml_dtypes.int4)))


def test_sparse_initializers_by_position_and_by_coordinates():
    for indices in ([1, 2], [[0, 1], [1, 0]]):
        model = parsed("f () => (float[2, 2] y) { y = Identity(w) }")
        values = onnx.numpy_helper.from_array(np.array([5, 7], np.float32), "w")
        places = onnx.numpy_helper.from_array(np.array(indices))
        model.graph.sparse_initializer.add(values=values, indices=places, dims=[2, 2])
        assert zyxc.onnx.load(model)()[0].tolist() == [[0, 5], [7, 0]]


def test_a_file_cut_anywhere_is_a_format_error(tmp_path):
    whole = of_one_node("Relu", 14, [WEIGHT])[0].SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(FormatError, match=r"m\.onnx: "):
            zyxc.onnx.load(tmp_path / "m.onnx")


def test_a_changed_byte_loads_or_is_reported(tmp_path):
    text = """f (float[n, 5] x) => (float[n, 5] y) {
        half = Constant<value = float {0.5}>()
        p = Mul(x, w)
        q = Gelu<approximate="tanh">(p)
        y = Add(q, half)
    }"""
    whole, reported = parsed(text, w=WEIGHT).SerializeToString(), 0
    for at in range(len(whole)):
        for flip in (0x01, 0x08, 0x80):
            (tmp_path / "m.onnx").write_bytes(
                whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :]
            )
            try:
                zyxc.onnx.load(tmp_path / "m.onnx")
            except (FormatError, UnsupportedError):
                reported += 1
    assert reported > len(whole)


def test_a_pointer_of_git_lfs_is_recognized(tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    with pytest.raises(FormatError, match="git lfs pull"):
        zyxc.onnx.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, z)", "uses 'z', which nothing in it defines"),
        ("y = Add(x)", "cannot have 1 inputs"),
        ("y = Concat(x)", "lacks its attribute axis"),
        ("y = Softmax<axis=1.0>(x)", "needs INT as its attribute axis"),
        ("z = Neg(y) y = Neg(z)", "cycle"),
        ("y = Neg(x) y = Abs(x)", "defines 'y' a second time"),
    ],
)
def test_a_graph_that_makes_no_sense(nodes, message):
    with pytest.raises(FormatError, match=message):
        zyxc.onnx.load(parsed(f"f (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_all_that_is_unsupported_is_in_one_message():
    model = parsed("""f (float[2] x, bool c, int64[2] i, string s) => (float[2] y) {
        a = own.Mystery(x)
        b = own.Mystery(a)
        d = Relu<leak=1>(b)
        e = ScatterElements<reduction="mul">(d, i, x)
        g = Cast<to=17>(e)
        h = Conv<kernel_shape=[1, 1, 1, 1]>(x, x)
        y = If(c) <
            then_branch = yes () => (float[2] p) { p = RandomNormalLike<seed=1.0>(x) },
            else_branch = no () => (float[2] q) { q = ImageDecoder(x) }>
    }""")
    with pytest.raises(UnsupportedError) as refusal:
        zyxc.onnx.load(model)
    for part in (
        "the element type STRING",
        "the op own.Mystery (2 times)",
        "the attribute leak of Relu",
        "ScatterElements with reduction='mul'",
        "Cast with to=FLOAT8E4M3FN",
        "the attribute seed of RandomNormalLike",
        "the op ImageDecoder",
        "Conv with 4 spatial axes",
    ):
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("op_type", "opset", "message"),
    [
        ("Resize", 10, "Resize as it is in opset 10"),
        ("Add", 6, "Add as it is in opset 6"),
        ("BitwiseAnd", 17, "BitwiseAnd in opset 17"),
        ("Add", 999, "opset 999"),
    ],
)
def test_an_op_is_refused_in_an_opset_that_the_table_lacks(op_type, opset, message):
    with pytest.raises(UnsupportedError, match=message):
        zyxc.onnx.load(of_one_node(op_type, opset, [np.ones(2, np.float32)] * 2)[0])


SEEDED = "f (float[2] x{}) => (float[2] y) {{ {} y = Dropout<seed=1>(x, ratio, on) }}"
HALF, ON = np.array(0.5, np.float32), np.array(True)
CUBE = "f (float[{0}] x) => (float[{0}] y) {{ y = {1} }}"
FILTER = floats(1, 1, 1, 1, 1, 1)
MIXING = """f (float[{0}, 2, 4] x, float[2, 1, 2] w) => (float[{0}, 2, 4] y) {{
    y = CausalConvWithState<activation="sway">(x, w)
}}"""


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parsed(SEEDED.format("", ""), ratio=HALF, on=ON), "Dropout with a seed"),
        (parsed(SEEDED.format("", "on = Constant<value=bool {1}>()"), ratio=HALF), "a seed"),
        (parsed(CUBE.format("", "Conv(x, w)"), w=FILTER), "Conv with 4 spatial axes"),
        (parsed(CUBE.format("", "Conv<strides=[1, 1, 1, 1]>(x, x)")), "4 spatial axes"),
        (parsed(CUBE.format("n, c, a, b, d, e", "ConvTranspose(x, x)")), "4 spatial axes"),
        (parsed(CUBE.format("", "ConvInteger(x, w)"), w=FILTER.astype("i1")), "4 spatial axes"),
        (parsed(MIXING.format(1), opset=29), "CausalConvWithState with activation='sway'"),
    ],
)
def test_what_constants_and_declared_types_rule_out_is_refused_at_load(model, message):
    with pytest.raises(UnsupportedError, match=message):
        zyxc.onnx.load(model)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (parsed(SEEDED.format(", bool on", ""), ratio=HALF), [floats(2), ON], "its seed"),
        (parsed(CUBE.format("", "Conv(x, x)")), [FILTER], "1 to 3 spatial axes"),
        (parsed(MIXING.format("n"), opset=29), [floats(1, 2, 4), floats(2, 1, 2)], "no definition"),
    ],
)
def test_what_only_inputs_rule_out_is_refused_by_the_call(model, inputs, message):
    loaded = zyxc.onnx.load(model)
    with pytest.raises(UnsupportedError, match=message):
        loaded(*inputs)


@pytest.mark.parametrize(("ratio", "on"), [(HALF, ~ON), (HALF * 0, ON)])
def test_a_seed_on_a_dropout_that_drops_nothing_is_allowed(ratio, on):
    model = zyxc.onnx.load(parsed(SEEDED.format("", ""), ratio=ratio, on=on))
    assert model([1, 2])[0].tolist() == [1, 2]


def test_a_function_that_onnx_finds_invalid_is_a_format_error():
    model, feeds = of_one_node("Pack", 29, [np.zeros(8, np.uint8)], bits=77)
    with pytest.raises(FormatError, match=r"Pack node .* bits must be between"):
        zyxc.onnx.load(model)(**feeds)
