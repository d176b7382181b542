"""Each primitive's `vmap` rule against a Python loop, and its `jvp` against finite differences."""

import itertools

import numpy as np
import pytest

from tests.graph.samples import DIFFERENTIABLE, NOT_DIFFERENTIABLE, THROUGH_RULES, evaluated, node
from zyxc.graph import build
from zyxc.graph.control import parameter_like
from zyxc.graph.dtypes import DType
from zyxc.graph.node import ancestors
from zyxc.graph.ops import LEAVES, Op
from zyxc.graph.transforms.adjoints import ADJOINTS
from zyxc.graph.transforms.batching import BATCHING_RULES, Batcher
from zyxc.graph.transforms.tangents import TANGENT_RULES, push_forward

STEP = 1e-6
SMOOTH = [*DIFFERENTIABLE, *THROUGH_RULES]
EVERY = [*SMOOTH, *NOT_DIFFERENTIABLE]
STRUCTURED = {Op.CONTROL, Op.RESULT}


def name(sample):
    return sample.op.name


def subsets(count):
    """Every choice of some operands, as a flag for each."""
    return list(itertools.product([False, True], repeat=count))[1:]


def members_like(array, size):
    members = [np.roll(array, shift) for shift in range(size)]
    return np.array(members, array.dtype).reshape(size, *array.shape)


@pytest.mark.parametrize("sample", EVERY, ids=name)
def test_vmap_matches_a_loop(sample):
    for size, flags in itertools.product([0, 1, 3], subsets(len(sample.arrays))):
        shared = list(map(node, sample.arrays))
        sources = [parameter_like(x) if flag else x for x, flag in zip(shared, flags, strict=True)]
        batches = {
            x: members_like(array, size)
            for x, array in itertools.compress(zip(sources, sample.arrays, strict=True), flags)
        }
        result = sample.function(*sources)
        assert result.op is sample.op
        batch = Batcher(size, {x: node(y) for x, y in batches.items()}).run(ancestors([result]))
        (found,) = evaluated(batch.full(result))
        assert found.shape == (size, *result.shape)
        for at in range(size):
            member = sample.function(
                *(node(batches[x][at]) if x in batches else x for x in sources)
            )
            np.testing.assert_allclose(found[at], evaluated(member)[0], rtol=1e-12, strict=True)


@pytest.mark.parametrize("sample", SMOOTH, ids=name)
def test_jvp_matches_finite_differences(sample):
    random = np.random.default_rng(0)
    for flags in subsets(len(sample.arrays)):
        sources = list(map(node, sample.arrays))
        seeds = {x: random.normal(size=x.shape) for x in itertools.compress(sources, flags)}
        result = sample.function(*sources)
        tangents = push_forward({x: node(y) for x, y in seeds.items()}, ancestors([result]))
        after, before = (
            sample.function(*(node(x.value + step * seeds.get(x, 0)) for x in sources))
            for step in (STEP, -STEP)
        )
        found, expected = evaluated(tangents[result], (after - before) / (2 * STEP))
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7, strict=True)


@pytest.mark.parametrize("sample", NOT_DIFFERENTIABLE, ids=name)
def test_no_tangent_passes_a_step_function(sample):
    sources = list(map(node, sample.arrays))
    result = sample.function(*sources)
    seeds = {x: x.like(1) for x in sources if x.dtype.is_float}
    assert result not in push_forward(seeds, ancestors([result]))


def test_a_cast_between_floats_casts_the_tangent():
    x = node([0.5, 3.0])
    narrow = build.cast(x, DType.F16)
    (found,) = evaluated(push_forward({x: node([2.0, -1.0])}, [narrow])[narrow])
    np.testing.assert_array_equal(found, np.float16([2, -1]), strict=True)


def test_every_primitive_has_a_tested_vmap_rule():
    assert set(BATCHING_RULES) | STRUCTURED == set(Op) - LEAVES
    assert {sample.op for sample in EVERY} == set(Op) - LEAVES - {Op.CONTROL}


def test_every_primitive_with_a_gradient_has_a_tested_jvp_rule():
    assert set(TANGENT_RULES) == {*ADJOINTS, Op.CUSTOM_GRADIENT, Op.CALL}
    # A CALL has a derivative only as a composite op, and a cast has its own test.
    assert {sample.op for sample in SMOOTH} == {*TANGENT_RULES, Op.RESULT} - {Op.CAST}
