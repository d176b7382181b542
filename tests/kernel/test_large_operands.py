"""The schedules that only large operands get: prefetching, slabs, and jammed taps."""

import dataclasses
import itertools

import pytest

from tests.kernel.checking import executable_of, faults_among, generator_for
from tests.kernel.cpus import backend_with
from tests.tune.kernels import fused_op_of, inputs
from zyxc.graph import build
from zyxc.tensor.functional.correlation import Correlation
from zyxc.tensor.functional.sliding import Slide


def faults(fused_op, changes, wanted):
    """Of the default schedule with each of `changes`, of which one must keep all of `wanted`."""
    backend = backend_with()
    generator = generator_for(fused_op, dataclasses.replace(backend.target, level2_bytes=1 << 12))
    template = generator.template
    schedules = list(filter(None, (template.canonicalize(template.default | x) for x in changes)))
    assert any(wanted.items() <= each.items() for each in schedules)
    kernels = [
        (each, fused_op, executable_of(backend, fused_op, generator.kernel(each)))
        for each in schedules
    ]
    backend.compile(code for _, _, executable in kernels for code in executable.codes)
    return faults_among(kernels, backend)


@pytest.mark.parametrize("depth", [64, 67, 203])
def test_prefetching_cuts_k_into_runs_and_loses_no_step(depth):
    a, b, c = inputs((29, depth), (depth, 53), (29, 53))
    fused_op = fused_op_of([a, b, c], [build.contract(a, "mk", b, "kn", "mn") * c])
    changes = [
        {"prefetch": 1, "rows": rows, "vectors": 1, "depth": block, "unroll": unroll, "divide": 0}
        for rows, block, unroll in [(1, 64, 4), (5, 64, 1), (7, 256, 4), (3, 128, 2)]
    ]
    assert faults(fused_op, changes, {"prefetch": 1}) == []


def test_a_depthwise_weight_gradient_in_slabs_and_with_jammed_taps():
    x, y = inputs((11, 37, 1, 21, 19), (11, 37, 1, 21, 19))
    slides = [Slide(size, size, 3, 1, 1, 1) for size in (21, 19)]
    gradient = Correlation(slides, "g").weight(x, y)
    channels_last = 0, 2, 3, 4, 1
    fused_op = fused_op_of([x, y], [gradient], (channels_last, channels_last, (1, 2, 3, 4, 0)))
    changes = [
        {"jam": jam, "split": split, "unroll": 1 + jam * (split % 2), "threads": 2}
        for jam, split in itertools.product((0, 1), (0, 1, 2))
    ]
    assert faults(fused_op, changes, {"jam": 1, "split": 2}) == []
