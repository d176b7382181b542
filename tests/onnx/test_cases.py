"""ONNX's node cases: all on the reference backend, and a seeded fifth compiled."""

import collections
import random

import pytest

from tests.onnx import cases

pytestmark = pytest.mark.xdist_group("onnx-cases")  # Making the cases takes seconds.


def test_no_case_is_wrong_and_few_are_refused():
    by_outcome = collections.defaultdict(dict)
    for name in cases.all_cases():
        outcome, why = cases.outcome_of(name)
        by_outcome[outcome][name] = why
    assert by_outcome[cases.WRONG] == by_outcome[cases.CRASHED] == {}
    assert len(by_outcome[cases.PASSED]) >= 1991


@pytest.mark.parametrize("backend", ["c"], indirect=True)
def test_a_seeded_fifth_passes_compiled(backend):
    names = random.Random(0).sample(sorted(cases.all_cases()), len(cases.all_cases()) // 5)
    outcomes = {name: cases.outcome_of(name) for name in names}
    assert {n: o for n, o in outcomes.items() if o[0] in (cases.WRONG, cases.CRASHED)} == {}
    assert sum(outcome == cases.PASSED for outcome, _ in outcomes.values()) >= 0.85 * len(names)
