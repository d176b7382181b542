"""Records, the search and races."""

import copy
import itertools
import random
from dataclasses import replace

import pytest

from tests import clock
from tests.tune.kernels import COUNT, DAWDLE, DOUBLE, NEVER, Written, code_for, fused_op_of, inputs
from zyxc import DType, ZyxcError, settings
from zyxc.autotune_db import Device, Kernel, Store, Trial, Verdict
from zyxc.backends.c import binaries
from zyxc.backends.c.backend import CBackend
from zyxc.backends.executable import Executable, Routine
from zyxc.graph import build
from zyxc.graph.node import TensorType
from zyxc.tune.measure.timing import Duration
from zyxc.tune.records.history import History, point
from zyxc.tune.search.study import Study
from zyxc.tune.tunable import Generated, code_digest
from zyxc.tune.tuner import Tuner

SLOW = DOUBLE + DAWDLE.format(100_000)


def trial_of(kernel, schedule, seconds, device=None):
    subject = Kernel(kernel.key, kernel.family, kernel.sizes, "")
    verdict = Verdict.OK if seconds else Verdict.WRONG
    where = Device(device.fingerprint if device else "elsewhere", "c", "")
    code = code_digest(kernel, schedule, device) if device else ""
    return Trial(subject, where, schedule, "guess", verdict, "", seconds, code=code)


def save(folder, *trials):
    store = Store(folder)
    store.add(trials)
    store.close()


def test_looking_creates_nothing_and_needs_only_the_key(device, own_settings):
    class Opaque:
        key = "unknown"

    with Tuner(device, own_settings) as tuner:
        assert tuner.best(Opaque()) is None and tuner.rejection(Opaque()) is None
        tuner.measure([Written(DOUBLE)], deadline=0)
        assert tuner.trials == 0
    assert not own_settings.cache.exists()


def test_records_persist_and_belong_to_one_fingerprint(tuner, device):
    right, wrong = Written(DOUBLE + "/* kept */"), Written("/* kept */")
    tuner.measure([right, wrong, right], NEVER)
    assert tuner.trials == 2
    with Tuner(device, settings.current()) as later:
        later.measure([right, wrong], NEVER)
        assert later.trials == 0
        assert later.best(right) == tuner.best(right)
        assert later.rejection(wrong) == tuner.rejection(wrong)
    other = copy.copy(device)
    other.fingerprint = "another chip"
    with Tuner(other, settings.current()) as elsewhere:
        assert elsewhere.best(right) is None and elsewhere.rejection(wrong) is None


def test_stored_schedules_are_checked_before_use(device, own_settings):
    kernel = Written(DOUBLE, DOUBLE, DOUBLE)
    records = [({"body": "0); evil("}, 1e-9), ({"body": 9}, 1e-9), ({"body": 1}, 1e-3)]
    records += [({"body": 2}, 1e-6), ({"body": 2}, None)]
    save(own_settings.cache, *(trial_of(kernel, *each, device) for each in records))
    with Tuner(device, own_settings) as tuner:
        assert tuner.best(kernel) == ({"body": 1}, 1e-3)


def test_a_record_holds_only_for_the_code_that_was_checked(device, own_settings):
    kernel = Written(DOUBLE, DOUBLE + ";", "/* wrong */")
    records = [({"body": 0}, 2.0), ({"body": 1}, 1.0), ({"body": 2}, None)]
    save(own_settings.cache, *(trial_of(kernel, *each, device) for each in records))
    kernel.codes[1:] = code_for("/* wrong by now */"), code_for(DOUBLE + "/* mended */")
    with Tuner(device, own_settings) as tuner:
        assert tuner.best(kernel) == ({"body": 0}, 2.0)
        assert not tuner.is_rejected(kernel, {"body": 2})
        tuner.search([(kernel, 1)], NEVER, stop_early=False)
        assert tuner.trials == 2
    with Tuner(device, own_settings) as tuner:
        assert tuner.is_rejected(kernel, {"body": 1}) and tuner.history(kernel).has({"body": 2})


def test_a_slower_schedule_is_tried_again_when_its_code_changes(device, own_settings):
    kernel = Written(SLOW, SLOW + SLOW)
    save(own_settings.cache, *(trial_of(kernel, {"body": at}, 1 + at, device) for at in (0, 1)))
    kernel.codes[1] = code_for(DOUBLE)
    with Tuner(device, own_settings) as tuner:
        tuner.search([(kernel, 1)], NEVER, stop_early=False)
        assert tuner.trials == 1 and tuner.best(kernel).schedule == {"body": 1}


def test_after_a_header_changes_the_fastest_schedule_is_tried_first(own_settings, monkeypatch):
    kernel, before = Written(DOUBLE, DOUBLE + ";", DOUBLE + ";;"), CBackend(own_settings)
    times = [3e-12, 2e-12, 1e-12]
    save(own_settings.cache, *(trial_of(kernel, {"body": n}, times[n], before) for n in range(3)))
    monkeypatch.setattr(binaries, "PRELUDE", binaries.PRELUDE + "/* changed */")
    with Tuner(CBackend(own_settings), own_settings) as tuner:
        assert tuner.best(kernel) is None
        tuner.measure([kernel], NEVER)
        schedule, seconds = tuner.best(kernel)
        assert tuner.trials == 1 and schedule == {"body": 2} and seconds > max(times)


@pytest.mark.parametrize(("has_changed", "most"), [(False, 1), (True, 30)])
def test_looking_up_a_long_search_generates_little_code(has_changed, most):
    def code_of(schedule):
        generated.append(schedule)
        return "changed" * has_changed

    kernel, generated, history = Written(), [], History(code_of)
    times = random.Random(0).sample(range(1, 1001), 1000)
    trials = (trial_of(kernel, {"body": at}, seconds) for at, seconds in enumerate(times))
    history.note(*(replace(trial, finished=at) for at, trial in enumerate(trials)))
    assert len(generated) <= most and len(history.stale) == 1000 * has_changed
    assert history.best == (None if has_changed else ({"body": times.index(1)}, 1))


def test_the_search_finds_the_far_better_schedule_and_ends(tuner):
    kernel = Written(SLOW, "/* quick, but wrong */", DOUBLE, SLOW + SLOW)
    assert not tuner.search([(kernel, 1)], NEVER, stop_early=False)
    assert tuner.best(kernel).schedule == {"body": 2}
    assert tuner.is_rejected(kernel, {"body": 1}) and tuner.rejection(kernel) is None
    assert tuner.trials == 4


def test_stopping_early_leaves_out_small_shares_and_stalled_kernels(device, own_settings):
    small, stalled = Written(DOUBLE, SLOW), Written(*[DOUBLE] * 40)
    records = [trial_of(stalled, {"body": at}, 1 + at, device) for at in range(30)]
    save(own_settings.cache, trial_of(small, {"body": 0}, 1e-3, device), *records)
    with Tuner(device, own_settings) as tuner:
        assert not tuner.search([(small, 1), (stalled, 1)], NEVER, stop_early=True)
        assert tuner.trials == 0
        assert tuner.search([(small, 1000), (stalled, 1)], 0, stop_early=True)
        assert tuner.search([(small, 1), (stalled, 1)], 0, stop_early=False)


def test_the_nearest_relative_seeds_the_search(device, own_settings):
    kernel = Written(SLOW, DOUBLE, DOUBLE + ";", DOUBLE + ";;")
    near, far = (Written(DOUBLE, sizes=(size,)) for size in (2 * COUNT, 1))
    save(own_settings.cache, trial_of(far, {"body": 1}, 1), trial_of(near, {"body": 70}, 1))
    with Tuner(device, own_settings) as tuner:
        tuner.search([(kernel, 1)], NEVER, stop_early=False)
    store = Store(own_settings.cache)
    tried = [(t.origin, t.schedule["body"]) for t in store.trials(kernel.key, device.fingerprint)]
    store.close()
    tried = [each for each in tried if each[0] != "retiming"]
    assert tried == [("guess", 0), ("seed", 3), ("seed", 1), ("sweep", 2)]


def test_schedules_with_the_same_code_get_one_trial_even_after_resuming(device, own_settings):
    kernel = Written(SLOW, DOUBLE, SLOW, DOUBLE, DOUBLE)
    for expected in (2, 0):
        with Tuner(device, own_settings) as tuner:
            tuner.search([(kernel, 1)], NEVER, stop_early=False)
            assert tuner.trials == expected


def test_a_contraction_is_searched_in_slices(tuner, device):
    a, b = inputs((13, 70), (70, 21))
    kernel = Generated.of(fused_op_of([a, b], [build.contract(a, "mk", b, "kn", "mn")]), device)
    while tuner.trials < 8:
        assert tuner.search([(kernel, 1)], clock.now + 0.2, stop_early=False)
    with Tuner(device, settings.current()) as later:
        assert later.best(kernel) == tuner.best(kernel)
    store = Store(settings.current().cache)
    assert {t.verdict for t in store.trials(kernel.key, device.fingerprint)} == {Verdict.OK}
    store.close()


class Bowl(Written):
    """A space too large to list, whose times are a formula. Odd values of `a` are not legal."""

    def __init__(self):
        super().__init__()
        self.space = dict.fromkeys("abcd", tuple(range(8)))
        self.default_schedules = [dict.fromkeys("abcd", 0)]

    def canonicalize(self, schedule):
        return None if schedule["a"] % 2 else dict(schedule)

    def estimate(self, schedule):
        return 100 if schedule["b"] == 7 else 1


def test_a_study_descends_without_repeats_illegal_or_hopeless_points():
    kernel, history, proposals = Bowl(), History(), []
    study = Study(kernel, history, [])
    for proposal in itertools.islice(iter(study.propose, None), 60):
        proposals.append(proposal)
        seconds = 1 + sum((value - 4) ** 2 for value in proposal.schedule.values())
        history.note(trial_of(kernel, proposal.schedule, seconds))
    assert len({point(each.schedule) for each in proposals}) == 60
    assert all(each.schedule["a"] % 2 == 0 and each.schedule["b"] != 7 for each in proposals)
    assert {"guess", "neighbour", "optuna"} <= {each.origin for each in proposals}
    assert history.best.seconds <= 2


def test_a_failing_generator_rejects_one_schedule_but_a_zyxc_error_is_raised(tuner):
    class Failing(Written):
        def routine(self, schedule):
            if schedule["body"] == 0:
                raise self.error
            return super().routine(schedule)

    kernel = Failing("/* fails */", DOUBLE, default_schedules=2)
    kernel.error = ZyxcError("the callback failed")
    with pytest.raises(ZyxcError, match="the callback failed"):
        tuner.measure([kernel], NEVER)
    kernel.error = AssertionError()
    tuner.measure([kernel], NEVER)
    assert tuner.is_rejected(kernel, {"body": 0}) and tuner.best(kernel).schedule == {"body": 1}


def test_a_race_orders_plans_and_survives_a_crash(tuner):
    types = [TensorType((COUNT,), DType.F32)]
    plans = [
        Executable.of_routine(Routine((code_for(body),)), types, types)
        for body in (SLOW, "abort();", DOUBLE)
    ]
    slow, crashed, quick = tuner.race(plans, Duration(0.05, 0.2))
    assert crashed is None and 0 < min(quick) < min(slow)
