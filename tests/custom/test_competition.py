"""Who wins. The gaps are a hundredfold, so that no noise can turn them."""

import re

import numpy as np
import pytest

import zyxc
from tests.custom.kernels import (
    DAWDLE,
    SWIGLU,
    elementwise,
    freeze,
    normal,
    register,
    swiglu,
    used,
    verdict,
)
from zyxc import DType, Tensor

pytestmark = pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")

BINS = 4096
BOTH_MEASURED = r"[\d.]+ .?s measured against [\d.]+ .?s measured for generated code"


@pytest.fixture(autouse=True)
def default_budget_on_one_thread(monkeypatch):
    monkeypatch.setenv("ZYXC_THREADS", "1")
    monkeypatch.delenv("ZYXC_TUNE")


def histogram(ids):
    bins = Tensor.arange(BINS, dtype=DType.I32)
    return (ids.unsqueeze(1) == bins.unsqueeze(0)).sum(0)


def counting(match, pace="quick", stride=1):
    return zyxc.Source(f"""
        void kernel(void **args, int thread, int threads) {{
            const int *ids = args[0];
            long long *counts = args[1];
            {DAWDLE * 4 * (pace != "quick")} /* {pace} */
            for (int bin = 0; bin < {BINS}; bin++) counts[bin] = 0;
            for (int i = 0; i < {match.inputs[0].shape[0]}; i += {stride})
                if (ids[i] >= 0 && ids[i] < {BINS}) counts[ids[i]]++;
        }}""")


def register_histogram(kernel=counting, **options):
    example = [Tensor.zeros(5, dtype=DType.I32)]
    return register("histogram", histogram, kernel, example=example, **options)


def ids(count=2048):
    return [Tensor(np.random.default_rng(0).integers(-5, BINS + 5, count, np.int32))]


def test_a_fast_kernel_wins_by_measurement_and_its_record_serves_without_tuning():
    with register_histogram():
        frozen = freeze(histogram, ids())
        neighbours = freeze(lambda x: histogram(x + 1) * 2, ids(), tune=0)
    assert used(frozen) == used(neighbours) == ["histogram"]
    assert re.fullmatch(rf"won at I32\[2048\]: {BOTH_MEASURED}", verdict(frozen, "histogram"))
    assert frozen.plan.kernels[0].measured
    assert "counts[ids[i]]++" in frozen.plan.kernels[0].source
    assert neighbours.plan.trials == 0


@pytest.mark.parametrize("tune", [None, 0.001])
def test_a_slow_kernel_loses_by_measurement_on_a_tiny_graph(tune):
    with register(kernel=elementwise(SWIGLU, f"{DAWDLE} /* {tune} */")):
        frozen = freeze(swiglu, normal((2, 3), (2, 3)), tune=tune)
    assert not used(frozen)
    assert re.fullmatch(rf"lost at F32\[2, 3\], F32\[2, 3\]: {BOTH_MEASURED}", verdict(frozen))


def test_the_space_is_searched_before_a_kernel_is_judged():
    with register_histogram(space={"pace": ["slow", ("also", "slow"), "quick", None]}):
        frozen = freeze(histogram, ids())
        again = freeze(histogram, ids())
    assert used(frozen) == ["histogram"]
    assert frozen.plan.kernels[0].schedule == again.plan.kernels[0].schedule == {"pace": "quick"}


def test_wrong_points_of_a_space_are_reported_and_the_right_one_is_found():
    space = {"stride": [2, 3, 4, 5, 6, 1]}
    with register_histogram(space=space), pytest.warns(zyxc.ZyxcWarning, match="stride=2 it gave"):
        frozen = freeze(histogram, ids(), tune=0.001)
    assert frozen.plan.kernels[0].schedule == {"stride": 1}


def test_force_uses_a_slow_kernel_with_any_budget():
    with register(kernel=elementwise(SWIGLU, DAWDLE), force=True):
        for tune in (0, None):
            frozen = freeze(lambda a, b: swiglu(a + 1, b).sum(), normal((3, 5), (3, 5)), tune=tune)
            assert used(frozen) == ["swiglu"]
            assert verdict(frozen).startswith("won by force")


def test_without_tuning_a_kernel_needs_an_estimate_and_is_still_checked():
    with register_histogram():
        untimed = freeze(histogram, ids(1000), tune=0)
    with register_histogram(estimate=lambda match: 1e-8):
        estimated = freeze(histogram, ids(1000), tune=0)
    assert (used(untimed), untimed.plan.trials) == ([], 0)
    assert "was not timed" in verdict(untimed, "histogram")
    assert (used(estimated), estimated.plan.trials) == (["histogram"], 1)


def test_a_hopeless_estimate_saves_the_trial():
    with register(kernel=lambda match: zyxc.Source("never compiled"), estimate=lambda match: 1.0):
        frozen = freeze(swiglu, normal((2, 3), (2, 3)))
    assert "lost" in verdict(frozen)
    assert "1.00 s modelled" in verdict(frozen)


def test_a_kernel_is_shown_against_generated_code_for_the_same_work():
    def generated_time(function):
        frozen = freeze(function, normal((64, 512), (64, 512)), tune=0)
        return re.search("against (.*) for generated code", verdict(frozen))[1]

    with register(estimate=lambda match: 1.0):
        alone = generated_time(swiglu)
        assert generated_time(lambda a, b: swiglu(a.tanh(), b).sin().cos().sum(1)) == alone
        assert generated_time(lambda a, b: swiglu(a, b)[:1]) == alone
