"""Sizes that vary between calls, and sizes that data decides."""

import numpy as np
import pytest

import zyxc
from tests.onnx.models import assert_agrees, floats, parsed
from zyxc import Dim, Tape, Tensor, ZyxcError, ZyxcWarning

pytestmark = pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")

NUMBERS = """int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] first = {0},
    int64[1] second = {1}, int64[1] third = {2}, int64[1] last = {-1}, float naught = {0}"""
# The first is the largest, so that no bound has to grow.
SHAPES = [(7, 12), (5, 9), (7, 3), (3, 12), (2, 2), (4, 4), (1, 5), (6, 7)]


def graph(body, inputs="float[b, n, 4] x", outputs="y", **initializers):
    text = f"f ({inputs}) => ({outputs}) <{NUMBERS}> {{ {body} }}"
    return parsed(text, **{name: np.array(value) for name, value in initializers.items()})


def with_sizes(body, **initializers):
    sizes = "s = Shape(x) b = Gather(s, zero) n = Gather(s, one) ns = Unsqueeze(n, first)"
    return graph(f"{sizes} {body}", **initializers)


IMAGE = "u = Unsqueeze(x, second)"
GENERAL = {
    "heads": with_sizes(
        "bs = Slice(s, first, second) t = Concat<axis=0>(bs, ns, third, last) y = Reshape(x, t)"
    ),
    "product": with_sizes(
        "p = ReduceProd(s) h = Div(p, two) t = Concat<axis=0>(h, third) y = Reshape(x, t)"
    ),
    "positions": with_sizes("p = Slice(table, first, ns) y = Add(x, p)", table=floats(12, 4)),
    "range": with_sizes("end = Add(n, b) y = Range(b, end, one)"),
    "range of floats": with_sizes(
        "end = Cast<to=1>(n) y = Range(naught, end, step)", step=np.float32(2)
    ),
    "scale": with_sizes("f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)"),
    "rest of a half": with_sizes(
        "h = Div(ns, third) half = Slice(x, h, far, second) y = Slice(half, first, far, second)",
        far=[2**63 - 1],
    ),
    "last row": with_sizes("at = Sub(n, one) y = Gather<axis=1>(x, at)"),
    "shape as a result": with_sizes("y = Mul(s, two)"),
    "expand, as PyTorch writes it": with_sizes(
        """t = Concat<axis=0>(ns, last, last, last) rank = Shape(t)
        ones = ConstantOfShape<value = int64[1] {1}>(rank) minus = Neg(ones)
        stays = Equal(t, minus) wanted = Where(stays, ones, t) y = Expand(x, wanted)"""
    ),
    "causal mask": with_sizes(
        "t = Concat<axis=0>(ns, ns) all = ConstantOfShape<value = float[1] {1}>(t) "
        "mask = Trilu<upper=0>(all) y = MatMul(mask, x)"
    ),
    "pad by a size": with_sizes("p = Concat<axis=0>(ns, second) y = Pad(x, p, naught, second)"),
    **{
        f"pad by {mode}": graph(
            f'p = Concat<axis=0>(second, second) y = Pad<mode="{mode}">(x, p, "", second)'
        )
        for mode in ("edge", "reflect", "wrap")
    },
    "upsample": graph(f'{IMAGE} y = Resize(u, "", scales)', scales=np.float32([1, 1, 2, 1.5])),
    "average": graph(f"{IMAGE} y = AveragePool<kernel_shape=[2, 2], pads=[1, 0, 1, 0]>(u)"),
    "maximum": graph(f"{IMAGE} y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(u)"),
    "transposed convolution": graph(
        f"{IMAGE} y = ConvTranspose<strides=[2, 1], pads=[1, 0, 1, 0]>(u, w)", w=floats(1, 2, 4, 1)
    ),
    "recurrent": graph("y = GRU<hidden_size=2>(x, w, r)", w=floats(1, 6, 4), r=floats(1, 6, 2)),
}


@pytest.mark.parametrize("name", GENERAL)
def test_one_more_plan_serves_all_sizes(name, freezes):
    model = zyxc.onnx.load(source := GENERAL[name])
    for shape in SHAPES:
        assert_agrees(source, {"x": floats(*shape, 4)}, model)
    assert [len(program.symbols) for program in freezes] == [0, 2]


def test_without_dynamic_each_shape_has_a_plan(freezes):
    model = zyxc.onnx.load(source := GENERAL["heads"], dynamic=False)
    for shape in SHAPES[:3] * 2:
        assert_agrees(source, {"x": floats(*shape, 4)}, model)
    assert [len(program.symbols) for program in freezes] == [0, 0, 0]


@pytest.mark.parametrize(
    "source",
    [
        graph("y = Squeeze(x)"),
        with_sizes(
            "is_one = Equal(b, one) y = If(is_one) <then_branch = yes () => (p) "
            "{ p = Squeeze(x, first) }, else_branch = no () => (q) { q = Neg(x) }>"
        ),
        with_sizes("rest = Slice(x, third, ns, second) y = ReduceSum(rest, second)"),
    ],
    ids=["squeeze", "branch", "empty"],
)
def test_a_size_that_changes_the_graph_s_meaning_is_guarded(source):
    model = zyxc.onnx.load(source)
    for shape in SHAPES:
        assert_agrees(source, {"x": floats(*shape, 4)}, model)


def test_a_size_that_a_node_must_know_is_specialized_and_the_others_still_vary(freezes):
    source = with_sizes(
        "f = Cast<to=1>(ns) r = Sqrt(f) end = Cast<to=7>(r) y = Slice(x, first, end, second)"
    )
    model = zyxc.onnx.load(source)
    with pytest.raises(ZyxcError, match="call it first"):
        model.explain()
    for shape in [(7, 12), (5, 9), (3, 9), (4, 3), (6, 3)]:
        assert_agrees(source, {"x": floats(*shape, 4)}, model)
    assert [len(program.symbols) for program in freezes] == [0, 1, 1]
    assert "Slice node 'y' needs the value of a size" in model.explain()


def test_a_cache_that_grows_from_nothing_needs_few_plans(backend, freezes):
    source = graph(
        """keys = Concat<axis=0>(past, x) before = Shape<end=1>(past) start = Squeeze(before)
        all = Shape<end=1>(keys) end = Squeeze(all) at = Range(start, end, one)
        position = Gather(table, at) query = Add(x, position)
        scores = Gemm<transB=1>(query, keys) masked = Add(scores, mask)
        chances = Softmax(masked) y = MatMul(chances, keys)""",
        inputs="float[n, 4] x, float[p, 4] past, float[total] mask",
        outputs="y, keys",
        table=floats(30, 4),
    )
    model, past = zyxc.onnx.load(source, tune=0), floats(0, 4)
    for seed, count in enumerate([3, *[1] * 20]):
        feeds = {"x": floats(count, 4, seed=seed), "past": past, "mask": floats(len(past) + count)}
        assert_agrees(source, feeds, model)
        past = model(**feeds)[1].numpy()
    assert len(freezes) == 3  # for the prompt, up to 16, and up to 64


# As a voice repeats each phoneme for its predicted duration.
DURATIONS = """size = Abs(x) spans = Ceil(size) ends = CumSum(spans, zero)
    total = ReduceSum<keepdims=0>(spans) count = Cast<to=7>(total) frames = Range(zero, count, one)
    times = Cast<to=1>(frames) column = Unsqueeze(times, second) is_before = Less(column, ends)
    path = Cast<to=1>(is_before) y = MatMul(path, x)"""


def test_a_length_that_the_graph_predicts_varies_too(backend, freezes):
    model = zyxc.onnx.load(source := graph(DURATIONS, "float[n] x"), tune=0)
    for length in (30, 20, 3, 11, 25, 7, 1):
        assert_agrees(source, {"x": floats(length)}, model)
    assert len(freezes) == 4
    assert "runs in 2 parts" in model.explain()


def test_elements_that_a_mask_selects_vary_in_number(backend, freezes):
    source = graph(
        """is_positive = Greater(x, naught) places = NonZero(is_positive) rows = Transpose(places)
        chosen = GatherND(x, rows) roots = Sqrt(chosen) y = ScatterND(x, rows, roots)"""
    )
    model = zyxc.onnx.load(source, tune=0)
    for shape in SHAPES:
        assert_agrees(source, {"x": floats(*shape, 4)}, model)
    assert len(freezes) == 4
    assert "Run without a plan: NonZero node 'places'" in model.explain()
    assert_agrees(source, {"x": -abs(floats(2, 3, 4))}, model)


def test_an_input_whose_value_is_a_size_varies(freezes):
    source = graph("y = Slice(x, first, end)", "float[20] x, int64[1] end")
    model = zyxc.onnx.load(source)
    for end in (12, 3, 7, 9, 1):
        assert_agrees(source, {"x": floats(20), "end": np.array([end])}, model)
    assert len(freezes) == 2
    for end in (0, -3, 30, 2**62):
        assert_agrees(source, {"x": floats(20), "end": np.array([end])}, model)


def test_a_random_length_is_drawn_on_each_call():
    source = graph(
        "draw = RandomUniform<shape=[1], low=1.0, high=16.0>() count = Cast<to=7>(draw) "
        "y = Slice(x, first, count)",
        "float[16] x",
        "y, count",
    )
    zyxc.manual_seed(0)
    model = zyxc.onnx.load(source)
    results = [model(floats(16)) for _ in range(8)]
    assert all(y.shape == (count.item(),) for y, count in results)
    assert len({y.shape for y, _ in results}) > 2


def test_a_node_within_which_data_decides_a_shape_has_no_plan_and_says_so():
    source = graph(
        "m = Neg(x) z = If(flag) <then_branch = yes () => (p) { r = Relu(m) p = NonZero(r) }, "
        "else_branch = no () => (q) { q = NonZero(m) }> y = Add(z, one)",
        "float[4, 5] x, bool flag",
    )
    model = zyxc.onnx.load(source)
    with pytest.warns(ZyxcWarning, match="within If node 'z' depends on data") as caught:
        for seed, flag in enumerate([True, False, True]):
            assert_agrees(source, {"x": floats(4, 5, seed=seed), "flag": np.array(flag)}, model)
    assert len(caught) == 1


def test_on_a_tape_a_model_takes_dims():
    model = zyxc.onnx.load(GENERAL["causal mask"])
    x = Tensor(floats(2, 5, 4)).dynamic({1: Dim("length", max=16)})
    with Tape() as tape:
        step = tape.freeze(model(x), inputs=[x])
    longer = floats(2, 9, 4)
    np.testing.assert_allclose(step.replay([longer])[0].numpy(), longer.cumsum(1), atol=1e-5)
