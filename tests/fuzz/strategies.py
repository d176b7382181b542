"""How Hypothesis draws cases."""

import collections
import functools
import platform

from hypothesis import strategies as st

from tests.fuzz.cases import Case
from tests.fuzz.catalogue import OPS
from zyxc.egraph import rule_names
from zyxc.plan.fusion.rules import FUSION_RULES
from zyxc.plan.patterns import registry
from zyxc.rewrites.rules import tiling

_CHOICES = st.binary(min_size=24, max_size=24)
_MORE_CHOICES = st.binary(min_size=64, max_size=64)  # for an op that has bodies
_FEWEST_STEPS, _MOST_STEPS, _MOST_STEPS_AT_TIMES = 3, 5, 16
_MOST_STEPS_OF_A_BODY, _MOST_DEPTH = 4, 2
SIZES = {"mixed": {False: 3, True: 1}, "fixed": {False: 1}, "varying": {True: 1}}
_VECTOR_WIDTHS = {"x86_64": ("", "", "-mno-avx512f", "-mno-avx512f", "-mno-avx")}


def _weighted(weights):
    """The first is what shrinking prefers."""
    return st.sampled_from([option for option, weight in weights.items() for _ in range(weight)])


def _step(ops, favored, depth=0):
    names = [name for name in ("nothing", *ops) if depth < _MOST_DEPTH or not OPS[name].bodies]

    @functools.cache
    def named(name):
        if not (count := OPS[name].bodies):
            return st.tuples(st.just(name), _CHOICES)
        body = st.lists(_step(ops, (), depth + 1), min_size=1, max_size=_MOST_STEPS_OF_A_BODY)
        return st.tuples(st.just(name), _MORE_CHOICES, *[body.map(tuple)] * count)

    weights = {name: OPS[name].weight for name in names}
    more = {name: sum(weights.values()) // (2 * len(favored)) + 1 for name in favored}
    return _weighted(collections.Counter(weights) + collections.Counter(more)).flatmap(named)


def _with_outlining(case):
    """Cuts keep ops from fusing, so a program with no `repeat` seldom has them forced."""
    has_repeat = any(name == "repeat" for name, *_ in case.steps)
    sizes = {0: 1 if has_repeat else 40, 1: 4, 2: 3, 4: 1}
    return _weighted(sizes).map(lambda size: case._replace(smallest_block=size))


def _with_bounds(sizes, case):
    varying = st.binary(min_size=12, max_size=12)
    bounds = _weighted(SIZES[sizes]).flatmap(lambda varies: varying if varies else st.just(b""))
    return bounds.map(lambda bounds: case._replace(bounds=bounds))


def cases(chance, devices, ops, math, favored=(), sizes="mixed"):
    """What takes long to change is the same for all: the subset of rules, and the target."""
    patterns = tuple(sorted(entry.name for entry in registry.active_patterns()))
    rules = sorted(rule_names().union(FUSION_RULES, [tiling.NAME]))
    share = chance.choice([0.1, 0.3, 0.7])
    subset = tuple(name for name in rules if chance.random() < share)
    flags = chance.choice(_VECTOR_WIDTHS.get(platform.machine(), [""])) if "c" in devices else ""
    step = _step(ops, favored)
    lengths = _weighted({_MOST_STEPS: 19, _MOST_STEPS_AT_TIMES: 1})
    return (
        st.builds(
            Case,
            start=_CHOICES,
            plan=st.integers(0, 15),
            values=st.integers(0, 99),
            is_large=_weighted({False: 4, True: 1}),
            precision=_weighted({None: 23, "bf16": 1, "f16": 1}),
            math=st.just(math),
            disable=_weighted({(): 1, patterns: 2, patterns + subset: 2}),
            tile_rows=_weighted({0: 2, 1: 1, 2: 3, 4: 1, 16: 1}),
            memory=_weighted(
                {None: 12, 0.9: 1, 0.5: 1, 0.0: 1} if len(devices) == 1 else {None: 1}
            ),
            threads=st.just(chance.choice([2, 3, 3, 5]) if "c" in devices else 1),
            flags=st.just(flags),
            steps=lengths.flatmap(
                lambda most: st.lists(step, min_size=_FEWEST_STEPS, max_size=most).map(tuple)
            ),
        )
        .flatmap(_with_outlining)
        .flatmap(functools.partial(_with_bounds, sizes))
    )
