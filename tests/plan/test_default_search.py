"""What a user gets who sets no budget. The rest of the suite mostly runs with ZYXC_TUNE=0."""

import contextlib
from unittest import mock

import pytest

from tests.plan.steps import arrays, frozen
from zyxc import settings
from zyxc.autotune_db import Search, Store, Trial, Verdict
from zyxc.plan import planner

PROGRAMS = {
    "layer": (lambda x, w, b: (x @ w + b).relu(), (33, 47), (47, 21), (21,)),
    "convolution": (lambda x, w: x.conv2d(w).tanh(), (2, 3, 9, 9), (5, 3, 3, 3)),
    "softmax": (lambda x, y: (x * y).softmax(1), (37, 129), (129,)),
    "statistics": (lambda x: (x.mean(0), x.var(1)), (65, 51)),
}

pytestmark = pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")


def records():
    with contextlib.closing(Store(settings.current().cache)) as store:
        return store.everything()


def bits_of(step, shapes):
    return [output.numpy().tobytes() for output in step.replay(arrays(*shapes))]


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_plan_is_right_measured_recorded_and_reused(name, empty_cache, monkeypatch):
    monkeypatch.delenv("ZYXC_TUNE")
    function, *shapes = PROGRAMS[name]
    first = frozen(function, *shapes)
    assert first.plan.measured and all(kernel.measured for kernel in first.plan.kernels)

    written = records()
    trials = [each for each in written if isinstance(each, Trial) and each.origin != "retiming"]
    assert len(trials) == first.plan.trials > 0
    assert {trial.verdict for trial in trials} == {Verdict.OK}
    assert all(kernel.schedule in [t.schedule for t in trials] for kernel in first.plan.kernels)
    assert sum(isinstance(each, Search) for each in written) == 1

    with mock.patch.object(planner, "search", side_effect=AssertionError("it planned again")):
        stored = frozen(function, *shapes)
    assert stored.plan.kernels == first.plan.kernels and stored.plan.trials == 0
    assert bits_of(stored, shapes) == bits_of(first, shapes)
    assert records() == written


def test_a_plan_that_was_not_tuned_is_searched_but_a_tuned_one_is_kept(empty_cache, monkeypatch):
    monkeypatch.delenv("ZYXC_TUNE")
    function, *shapes = PROGRAMS["statistics"]
    assert not frozen(function, *shapes, tune=0).plan.measured
    searched = frozen(function, *shapes).plan
    assert searched.measured and searched.trials > 0
    assert frozen(function, *shapes, tune=0).plan.kernels == searched.kernels
