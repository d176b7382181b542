"""Duels and races, on clocks that are formulas."""

import itertools

import pytest

from zyxc.tune import timing


def drifting(*seconds):
    """Clocks on a machine that is a third faster after thirty readings."""
    readings = itertools.count()
    return [lambda repeats, own=own: own * 0.987 ** min(next(readings), 40) for own in seconds]


def test_drift_does_not_decide_a_duel_or_a_race():
    assert timing.duel(*drifting(1.05e-4, 1e-4)).ratio > 1
    assert timing.duel(*drifting(0.9e-4, 1e-4)).ratio == pytest.approx(0.9, abs=0.02)
    first, second = timing.race(drifting(1e-4, 1.05e-4))
    assert second / first == pytest.approx(1.05, abs=0.02)


def test_a_far_slower_challenger_gets_one_sample():
    assert len(timing.duel(*drifting(1e-3, 1e-4)).challenger) == 1
