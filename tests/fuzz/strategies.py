"""How Hypothesis draws cases."""

import platform

from hypothesis import strategies as st

from tests.fuzz.cases import Case
from tests.fuzz.catalogue import OPS
from zyxc.egraph import rule_names
from zyxc.plan.planner import disableable

_CHOICES = st.binary(min_size=24, max_size=24)
_FEWEST_STEPS, _MOST_STEPS, _MOST_STEPS_AT_TIMES = 3, 5, 16
_VECTOR_WIDTHS = {"x86_64": ("", "", "-mno-avx512f", "-mno-avx512f", "-mno-avx")}


def _weighted(weights):
    """The first is what shrinking prefers."""
    return st.sampled_from([option for option, weight in weights.items() for _ in range(weight)])


def cases(chance, devices, ops):
    """What takes long to change is the same for all: the subset of rules, and the target."""
    patterns = tuple(sorted(disableable() - rule_names()))
    share = chance.choice([0.1, 0.3, 0.7])
    subset = tuple(name for name in sorted(rule_names()) if chance.random() < share)
    flags = chance.choice(_VECTOR_WIDTHS.get(platform.machine(), [""])) if "c" in devices else ""
    step = st.tuples(_weighted({name: OPS[name].weight for name in ("nothing", *ops)}), _CHOICES)
    lengths = _weighted({_MOST_STEPS: 19, _MOST_STEPS_AT_TIMES: 1})
    return st.builds(
        Case,
        start=_CHOICES,
        plan=st.integers(0, 15),
        values=st.integers(0, 99),
        is_large=_weighted({False: 4, True: 1}),
        precision=_weighted({None: 23, "bf16": 1, "f16": 1}),
        disable=_weighted({(): 1, patterns: 2, patterns + subset: 2}),
        threads=st.just(chance.choice([2, 3, 3, 5]) if "c" in devices else 1),
        flags=st.just(flags),
        steps=lengths.flatmap(
            lambda most: st.lists(step, min_size=_FEWEST_STEPS, max_size=most).map(tuple)
        ),
    )
