"""A random reference matches itself, and a variation of it only where the values agree."""

import random

import numpy as np
import pytest

from tests.egraph.harness import Explored, computed, on_tensors, operand, pattern
from zyxc import Tensor
from zyxc.egraph.match.patterns import instantiate, traced
from zyxc.graph.dtypes import DType

# Axes are equally long, so that nothing but the proof can tell them apart.
SQUARE = operand(4, 4, dtype=DType.F64)
# Each step has variations that the search for candidates cannot tell apart.
STEPS = [
    [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a + b.T],
    [lambda a, b: a * b, lambda a, b: b * a * 2, lambda a, b: a * b[0], lambda a, b: a * b[:, :1]],
    [lambda a, b: a / (b * b + 1), lambda a, b: a / (b * b.T + 9)],
    [lambda a, b: a @ b, lambda a, b: b @ a, lambda a, b: (a.T @ b).T],
    [lambda a, b: a.tanh(), lambda a, b: (-a).tanh(), lambda a, b: a.sigmoid()],
    [lambda a, b: a * b.sum(1, True), lambda a, b: a * b.sum(1), lambda a, b: a * b.mean(0)],
    [lambda a, b: a - b.amax(1, True), lambda a, b: a - b.amax(0), lambda a, b: a - b.amax()],
    [lambda a, b: a.roll(1, 0), lambda a, b: a.roll(2, 0), lambda a, b: a.roll(1, 1)],
    [lambda a, b: Tensor.cat([a[:2], b[2:]]), lambda a, b: Tensor.cat([a[2:], b[::2]])],
    [lambda a, b: a[1:].pad((0, 0, 1, 0)), lambda a, b: a[1:].pad((0, 0, 0, 1))],
    [lambda a, b: a.cumsum(0), lambda a, b: a.cumsum(1), lambda a, b: a.T.cumsum(0).T],
    [lambda a, b: a.tril(), lambda a, b: a.triu(), lambda a, b: a.triu(1), lambda a, b: a.T.tril()],
    [lambda a, b: Tensor.where(a > 0, a, b), lambda a, b: Tensor.where(~(a > 0), a, b)],
    [lambda a, b: a.gather(0, (b > 0).long()), lambda a, b: a.gather(1, (b > 0).long())],
    [lambda a, b: a + b.view(2, 8).T.reshape(4, 4), lambda a, b: a + b.view(8, 2).T.reshape(4, 4)],
]


def function_of(steps):
    def function(a, b):
        values = [a, b, a * b.cos()]
        for step, other in steps:
            values.append(step(values[-1], values[other]))
        return values[-1]

    return function


@pytest.mark.parametrize("seed", range(30))
def test_random_reference(seed):
    draw = random.Random(seed)
    kinds = [(draw.choice(STEPS), draw.randrange(3 + at)) for at in range(draw.randint(1, 4))]
    steps = [(draw.choice(kind), other) for kind, other in kinds]
    found = pattern(function_of(steps), SQUARE, SQUARE)
    at = draw.randrange(len(steps))
    arrays = list(np.random.default_rng(seed).normal(size=(2, 4, 4)))
    for step in kinds[at][0]:
        varied = function_of([*steps[:at], (step, steps[at][1]), *steps[at + 1 :]])
        explored = Explored(on_tensors(varied), SQUARE, SQUARE, patterns=[found], math="strict")
        assert explored.found.matches or step is not steps[at][0]
        for match in explored.found.matches:
            (result,) = instantiate(traced(found, match.operands, ()), match.arguments)
            values = computed([result, *match.outputs], arrays)
            expected = values[match.outputs[0]].ravel()
            np.testing.assert_allclose(values[result].ravel(), expected, rtol=1e-9, atol=1e-9)
