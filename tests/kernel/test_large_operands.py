"""The schedules that large operands get: prefetching, a transposed result, slabs, jammed taps."""

import dataclasses
import itertools

import pytest

from tests.kernel.checking import executable_of, faults_among, generator_for
from tests.kernel.cpus import backend_with
from tests.tune.kernels import fused_op_of, inputs
from zyxc import DType
from zyxc.graph import build
from zyxc.graph.ops import Op
from zyxc.kernel.ir.loops import Prefetch, walk
from zyxc.tensor.functional.correlation import Correlation
from zyxc.tensor.functional.sliding import Slide


def small_caches(backend):
    return dataclasses.replace(backend.target, level2_bytes=1 << 12)


def faults(fused_op, changes, wanted):
    """Of the default schedule with each of `changes`, of which one must keep all of `wanted`."""
    backend = backend_with()
    generator = generator_for(fused_op, small_caches(backend))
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


TRANSPOSED = [
    {"column": 1, "rows": rows, "vectors": 1, "depth": depth, "stage": stage, "divide": divide}
    for rows, depth, stage, divide in [(6, 64, 0, 0), (5, 256, 0, 1), (4, 256, 1, 0), (7, 64, 1, 2)]
]


@pytest.mark.parametrize("weights", ["nk", "kn"])
@pytest.mark.parametrize(("tokens", "features"), [(3, 9), (37, 211), (64, 96)])
def test_a_transposed_result_has_its_epilogue_run_along_rows(tokens, features, weights):
    shape = (features, 131) if weights == "nk" else (131, features)
    x, w, residual = inputs((tokens, 131), shape, (tokens, features))
    product = build.contract(x, "mk", w, weights, "mn")
    fused_op = fused_op_of([x, w, residual], [product.apply(Op.TANH) + residual, product])
    assert faults(fused_op, TRANSPOSED, {"column": 1}) == []


def test_prefetching_gathered_rows_looks_up_no_index_beyond_the_last():
    x, table = inputs((64, 131), (50, 131))
    ids = build.placeholder(2, (48, 1), DType.I32)
    rows = build.gather(table, build.expand(ids, (48, 131)), 0)
    fused_op = fused_op_of([x, table, ids], [build.contract(x, "mk", rows, "nk", "mn")])
    generator = generator_for(fused_op, small_caches(backend_with()))
    schedule = generator.template.canonicalize(generator.template.default | TRANSPOSED[0])
    statements = [each for f in generator.kernel(schedule).functions for each in walk(f.body)]
    prefetched = {each.access.buffer.name for each in statements if isinstance(each, Prefetch)}
    assert "in1" not in prefetched and not schedule["stage"]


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
