"""A/B comparisons and interleaved timing, on clocks that are formulas."""

import itertools
import math

import numpy as np
import pytest

from zyxc.tune.measure import timing


def drifting(*seconds):
    """Clocks on a machine that is a third faster after thirty readings."""
    readings = itertools.count()
    return [lambda repeats, own=own: own * 0.987 ** min(next(readings), 40) for own in seconds]


def test_drift_does_not_decide_a_comparison():
    assert timing.compare(*drifting(1.05e-4, 1e-4)).ratio > 1
    assert timing.compare(*drifting(0.9e-4, 1e-4)).ratio == pytest.approx(0.9, abs=0.02)
    clocks = [lambda n, own=own: np.array([own(n)]) for own in drifting(1e-4, 1.05e-4)]
    first, second = timing.interleaved(clocks, timing.Duration(0, math.inf))
    assert timing.Ratio.of(second[:, 0], first[:, 0]).median == pytest.approx(1.05, abs=0.02)


@pytest.mark.parametrize(("ratio", "least", "most"), [(1.0, 0, 12), (1.05, 0, 1), (0.85, 190, 200)])
def test_noise_is_seldom_taken_for_a_win(ratio, least, most):
    """Of 200 races of 16 rounds, with 5% of noise and a twentieth of the samples doubled."""
    random = np.random.default_rng(0)
    noise = random.lognormal(0, 0.05, (200, 2, 16)) * (1 + (random.random((200, 2, 16)) < 0.05))
    wins = sum(timing.Ratio.of(ratio * one, other).is_clear_win for one, other in noise)
    assert least <= wins <= most


def test_a_far_slower_challenger_gets_one_sample():
    assert len(timing.compare(*drifting(1e-3, 1e-4)).challenger) == 1
