"""Calling, planning and training an imported model."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import zyxc
from tests.onnx.models import assert_agrees, floats, parsed
from zyxc import DTypeError, ShapeError, Tape, Tensor, optim
from zyxc.plan.tiering import Tiers

DENSE = """dense (float[n, 3] x) => (float[n, 2] y) {
    product = MatMul(x, weight)
    y = Add(product, bias)
}"""
# As PyTorch exports x.reshape(x.shape[0], -1).
FLATTEN = """flatten (float[n, h, w] x) => (float[n, ?] y) <int64[1] rest = {-1}> {
    shape = Shape<end=1>(x)
    target = Concat<axis=0>(shape, rest)
    y = Reshape(x, target)
}"""


def dense():
    return parsed(DENSE, weight=floats(3, 2), bias=floats(2))


def test_importing_zyxc_leaves_onnx_until_it_is_asked_for():
    script = "import sys, zyxc.cli; print('onnx' in sys.modules, callable(zyxc.onnx.load))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False True\n"


def test_without_onnx_the_error_names_the_extra():
    script = "import sys, zyxc; sys.modules['onnx'] = None; zyxc.onnx"
    failure = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[onnx]"' in failure.stderr


def test_arithmetic_on_shapes_is_folded(backend, freezes):
    source = parsed(FLATTEN)
    model = zyxc.onnx.load(source)
    for seed, rows in enumerate([2, 5, 2, 5]):
        assert_agrees(source, {"x": floats(rows, 3, 4, seed=seed)}, model)
    assert len(freezes) == 2
    assert {each.op.name for each in freezes[0].instructions} == {"INPUT", "RESHAPE"}


def test_an_input_that_decides_a_shape_may_change(freezes):
    source = parsed("f (float[12] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }")
    model = zyxc.onnx.load(source)
    for seed, shape in enumerate([[3, 4], [2, 6], [3, 4]]):
        assert_agrees(source, {"x": floats(12, seed=seed), "s": np.array(shape)}, model)
    assert len(freezes) == 2


def test_a_branch_on_a_flag_and_a_loop_over_a_length(freezes):
    source = parsed("""f (float[n] x, bool flag) => (float[n] y, float[?, n] all) {
        count = Size(x)
        y, all = Loop(count, "", x) <body = turn (int64 i, bool go, float[n] sum)
            => (bool on, float[n] next, float[n] seen) {
            on = Identity(go)
            seen = Identity(sum)
            next = If(flag) <
                then_branch = yes () => (float[n] a) { a = Add(sum, x) },
                else_branch = no () => (float[n] b) { b = Mul(sum, x) }>
        }>
    }""")
    model = zyxc.onnx.load(source)
    for seed, (length, flag) in enumerate([(3, True), (3, False), (2, True), (3, True)]):
        assert_agrees(source, {"x": floats(length, seed=seed), "flag": np.array(flag)}, model)
    assert len(freezes) == 2


@pytest.mark.parametrize("rows", ["Identity(y)", "Compress<axis = 0>(y, keep)"])
def test_math_overrides_the_setting_also_in_parts(rows, monkeypatch, capsys):
    source = parsed(f"""f (float[512, 512] x, bool[512] keep) => (float[?, 512] z) {{
        square = MatMul(x, x)
        y = MatMul(square, x)
        z = {rows}
    }}""")
    monkeypatch.setenv("ZYXC_MATH", "fast")
    monkeypatch.setenv("ZYXC_DEBUG", "4")
    monkeypatch.setenv("ZYXC_BACKEND", "c")
    monkeypatch.setattr(Tiers, "should_compile", lambda *_: True)
    zyxc.onnx.backend.prepare(source, math="strict").run([floats(512, 512), np.ones(512, bool)])
    plans = capsys.readouterr().err
    assert "Math: strict" in plans and "Math: fast" not in plans


def test_functions_of_the_model_take_attributes_and_defaults():
    source = parsed("""f (float[4] x) => (float[4] y, float[4] z) {
        y = own.Leak<slope=0.5>(x)
        z = own.Leak(x)
    }
    <domain: "own", opset_import: ["": 21]>
    Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    y, z = zyxc.onnx.load(source)([-4, 1, 2, -8])
    assert (y.tolist(), z.tolist()) == ([-2, 1, 2, -4], [-1, 1, 2, -2])


def test_nodes_may_be_listed_in_any_order():
    source = dense()
    source.graph.node.reverse()
    assert_agrees(dense(), {"x": floats(4, 3)}, zyxc.onnx.load(source))


def test_an_initializer_that_is_also_an_input_is_a_default():
    text = "f (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }"
    model = zyxc.onnx.load(parsed(text, w=np.array([2, 3], np.float32)))
    assert [port.name for port in model.inputs] == ["x"]
    assert model(x=[1, 1], w=[5, 7])[0].tolist() == [5, 7]
    assert model([1, 1])[0].tolist() == [2, 3]


def test_it_trains_on_a_frozen_tape_and_later_calls_see_the_new_weights(backend):
    model, x = zyxc.onnx.load(dense()), floats(8, 3)
    model(x)
    with Tape(model) as tape:
        loss = model(x=Tensor(x))[0].square().sum()
        optim.SGD(learning_rate=0.01).update(model, tape.gradient(loss, model))
        step = tape.freeze([loss], inputs=[])
    step.replay([])
    y = x @ floats(3, 2) + floats(2)
    weight, bias = floats(3, 2) - 0.02 * x.T @ y, floats(2) - 0.02 * y.sum(0)
    np.testing.assert_allclose(model.state_dict()["weight"].numpy(), weight, atol=1e-6)
    np.testing.assert_allclose(model(x)[0].numpy(), x @ weight + bias, atol=1e-5)


def test_statistics_scales_and_scalars_are_not_trained():
    text = """f (float[1, 2, 3] x) => (float[1, 2, 6] y) <float half = {0.5}> {
        normal = BatchNormalization(x, gain, shift, mean, variance)
        halved = Mul(normal, half)
        y = Resize(halved, "", scales)
    }"""
    vectors = dict(zip(["gain", "shift", "mean", "variance"], floats(4, 2) ** 2, strict=True))
    model = zyxc.onnx.load(parsed(text, scales=np.array([1, 1, 2], np.float32), **vectors))
    assert [name for name, _ in model.named_parameters()] == ["gain", "shift"]
    assert list(model.state_dict()) == list(vectors)


def test_statistics_and_scales_are_found_behind_identities_and_casts():
    text = """f (float[1, 2, 3] x) => (float[1, 2, 6] y) {
        shared = Identity(variance)
        narrow = Identity(scales)
        wide = Cast<to=1>(narrow)
        gain = Identity(stored_gain)
        normal = BatchNormalization(x, gain, shift, mean, shared)
        y = Resize(normal, "", wide)
    }"""
    names = ["stored_gain", "shift", "mean", "variance"]
    vectors = dict(zip(names, floats(4, 2) ** 2, strict=True))
    source = parsed(text, scales=np.array([1, 1, 2], np.float16), **vectors)
    model = zyxc.onnx.load(source)
    assert [name for name, _ in model.named_parameters()] == ["stored_gain", "shift"]
    assert list(model.state_dict()) == names
    assert_agrees(source, {"x": floats(1, 2, 3)}, model)


def test_an_output_keeps_its_value_when_a_weight_or_an_input_is_assigned():
    text = "f (float[2] x) => (float[2] y, float[2] z) { y = Identity(weight) z = Identity(x) }"
    model, x = zyxc.onnx.load(parsed(text, weight=np.ones(2, np.float32))), Tensor([2.0, 3.0])
    with Tape():
        y, z = model(x)
    model.set_params([np.zeros(2)])
    x.assign(0)
    assert (y.tolist(), z.tolist()) == ([1, 1], [2, 3])


def test_one_name_to_disable_needs_no_list():
    assert zyxc.onnx.load(dense(), disable="attention")(floats(4, 3))[0].shape == (4, 2)


def test_a_model_with_a_function_op_can_be_copied():
    model = zyxc.onnx.load(parsed("f (float[2] x) => (float[2] y) { y = Gelu(x) }"))
    assert copy.deepcopy(model)([0, 9])[0].tolist() == [0, 9]


def test_a_copy_has_weights_of_its_own():
    model, x = zyxc.onnx.load(dense()), floats(4, 3)
    before = model(x)[0].tolist()
    twin = copy.deepcopy(model)
    twin.set_params([np.zeros((3, 2)), np.ones(2)])
    assert twin(x)[0].tolist() == [[1, 1]] * 4
    assert model(x)[0].tolist() == before


@pytest.mark.parametrize(
    ("feeds", "error", "message"),
    [
        ({"a": floats(2)}, DTypeError, r"'b' is missing; the model takes a \(F32\[n\]\), b"),
        ({"a": [1], "b": [[1, 2]], "c": 1}, DTypeError, "'c' is no input"),
        ({"a": np.ones(1), "b": [[1, 2]]}, DTypeError, r"'a' is F32\[n\], got F64\[1\]"),
        ({"a": [1], "b": [[1.5, 2]]}, DTypeError, r"'b' is I64\[n, 2\], got F32"),
        ({"a": [1], "b": [1, 2]}, ShapeError, "give it 2 axes"),
        ({"a": [1], "b": [[1, 2, 3]]}, ShapeError, r"got I64\[1, 3\]"),
        ({"a": [1, 2], "b": [[0, 1]]}, ShapeError, "n is 2 in 'a'"),
        ({"a": [1], "b": [[0, 3]]}, IndexError, "index 3 is out of range"),
    ],
)
def test_a_wrong_input_is_named(feeds, error, message):
    text = "f (float[n] a, int64[n, 2] b) => (float[n, 2] y) { y = Gather(a, b) }"
    with pytest.raises(error, match=message):
        zyxc.onnx.load(parsed(text))(**feeds)


def test_a_node_that_does_not_fit_is_named():
    text = "f (float[a] x, float[b] w) => (float[a] y) { y = Add(x, w) }"
    with pytest.raises(ShapeError, match="Add node 'y': add cannot broadcast"):
        zyxc.onnx.load(parsed(text))(floats(2), floats(3))


def test_the_backend_runs_models_and_single_nodes():
    backend, source, x = zyxc.onnx.backend, dense(), floats(4, 3)
    expected = x @ floats(3, 2) + floats(2)
    for inputs in (x, [x], {"x": x}):
        np.testing.assert_allclose(backend.run_model(source, inputs)["y"], expected, atol=1e-6)
    assert backend.run_node(source.graph.node[1], [x, x])[0].tolist() == (x + x).tolist()
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")
    assert backend.is_compatible(source)
    assert not backend.is_compatible(parsed("f (float x) => (float y) { y = own.Odd(x) }"))
