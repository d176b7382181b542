"""Each primitive's gradient against finite differences."""

import numpy as np
import pytest

from tests.graph.samples import DIFFERENTIABLE, THROUGH_RULES, evaluated, node
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import ancestors
from zyxc.graph.ops import BITWISE, COMPARISONS, LEAVES, Op
from zyxc.graph.transforms.adjoints import ADJOINTS
from zyxc.graph.transforms.gradients import gradients, with_gradient

STEP = 1e-6
PIECEWISE_CONSTANT = {Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC}
# Routines get their gradients from the ops that call them.
WITHOUT_GRADIENT = {Op.BITCAST, Op.DETACH, Op.CALL} | PIECEWISE_CONSTANT
WITHOUT_GRADIENT |= LEAVES | BITWISE | COMPARISONS


def gradient_of(target, sources):
    found = gradients(target, sources, ancestors([target]))
    return [each or source.like(0) for each, source in zip(found, sources, strict=True)]


def scalar_loss(results):
    """Uneven and not linear, so that the next order reaches every adjoint's own gradient."""
    terms = []
    for result in results:
        weights = node(np.random.default_rng(result.size).uniform(0.5, 1.5, result.shape))
        bent = (result * weights * 0.5).apply(Op.SIN)
        terms.append(build.reduce(bent, Op.ADD, range(len(result.shape))))
    return sum(terms[1:], terms[0])


def loss_for_order(sample, order, sources):
    """The scalar whose gradient is a derivative of that order."""
    loss = scalar_loss([sample.function(*sources)])
    return loss if order == 1 else scalar_loss(gradient_of(loss, sources))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "sample", DIFFERENTIABLE + THROUGH_RULES, ids=lambda sample: sample.op.name
)
def test_gradients_match_finite_differences(sample, order):
    sources = list(map(node, sample.arrays))
    assert sample.function(*sources).op is sample.op
    loss = loss_for_order(sample, order, sources)
    for source, found in zip(sources, evaluated(*gradient_of(loss, sources)), strict=True):
        expected = np.empty(source.shape)
        for at in np.ndindex(source.shape):
            centre, losses = source.value[at], []
            for offset in (STEP, -STEP):
                source.value[at] = centre + offset
                losses += evaluated(loss)
            source.value[at] = centre
            expected[at] = (losses[0] - losses[1]) / (2 * STEP)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


def test_every_op_has_an_adjoint_or_a_reason_not_to():
    with_rules = {Op.CUSTOM_GRADIENT, Op.CONTROL, Op.RESULT}
    assert set(ADJOINTS) == set(Op) - WITHOUT_GRADIENT - with_rules


def test_every_adjoint_is_tested():
    # A cast rounds too coarsely for finite differences, and has the next test instead.
    assert {sample.op for sample in DIFFERENTIABLE} == set(ADJOINTS) - {Op.CAST}


def test_a_cast_passes_gradients_between_floats_only():
    x = node([0.5, 3.0])
    narrow = build.cast(x, DType.F16)
    (first,) = gradient_of(narrow * narrow * narrow, [x])
    (second,) = gradient_of(first, [x])
    (rounded,) = gradient_of(build.cast(build.cast(x, DType.I32), DType.F64), [x])
    assert first.dtype is DType.F64
    assert [a.tolist() for a in evaluated(first, second, rounded)] == [[0.75, 27], [3, 18], [0, 0]]


@pytest.mark.parametrize("op", sorted(PIECEWISE_CONSTANT, key=str))
def test_rounding_has_a_gradient_of_zero(op):
    x = node([0.3, -1.7])
    assert evaluated(*gradient_of(x.apply(op), [x]))[0].tolist() == [0, 0]


def test_a_custom_rule_replaces_the_parts_and_is_itself_differentiated():
    x = node([2.0])
    y = with_gradient(x * 5, [x], lambda g, y, x: [g * x * x])
    (first,) = gradient_of(y, [x])
    assert [a.item() for a in evaluated(y, first, *gradient_of(first, [x]))] == [10, 4, 4]


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_more_ties_than_a_half_type_can_count_still_share_a_gradient(dtype):
    x = node(np.ones(2**17), dtype.numpy)
    peak = build.reduce(x, Op.MAX, [0])
    (shares,) = evaluated(*gradient_of(peak, [x]))
    assert shares.astype(np.float64).sum() == 1


def test_the_angle_of_the_origin_has_a_gradient_of_zero():
    a, b = node([0.0]), node([0.0])
    assert [g.item() for g in evaluated(*gradient_of(a.apply(Op.ATAN2, b), [a, b]))] == [0, 0]
