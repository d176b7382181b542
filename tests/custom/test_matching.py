"""Where a kernel is used. Each is forced, and `freeze` compares the values with the interpreter."""

import functools

import numpy as np
import pytest

import zyxc
from tests.custom.kernels import (
    elementwise,
    freeze,
    normal,
    register,
    rms_gradient_in_c,
    swiglu,
    used,
    verdict,
)
from tests.egraph.layers import gradients, rms
from zyxc import Tensor

pytestmark = pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")

SQUARE = (6, 6), (6, 6)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: b * a.silu(),
        lambda a, b: a * a.sigmoid() * b,
        lambda a, b: swiglu(a.T, b.flip(0)).T,
        lambda a, b: swiglu(a, a),
        lambda a, b: swiglu(a @ b, b) @ a,
        lambda a, b: swiglu(a, b).sum(1),
    ],
)
def test_other_spellings_and_neighbours(function):
    with register(force=True):
        assert used(freeze(function, normal(*SQUARE))) == ["swiglu"]


def test_a_division_matches_a_multiplication():
    kernel = elementwise("out[i] = tanhf(a[i] * 0.5f);")
    with register("half", lambda x: (x * 0.5).tanh(), kernel, arity=1, force=True):
        assert used(freeze(lambda x: (x / 2).tanh(), normal((3, 5)))) == ["half"]
        assert verdict(freeze(lambda x: (x / 4).tanh(), normal((3, 5))), "half").startswith(
            "no match"
        )


def test_each_place_gets_its_own_scalar():
    kernel = elementwise("out[i] = tanhf(a[i] * s0);")
    example = [Tensor.ones(2, 2), 0.5]
    with register("scaled", lambda x, s: (x * s).tanh(), kernel, example=example, force=True):
        frozen = freeze(lambda x: ((x * 3).tanh() * 0.25).tanh(), normal((3, 5)))
    assert used(frozen) == ["scaled", "scaled"]


def test_an_interior_value_stays_available():
    with register(force=True):
        frozen = freeze(lambda a, b: (swiglu(a, b), a.silu(), a.silu().sum()), normal(*SQUARE))
    assert used(frozen) == ["swiglu"]


def test_several_outputs():
    def rotated(a, b):
        return a * b.cos(), a * b.sin()

    def model(a, b):
        x, y = rotated(a, b)
        return x - y, y

    kernel = elementwise("out[i] = a[i] * cosf(b[i]); other[i] = a[i] * sinf(b[i]);")
    with register("rotate", rotated, kernel, force=True):
        frozen = freeze(model, normal(*SQUARE))
    assert [kernel.pattern for kernel in frozen.plan.kernels] == ["rotate", None]


def gradient_of(function):
    def backward(*inputs):
        with zyxc.Tape() as tape:
            loss = function(*inputs)
            return [loss, *tape.gradient(loss, list(inputs))]

    return backward


def test_gradients_come_from_the_reference():
    with register(force=True):
        frozen = freeze(gradient_of(lambda a, b: swiglu(a, b).square().sum()), normal(*SQUARE))
    assert "swiglu" in used(frozen)


def test_a_match_in_the_backward_graph():
    def tanh_backward(x, incoming):
        with zyxc.Tape() as tape:
            return tape.gradient(x.tanh() * incoming, [x])[0]

    kernel = elementwise("float t = tanhf(a[i]); out[i] = b[i] * (1 - t * t);")
    with register("tanh-backward", tanh_backward, kernel, force=True):
        frozen = freeze(gradient_of(lambda x, w: (x.tanh() @ w).square().sum()), normal(*SQUARE))
    assert used(frozen) == ["tanh-backward"]


def test_a_match_on_weights_is_computed_again_when_they_change():
    x, a, b = normal((6, 6), *SQUARE)
    with register(force=True), zyxc.Tape(x) as tape:
        frozen = tape.freeze([x + swiglu(a, b)])
    assert [kernel.pattern for kernel in frozen.plan.setup] == ["swiglu"]
    for _ in range(2):
        expected = (x + swiglu(a, b)).numpy()
        np.testing.assert_allclose(frozen.replay([x])[0].numpy(), expected, atol=1e-5)
        a.assign(a + 1)


def test_a_kernel_updates_state_that_it_reads():
    a, b = normal(*SQUARE)
    expected = swiglu(swiglu(a, b), b).numpy()
    with register(force=True), zyxc.Tape(b) as tape:
        a.assign(swiglu(a, b))
        step = tape.freeze([])
    step.replay([b])
    step.replay([b])
    assert used(step) == ["swiglu"]
    np.testing.assert_allclose(a.numpy(), expected, atol=1e-5)


def test_arguments_are_row_major_beside_a_convolution():
    def model(x, w, b):
        return swiglu(x.conv2d(w), b).conv2d(w)

    with register(example=[Tensor.ones(2, 2, 2, 2)] * 2, force=True):
        frozen = freeze(model, normal((2, 4, 7, 7), (4, 4, 3, 3), (2, 4, 5, 5)))
    assert used(frozen) == ["swiglu"]


@pytest.mark.parametrize("shape", [(6,), (1, 6), (6, 1), ()])
def test_another_broadcast_is_no_match(shape):
    with pytest.warns(zyxc.ZyxcWarning, match="is forced but"), register(force=True):
        frozen = freeze(swiglu, normal((6, 6), shape))
    assert verdict(frozen).startswith("no match")


def test_a_broadcast_in_the_example_is_required_but_a_batch_of_one_is_none():
    kernel = elementwise("out[i] = tanhf(a[i] + b[i % 6]);")
    example = [Tensor.ones(4, 8), Tensor.ones(1, 8)]

    def biased(x, bias):
        return (x + bias).tanh()

    with register("biased", biased, kernel, example=example, force=True):
        for shapes in ([(6, 6), (1, 6)], [(1, 6), (1, 6)]):
            assert used(freeze(biased, normal(*shapes))) == ["biased"]
        for shapes in ([(6, 6), (6, 6)], [(6, 6), (6, 1)]):
            assert not used(freeze(biased, normal(*shapes)))


def test_any_broadcast_lets_a_kernel_take_them():
    kernel = elementwise("out[i] = a[i] / (1 + expf(-a[i])) * b[i % 6];")
    with register(kernel=kernel, force=True, any_broadcast=True):
        assert used(freeze(swiglu, normal((6, 6), (6,)))) == ["swiglu"]


def attention(q, k, v, axis=-1, scale=0.5):
    return (q @ k.T * scale).softmax(axis) @ v


def attention_in_c(match):
    (rows, depth), (keys, _) = match.inputs[0].shape, match.inputs[1].shape
    text = f"""
        #include <math.h>
        void kernel(void **args, int thread, int threads) {{
            float *q = args[0], *k = args[1], *v = args[2], *out = args[3];
            float *scores = args[4], *weights = args[5];
            for (int row = thread; row < {rows}; row += threads) {{
                float *own = scores + row * {keys}, top = -INFINITY, total = 0;
                for (int j = 0; j < {keys}; j++) {{
                    own[j] = 0;
                    for (int d = 0; d < {depth}; d++)
                        own[j] += q[row * {depth} + d] * k[j * {depth} + d];
                    top = fmaxf(top, own[j] *= 0.5f);
                }}
                for (int j = 0; j < {keys}; j++) total += weights[j] = expf(own[j] - top);
                for (int d = 0; d < {depth}; d++) {{
                    float sum = 0;
                    for (int j = 0; j < {keys}; j++) sum += weights[j] / total * v[j * {depth} + d];
                    out[row * {depth} + d] = sum;
                }}
            }}
        }}"""
    return zyxc.Source(text, workspace=4 * rows * keys, scratch=4 * keys)


def test_a_pattern_heeds_every_attribute():
    with register("mine", attention, attention_in_c, arity=3, force=True):
        for attributes, expected in [({}, True), ({"axis": 0}, False), ({"scale": 0.25}, False)]:
            frozen = freeze(functools.partial(attention, **attributes), normal(*[(8, 8)] * 3))
            assert ("mine" in used(frozen)) == expected


def test_a_product_is_forced_even_where_a_rule_folds_its_transpose():
    def product(match):
        return zyxc.Source("""void kernel(void **args, int thread, int threads) {
            float *a = args[0], *b = args[1], *out = args[2];
            for (int i = thread; i < 36; i += threads) {
                out[i] = 0;
                for (int k = 0; k < 6; k++) out[i] += a[i / 6 * 6 + k] * b[k * 6 + i % 6];
            }
        }""")

    with register("product", lambda a, b: a @ b, product, example=normal(*SQUARE), force=True):
        assert used(freeze(lambda a, b: (a @ b).T.relu(), normal(*SQUARE))) == ["product"]


@pytest.mark.parametrize(("shape", "seen"), [((2, 3, 4, 5), (24, 5)), ((5,), (1, 5))])
def test_leading_axes_are_folded_without_a_copy(shape, seen):
    def model(a, b):
        return swiglu((a + 1).reshape(shape), b)

    shapes = []
    with register(when=lambda match: not shapes.append(match.inputs[0].shape), force=True):
        frozen = freeze(model, normal(seen, shape))
    assert [kernel.pattern for kernel in frozen.plan.kernels] == [None, "swiglu"]
    assert set(shapes) == {seen}


@pytest.mark.slow
def test_a_gradient_is_found_among_the_terms_of_a_residual():
    def model(x, w, v):
        for weight in (w, v):
            x = x + rms(x, weight).tanh()
        return x.square().mean()

    example = normal((4, 8), (8,), (4, 8))
    with register("mine", gradients(rms), rms_gradient_in_c, example=example, force=True):
        frozen = freeze(gradient_of(model), normal((2, 3, 6), (6,), (6,)))
    assert used(frozen) == ["mine", "mine"]


def test_the_names_of_the_former_matching_rules_are_still_taken():
    with register(force=True):
        assert used(freeze(swiglu, normal(*SQUARE), disable=["match-reciprocal"])) == ["swiglu"]
