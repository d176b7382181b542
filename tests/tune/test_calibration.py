"""Fitting the cost model to records."""

import contextlib
import itertools

import pytest

from tests.tune.kernels import fused_op_of, inputs
from zyxc.autotune_db import Device, Kernel, Store, Trial, Verdict
from zyxc.autotune_db.records import Residual
from zyxc.graph import build
from zyxc.tune.records.calibration import Calibration
from zyxc.tune.tunable import Generated
from zyxc.tune.tuner import Tuner


def residuals(kernels, family="f", slowness=1.0):
    """`a=1` is a quarter slower than modelled, and the machine's speed differs for each kernel."""
    for number, a, b in itertools.product(range(kernels), (0, 1), (0, 1)):
        seconds = slowness * (1 + number % 3) * (1.25 if a else 1)
        yield Residual(f"{family}{number}", family, {"a": a, "b": b}, seconds, 1.0)


def test_it_learns_what_a_parameter_costs_whatever_the_drift():
    factor = Calibration(residuals(50)).factor
    plain = factor("f", {"a": 0, "b": 0})
    assert factor("f", {"a": 1, "b": 0}) / plain == pytest.approx(1.25, abs=0.02)
    assert factor("f", {"a": 0, "b": 1}) / plain == pytest.approx(1)
    assert factor("another family", {"a": 1}) == 1


def test_it_learns_how_families_compare():
    factor = Calibration([*residuals(60), *residuals(60, "slow", 2.0)]).factor
    assert factor("slow", {"a": 0}) / factor("f", {"a": 0}) == pytest.approx(2, rel=0.1)


def test_a_few_trials_change_nothing():
    assert Calibration(residuals(3)).factor("f", {"a": 1, "b": 0}) == 1


def test_records_of_other_kernels_change_an_untuned_schedule(device, own_settings):
    a, b = inputs((96, 80), (80, 192))
    kernel = Generated.of(fused_op_of([a, b], [build.contract(a, "mk", b, "kn", "mn")]), device)
    first, second, *_ = kernel.default_schedules
    where = Device(device.fingerprint, "c", "")
    with contextlib.closing(Store(own_settings.cache)) as store:
        store.add(
            Trial(subject, where, schedule, "guess", Verdict.OK, seconds=seconds, estimate=1.0)
            for subject in (Kernel(f"other {n}", kernel.family, (1,), "") for n in range(50))
            for schedule, seconds in ((first, 2.0), (second, 1.0))
        )
    with Tuner(device, own_settings) as tuner:
        assert tuner.best(kernel) is None and tuner.first_schedules(kernel)[0] != first
