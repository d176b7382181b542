"""Loops and branches: which stay in the plan, and which are settled while tracing."""

import warnings

import numpy as np
import pytest

import zyxc
from tests.onnx.models import assert_agrees, floats, of_one_node, parsed
from zyxc import Tape, Tensor

pytestmark = pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")

# Doubles x for as long as its norm is under 100, and counts.
DOUBLING = """f (float[4, 5] x, int64 most, bool starts) => (float[4, 5] y, int64 turns)
    <int64 zero = {0}, int64 one = {1}, float limit = {100}> {
    y, turns = Loop(most, starts, x, zero) <body = turn (int64 i, bool go, float[4, 5] a, int64 n)
        => (bool on, float[4, 5] b, int64 m) {
        b = Add(a, a)
        m = Add(i, one)
        norm = ReduceL2<keepdims=0>(b)
        on = Less(norm, limit)
    }>
}"""


def branching(then, otherwise, after="Identity(chosen)"):
    return parsed(f"""f (float[4, 5] x, bool flag) => (float[?, ?] y) {{
        chosen = If(flag) <
            then_branch = yes () => (a) {{ {then} }}, else_branch = no () => (b) {{ {otherwise} }}>
        y = {after}
    }}""")


def test_one_plan_serves_every_trip_count_and_condition(backend, freezes):
    source = parsed(DOUBLING)
    model = zyxc.onnx.load(source)
    for scale, most in [(1, 99), (0.01, 99), (0.01, 3), (1, 0)]:
        for go in (True, False):
            feeds = {"x": floats(4, 5) * scale, "most": np.array(most), "starts": np.array(go)}
            assert_agrees(source, feeds, model)
    assert len(freezes) == 1


def test_on_a_tape_a_loop_that_data_ends_has_a_gradient():
    x = Tensor(floats(4, 5))
    with Tape() as tape:
        y, turns = zyxc.onnx.load(parsed(DOUBLING))(x, 99, True)
        (gradient,) = tape.gradient(y.sum(), [x])
    assert turns.item() > 1
    np.testing.assert_array_equal(gradient.numpy(), 2.0 ** turns.item())


def test_only_the_chosen_branch_checks_its_indices(backend, freezes):
    source = parsed("""f (float[4, 5] x, int64 at) => (float[5] y) <int64 rows = {4}> {
        fits = Less(at, rows)
        y = If(fits) <
            then_branch = yes () => (float[5] a) { a = Gather(x, at) },
            else_branch = no () => (float[5] b) { b = Einsum<equation="ij->j">(x) }>
    }""")
    model = zyxc.onnx.load(source)
    for at in (1, 9, 3):
        assert_agrees(source, {"x": floats(4, 5), "at": np.array(at)}, model)
    assert len(freezes) == 1
    with pytest.raises(IndexError):
        model(floats(4, 5), -9)


@pytest.mark.parametrize(
    ("source", "plans"),
    [
        (branching("a = Transpose(x)", "b = Neg(x)"), 2),
        (branching("t = Transpose(x) a = Shape(t)", "b = Shape(x)", "Reshape(x, chosen)"), 3),
    ],
    ids=["shapes differ", "it gives a shape"],
)
def test_a_branch_that_decides_a_shape_is_frozen_for_each_flag(source, plans, freezes):
    model = zyxc.onnx.load(source)
    for seed, flag in enumerate([True, False, True]):
        assert_agrees(source, {"x": floats(4, 5, seed=seed), "flag": np.array(flag)}, model)
    assert len(freezes) == plans


@pytest.mark.parametrize(
    "unfit",
    ["t = Transpose(x) a = Add(x, t)", "n = NonZero(x) a = Neg(x)"],
    ids=["fails", "reads data"],
)
def test_a_branch_that_is_not_taken_does_no_harm(unfit):
    model, x = zyxc.onnx.load(branching(unfit, "b = Abs(x)")), floats(4, 5)
    np.testing.assert_array_equal(model(x, False)[0].numpy(), abs(x))


@pytest.mark.parametrize(
    "update",
    [
        "b = Concat<axis=0>(a, x)",
        "at = Unsqueeze(i, zero) end = Add(at, one) row = Slice(x, at, end) b = Add(a, row)",
    ],
    ids=["grows", "slices by its counter"],
)
def test_a_loop_that_needs_its_values_is_unrolled(update):
    source = parsed(f"""f (float[4, 5] x) => (float[?, 5] y)
        <int64 count = {{3}}, int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        y = Loop(count, "", x) <body = turn (int64 i, bool go, float[?, 5] a)
            => (bool on, float[?, 5] b) {{ on = Identity(go) {update} }}>
    }}""")
    assert_agrees(source, {"x": floats(4, 5)})


def test_a_counter_of_a_loop_may_decide_a_shape():
    source = parsed("""f (float[4, 5] x) => (float[?, ?] z)
        <int64 count = {3}, int64[2] ones = {1, 1}> {
        y, tiles = Loop(count, "", x, ones)
            <body = turn (int64 i, bool go, float[4, 5] a, int64[2] n)
            => (bool on, float[4, 5] b, int64[2] m) { on = Identity(go) b = Sin(a) m = Add(n, i) }>
        z = Tile(y, tiles)
    }""")
    assert_agrees(source, {"x": floats(4, 5)})


def test_a_trip_count_that_sizes_an_output_is_frozen_for_each_value(freezes):
    source = parsed("""f (float[5] x, int64 count) => (float[5] y, float[?, 5] all) {
        y, all = Loop(count, "", x) <body = turn (int64 i, bool go, float[5] a)
            => (bool on, float[5] b, float[5] seen) { on = Identity(go) b = Sin(a) seen = Neg(a) }>
    }""")
    model = zyxc.onnx.load(source)
    for count in (3, 40, 3):
        assert_agrees(source, {"x": floats(5), "count": np.array(count)}, model)
    short, long = freezes
    assert len(short.instructions) == len(long.instructions)


def test_a_scan_follows_its_axes_and_directions(backend, freezes):
    source = parsed("""f (float[3] first, float[3, n] x, float[n, 3] y)
        => (float[3] last, float[3, n] sums, float[n, 3] products) {
        last, sums, products = Scan(first, x, y) <num_scan_inputs = 2,
            scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1, 0], scan_output_directions = [1, 0],
            body = turn (float[3] a, float[3] p, float[3] q) => (float[3] b, float[3] s, float[3] t)
            { t = Mul(p, q) b = Add(a, t) s = Identity(b) }>
    }""")
    for n in (4, 30):
        assert_agrees(source, {"first": floats(3), "x": floats(3, n), "y": floats(n, 3)})
    short, long = freezes
    assert len(short.instructions) == len(long.instructions)


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_op_s_program_does_not_grow_with_time(op_type, gates, freezes):
    for steps in (4, 30):
        weights = floats(2, gates * 4, 2) / 4, floats(2, gates * 4, 4) / 4
        inputs = floats(steps, 3, 2), *weights, None, np.array([steps, 1, 3], np.int32)
        settings = {"hidden_size": 4, "direction": "bidirectional"}
        assert_agrees(*of_one_node(op_type, 14, inputs, outputs=2, **settings))
    short, long = freezes
    assert len(short.instructions) == len(long.instructions)


@pytest.mark.slow
def test_a_scripted_pytorch_model_with_packed_sequences_needs_one_plan(backend, freezes, tmp_path):
    import onnx
    import torch
    from torch.nn.utils import rnn

    def refine(x):
        for row in range(x.shape[0]):
            x = x + x[row].tanh() / 4
        while x.abs().sum() < 200:
            x = x * 1.5
        if x.sum() > 0:
            x = x.neg()
        return x

    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(2, 3, 2, bidirectional=True)

        def forward(self, x, lengths):
            packed = self.lstm(rnn.pack_padded_sequence(x, lengths))[0]
            return scripted(rnn.pad_packed_sequence(packed)[0])

    torch.manual_seed(0)
    example, path = (torch.ones(5, 3, 2), torch.tensor([5, 3, 2])), tmp_path / "m.onnx"
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(refine)
        torch.onnx.export(Reader(), example, path, input_names=["x", "n"], dynamo=False)
    model = zyxc.onnx.load(path)
    for seed, lengths in enumerate([[5, 3, 2], [5, 5, 1], [5, 1, 1]]):
        feeds = {"x": floats(5, 3, 2, seed=seed), "n": np.array(lengths)}
        assert_agrees(onnx.load(path), feeds, model)
    assert len(freezes) == 1
