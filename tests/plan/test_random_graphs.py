"""Whole random steps give the same on generated C as on the reference backend."""

import random

import numpy as np
import pytest

from tests.kernel.pieces import random_schedule
from tests.plan.random_graphs import compare
from zyxc.tune.tunable import Generated


def choose_at_random(monkeypatch):
    """Any candidate may then win, under any schedule."""

    def guesses(kernel):
        return [random_schedule(kernel.generator.template, random.Random(kernel.key))]

    def estimate(kernel, schedule):
        return 1e-5 * random.Random(kernel.key).lognormvariate(0, 1.5)

    monkeypatch.setattr(Generated, "guesses", property(guesses))
    monkeypatch.setattr(Generated, "estimate", estimate)


@pytest.mark.parametrize("seed", range(6))
def test_the_modelled_plan(seed):
    compare(seed, np.float64 if seed % 2 else np.float32, length=9)


@pytest.mark.parametrize("seed", range(6, 12))
def test_any_plan(seed, monkeypatch, empty_cache):
    choose_at_random(monkeypatch)
    compare(seed, np.float64 if seed % 2 else np.float32, length=9)
