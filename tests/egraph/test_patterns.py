"""A pattern matches wherever its reference is computed, however spelled, and only there."""

import math

import pytest

import zyxc
from tests.egraph.harness import Explored, on_tensors, operand, pattern
from zyxc.egraph import Pattern
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op

MATRIX, SQUARE, HEADS = operand(4, 8), operand(6, 6), operand(2, 3, 4, 8)


def attention(q, k, v, scale):
    return ((q @ k.transpose(-1, -2)) * scale).softmax(-1) @ v


SWIGLU = pattern(lambda a, b: a.silu() * b, MATRIX, MATRIX)
SOFTMAX = pattern(lambda x: x.softmax(-1), MATRIX)
LAYER_NORM = pattern(lambda x, w: x.layer_norm(x.shape[-1:], w), MATRIX, operand(8))
SDPA = pattern(lambda q, k, v: q.scaled_dot_product_attention(k, v), HEADS, HEADS, HEADS)
ATTENTION = pattern(attention, HEADS, HEADS, HEADS, 0.5)
MATMUL = pattern(lambda a, b: a @ b, MATRIX, operand(8, 3))


def explore(found, function, *operands, **options):
    explored = Explored(on_tensors(function), *operands, patterns=[found], **options)
    assert explored.found.report.matching_stopped in (None, "saturated")
    return explored.verify(exact=False, specials=(0, 0.03))


def matches(found, function, *operands, **options):
    return explore(found, function, *operands, **options).found.matches


def assert_whole(found, function, *operands):
    """The pattern is the whole function, argument for argument."""
    explored = explore(found, function, *operands)
    (match,) = explored.found.matches
    assert match.pattern is found
    assert (list(match.inputs), list(match.outputs)) == (explored.inputs, explored.outputs)
    return match


def softmax_by_hand(x, dim=-1):
    powers = (x - x.max(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def layer_norm_by_hand(x, w, eps=1e-5):
    centred = x - x.mean(-1, keepdim=True)
    return w * (centred / ((centred**2).mean(-1, keepdim=True) + eps).sqrt())


def attention_by_hand(q, k, v, dim=-1):
    return softmax_by_hand(q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1]), dim) @ v


@pytest.mark.parametrize("shape", [(4, 8), (7, 5), (6, 6), (1, 5), (5, 1), (1, 1)])
def test_any_sizes(shape):
    x = operand(*shape)
    assert_whole(SWIGLU, lambda a, b: b * a.silu(), x, x)
    assert_whole(SOFTMAX, lambda x: x.softmax(1), x)
    assert_whole(LAYER_NORM, lambda x, w: x.layer_norm(shape[1:], w), x, operand(shape[1]))


@pytest.mark.parametrize("shape", [(4, 8), (7, 5), (1, 5), (5, 1)])
def test_layers_written_by_hand(shape):
    x = operand(*shape)
    assert_whole(SOFTMAX, softmax_by_hand, x)
    assert_whole(LAYER_NORM, layer_norm_by_hand, x, operand(shape[1]))
    assert_whole(SWIGLU, lambda a, b: a * a.sigmoid() * b, x, x)
    assert_whole(pattern(softmax_by_hand, MATRIX), lambda x: x.softmax(-1), x)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "width"),
    [
        ((2, 3), 5, 7, 16),
        ((2, 2), 2, 2, 2),
        ((1, 1), 1, 6, 7),
        ((1, 2), 3, 3, 1),
        ((3, 1), 4, 9, 6),
    ],
)
def test_attention(batch, queries, keys, width):
    q, k = operand(*batch, queries, width), operand(*batch, keys, width)
    assert_whole(SDPA, attention_by_hand, q, k, k)
    for function in (attention_by_hand, lambda q, k, v: q.scaled_dot_product_attention(k, v)):
        match = assert_whole(ATTENTION, function, q, k, k)
        assert match.scalars == pytest.approx([width**-0.5])


def test_attention_between_projections_and_in_a_training_step():
    def step(x, wq, wk, wv):
        with zyxc.Tape() as tape:
            q, v = (x.linear(w).reshape(2, 5, 3, 4).permute(0, 2, 1, 3) for w in (wq, wv))
            keys = x.linear(wk).reshape(2, 5, 3, 4).permute(0, 2, 3, 1)
            y = ((q @ keys * 0.01).softmax(-1) @ v).transpose(1, 2).reshape(2, 5, 12)
            return [y, *tape.gradient((y * x).sum(), [wq, wk, wv])]

    explored = Explored(
        on_tensors(step), operand(2, 5, 12), *[operand(12, 12)] * 3, patterns=[ATTENTION]
    )
    (match,) = explored.verify(exact=False, specials=[0]).found.matches
    assert [x.shape for x in match.inputs] == [(2, 3, 5, 4)] * 3
    assert match.scalars == (0.01,)
    # The cheapest e-node transposes inside the product; the way through the match must remain.
    assert any(
        match.outputs[0] in enode.inputs
        for enode in explored.found.values + explored.other_enodes()
    )


@pytest.mark.parametrize(
    ("found", "function", "operands"),
    [
        (SOFTMAX, lambda x: x.softmax(0), [SQUARE]),
        (SOFTMAX, lambda x: x.softmax(1), [operand(3, 3, 3)]),
        (SOFTMAX, lambda x: x.softmax(-1), [operand(4, 8, dtype=DType.F64)]),
        (SOFTMAX, lambda x: (e := (x - x.max(1, keepdim=True)).exp()) / e.sum(1), [SQUARE]),
        (SOFTMAX, lambda x: (e := (x - x.min(1, keepdim=True)).exp()) / e.sum(1, True), [SQUARE]),
        (LAYER_NORM, lambda x, w: layer_norm_by_hand(x, w, 1e-6), [SQUARE, operand(6)]),
        (LAYER_NORM, lambda x, w: layer_norm_by_hand(x, w[:, None]), [SQUARE, operand(6)]),
        (SDPA, lambda q, k, v: attention_by_hand(q, k, v, -2), [operand(2, 2, 4, 4)] * 3),
        (SDPA, lambda q, k, v: attention(q, k, v, 0.3), [HEADS] * 3),
        (SDPA, lambda q, k, v: attention(q, k, v, 0.35356), [HEADS] * 3),
        (SWIGLU, lambda a, b: a / ((-a).exp() + 2) * b, [MATRIX] * 2),
        (SWIGLU, lambda a, b: a / ((-b).exp() + 1) * a, [MATRIX] * 2),
        (
            pattern(lambda a, b: a.exp() + b * 0.0, MATRIX, MATRIX),
            lambda a, b: a.exp() + b * -0.0,
            [MATRIX] * 2,
        ),
    ],
)
def test_near_misses(found, function, operands):
    assert matches(found, function, *operands) == []


def test_a_broadcast_that_the_reference_does_itself_is_not_stored():
    (match,) = matches(SWIGLU, lambda a, b: a.silu() * b, MATRIX, operand(8))
    assert match.operands[1].shape == (1, 8)


def test_halving_either_way():
    assert_whole(pattern(lambda x: (x / 2).tanh(), MATRIX), lambda x: (0.5 * x).tanh(), SQUARE)
    assert_whole(pattern(lambda x: (x * 0.5).tanh(), MATRIX), lambda x: (x / 2).tanh(), SQUARE)


def test_views_in_between():
    assert_whole(SWIGLU, lambda a, b: a.silu().T.reshape(32).reshape(8, 4).T * b, MATRIX, MATRIX)
    assert_whole(SWIGLU, lambda a, b: a.silu().reshape(8, 4) * b, MATRIX, operand(8, 4))
    explored = explore(SWIGLU, lambda a, b: a.silu().T * b, MATRIX, operand(8, 4))
    (match,) = explored.found.matches
    assert match.inputs[0].inputs == (explored.inputs[0],)


@pytest.mark.parametrize(
    ("reference", "value"),
    [
        (lambda x, s: (x * s).exp(), 0.1),
        (lambda x, s: (x / s).exp(), 4.0),
        (lambda x, s: (x * (1 / s)).exp(), 0.3),
        (lambda x, s: (x - s).exp(), -2.5),
        (lambda x, s: x.exp() * s + x * (1 - s), 0.9),
        (lambda x, s: x.leaky_relu(s), 0.2),
        (lambda x, s: x.layer_norm(x.shape[-1:], eps=s), 1e-3),
    ],
)
def test_scalars_are_bound(reference, value):
    match = assert_whole(pattern(reference, MATRIX, 0.5), lambda x: reference(x, value), SQUARE)
    assert match.scalars == pytest.approx([value])


def test_scalars_that_are_equal_in_the_example_are_bound_apart():
    found = pattern(lambda s, x, t: (x * s).exp() + t, 1.0, MATRIX, 1.0)
    assert assert_whole(found, lambda x: (x * 2).exp() + 3, SQUARE).scalars == (2, 3)


def test_a_scalar_used_twice_must_agree():
    found = pattern(lambda x, s: (x * s).exp() + s, MATRIX, 1.0)
    assert matches(found, lambda x: (x * 2).exp() + 3, SQUARE) == []


def test_several_outputs():
    found = pattern(lambda x, r, w: (x.exp() + r, x.exp().sum(1) * w), MATRIX, MATRIX, operand(4))
    operands = SQUARE, SQUARE, operand(6)
    assert_whole(found, lambda x, r, w: (r + x.exp(), w * x.exp().sum(1)), *operands)
    assert matches(found, lambda x, r, w: r + x.exp(), *operands) == []


def test_no_input_may_depend_on_an_output():
    found = pattern(lambda a, b: (a.exp(), a.sin() * b), MATRIX, MATRIX)
    assert matches(found, lambda a: a.sin() * a.exp().cos(), SQUARE) == []


def test_every_occurrence_matches_and_interior_values_stay():
    explored = explore(SWIGLU, lambda a, b: [(a.silu() * b).silu() * a, a.silu()], MATRIX, MATRIX)
    inner, outer = sorted(explored.found.matches, key=lambda match: match.outputs[0].serial)
    assert outer.inputs == (inner.outputs[0], explored.inputs[0])
    assert explored.outputs[1] in inner.outputs[0].inputs


def test_a_backward_graph():
    def step(x, g):
        with zyxc.Tape() as tape:
            return tape.gradient((x.softmax(-1) * g).sum(), [x])

    backward = pattern(lambda y, g: (g - (y * g).sum(-1, keepdim=True)) * y, MATRIX, MATRIX)
    explored = explore(backward, step, operand(5, 7), operand(5, 7))
    (match,) = explored.found.matches
    assert list(match.outputs) == explored.outputs and match.inputs[1] is explored.inputs[1]


@pytest.mark.parametrize("causal", [False, True])
def test_the_gradient_of_attention_inside_a_layer(causal):
    def backward(q, k, v, g, scale):
        with zyxc.Tape() as tape:
            y = q.scaled_dot_product_attention(k, v, is_causal=True, scale=scale)
            return tape.gradient((y * g).sum(), [q, k, v])

    def step(w, *projected):
        with zyxc.Tape() as tape:
            q, k, v = (x.reshape(2, 5, 3, 4).transpose(1, 2) for x in projected)
            heads = q.scaled_dot_product_attention(k, v, is_causal=causal)
            y = heads.transpose(1, 2).reshape(2, 5, 12).linear(w)
            return tape.gradient((y * y).sum(), list(projected))

    found = pattern(backward, *[HEADS] * 4, 0.3)
    operands = operand(12, 12), *[operand(2, 5, 12)] * 3
    explored = Explored(on_tensors(step), *operands, patterns=[found])
    assert [match.scalars for match in explored.found.matches] == [(0.5,)] * causal
    assert explored.found.report.matching_stopped == "saturated"


def test_a_pattern_may_be_a_gradient_with_indices():
    def step(logits, labels):
        with zyxc.Tape() as tape:
            loss = logits.cross_entropy(labels)
            return [loss, *tape.gradient(loss, [logits])]

    found = pattern(step, MATRIX, operand(4, dtype=DType.I64))
    assert_whole(found, step, operand(9, 5), operand(9, dtype=DType.I64))


def test_a_match_does_not_sway_the_choice_of_forms():
    explored = explore(MATMUL, lambda a, b, c: a @ b @ c, SQUARE, SQUARE, operand(6, 2))
    assert explored.outputs[0].inputs[0] is explored.inputs[0]
    assert len(explored.found.matches) == 4


def test_matching_changes_no_rounding():
    explored = explore(SOFTMAX, lambda x: softmax_by_hand(x / 3), MATRIX).verify(exact=True)
    assert len(explored.found.matches) == 1 and explored.ops().count(Op.DIV) == 2


def test_a_reference_may_refuse_sizes():
    found = pattern(lambda x: x.reshape(-1, 8).exp().sum(1), MATRIX)
    assert_whole(found, lambda x: x.exp().sum(1), operand(3, 8))
    assert matches(found, lambda x: x.exp().sum(1), operand(3, 5)) == []


def test_a_pattern_can_be_disabled():
    assert matches(SOFTMAX, lambda x: x.softmax(-1), MATRIX, disable=["pattern"]) == []


def test_a_reference_must_return_something():
    with pytest.raises(ValueError, match=r"'empty' must compute one or more tensors"):
        pattern(lambda x: [], MATRIX, name="empty")


def test_a_reference_may_read_only_its_arguments():
    with pytest.raises(ValueError, match="has 1 of them, reads 2 tensors"):
        Pattern("closure", (MATRIX,), lambda _: SWIGLU.program)
