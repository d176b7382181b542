"""Trials inside a plan, on kernels whose times differ far beyond any noise."""

import contextlib
import dataclasses

import numpy as np
import pytest

from tests.tune.kernels import COUNT, DAWDLE, DOUBLE, NEVER, Written
from zyxc import DType
from zyxc.autotune_db import Store, Verdict
from zyxc.backends.executable import Executable, Place, Step
from zyxc.graph.node import TensorType
from zyxc.tune.measure import worker_races
from zyxc.tune.measure.contention import Load
from zyxc.tune.measure.in_plan import Entry
from zyxc.tune.measure.trials import TrialRunner
from zyxc.tune.measure.worker import Worker
from zyxc.tune.search.study import Proposal
from zyxc.tune.tuner import Tuner

SLOW = DOUBLE + DAWDLE.format(100_000)
VECTOR = TensorType((COUNT,), DType.F32)
PLACES = Place("input", 0, VECTOR), Place("output", 0, VECTOR)


def host_of(tuner, *kernels):
    def host(changes):
        best = {x: tuner.best(x).schedule if tuner.best(x) else {"body": 0} for x in kernels}
        schedules = best | dict(changes)
        steps = tuple(Step(each.codes[schedules[each]["body"]], (0, 1)) for each in kernels)
        return Entry(
            Executable(PLACES, (), steps, 0), kernels, dict.fromkeys(kernels, 1), schedules
        )

    tuner.profile(host({}))
    return host


def search(tuner, kernels, host):
    while tuner.search([(each, 1) for each in kernels], NEVER, stop_early=False, host=host):
        pass


@pytest.fixture
def races(monkeypatch):
    """How many plans each race had."""
    found, call = [], Worker.call

    def counting(worker, function, *arguments):
        if function is worker_races.race:
            found.append(len(arguments[1]))
        return call(worker, function, *arguments)

    monkeypatch.setattr(Worker, "call", counting)
    return found


def test_the_untuned_plan_is_timed_before_anything_is_on_record(tuner):
    slow, quick = Written(SLOW), Written(DOUBLE)
    host_of(tuner, slow, quick)
    assert tuner.is_in_plan and tuner.trials == 0 and tuner.best(slow) is None
    assert tuner.observed(slow).seconds > 10 * tuner.observed(quick).seconds > 0


def test_one_race_judges_challengers_for_every_kernel(tuner, races):
    kernels = [Written(f"{SLOW}/* {n} */", DOUBLE, SLOW + SLOW, "/* wrong */") for n in range(3)]
    search(tuner, kernels, host_of(tuner, *kernels))
    for kernel in kernels:
        assert tuner.best(kernel).schedule == {"body": 1} and tuner.is_rejected(kernel, {"body": 3})
    assert tuner.trials == 12 and races[0] == 1 and len(races) <= 3


def test_a_kernel_is_timed_with_what_its_neighbour_leaves_behind(tuner):
    """Body 1 is the quicker one only after the first kernel has left its mark in the output."""
    marking = Written(DOUBLE + "out[0] = 77;")
    cold = f"if (out[0] != 77) {{ {SLOW * 4} }} {DOUBLE}"
    kernel = Written(SLOW, cold)
    search(tuner, [kernel], host_of(tuner, marking, kernel))
    assert tuner.best(kernel).schedule == {"body": 1}


def test_changes_that_help_a_neighbour_win_together(tuner):
    """Body 1 is the slower one, but spares the next kernel far more."""
    flag = 'setenv("SPARED", "{}", 1);'
    first = Written(*(flag.format(n) + DOUBLE + DAWDLE.format(200_000 * (1 + n)) for n in (0, 1)))
    second = Written(f"if (*getenv(\"SPARED\") == '0') {{ {DAWDLE.format(2_000_000)} }}")
    host = host_of(tuner, first, second)
    tuner.try_together([Proposal(first, {"body": 1}, "strategy")], host, NEVER)
    assert tuner.best(first).schedule == {"body": 1}


def test_a_plan_that_crashes_leaves_trials_of_single_kernels(tuner):
    crashing, kernel = Written("abort();", DOUBLE, default_schedules=2), Written(SLOW, DOUBLE)
    search(tuner, [crashing, kernel], host_of(tuner, crashing, kernel))
    assert not tuner.is_in_plan
    assert tuner.best(crashing).schedule == tuner.best(kernel).schedule == {"body": 1}


def test_on_a_busy_machine_only_rejections_are_stored(device, own_settings, monkeypatch):
    monkeypatch.setattr(Load, "is_contended", lambda *_: True)
    right, wrong = Written(DOUBLE), Written("/* wrong */")
    with Tuner(device, dataclasses.replace(own_settings, busy="discard")) as tuner:
        host_of(tuner, right)
        assert tuner.is_contended and not tuner.is_in_plan
        tuner.measure([right, wrong], NEVER)
        assert tuner.best(right) and tuner.has_provisional_times
    with contextlib.closing(Store(own_settings.cache)) as store:
        assert [trial.verdict for trial in store.everything()] == [Verdict.WRONG]


def test_times_are_scaled_to_the_speed_of_the_first_race(tuner, monkeypatch):
    """The machine then runs at a third of its speed, and the new kernel takes twice as long."""
    old, new = Written(DOUBLE), Written(DOUBLE + ";")
    seconds = {old.codes[0]: 1.0, new.codes[0]: 2.0}
    slowness = iter([1, 3])

    def race(self, executables, *_, **__):
        factor = next(slowness)
        return [factor * np.array([[seconds[x.action] for x in e.steps]] * 5) for e in executables]

    monkeypatch.setattr(TrialRunner, "race", race)
    host_of(tuner, old)
    plan = Executable(PLACES, (), (Step(new.codes[0], (0, 1)),), 0)
    tuner.measure([new], NEVER, lambda _: Entry(plan, [new], {new: 1}, {new: {"body": 0}}))
    assert tuner.best(new).seconds == pytest.approx(2.0)


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        pytest.param([Load(20, 0.5)], False, id="housekeeping"),
        pytest.param([Load(150, 0.5)], True, id="a shared core"),
        pytest.param([Load(150, 0.5, 0.97)], False, id="brief interruptions"),
        pytest.param([Load(2, 0.005)], False, id="too short to tell"),
        pytest.param([Load(2, 0.005)] * 20, True, id="many short ones"),
        pytest.param([Load(150, 0.5), Load(20, 0.5)], False, id="quiet again"),
    ],
)
def test_preemptions_show_a_busy_machine(loads, expected):
    total = Load()
    for load in loads:
        total = total.followed_by(load)
    assert total.is_contended(threads=2) is expected
