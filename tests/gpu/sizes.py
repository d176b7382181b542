"""The kernels of programs whose sizes vary, under random schedules and at random sizes."""

import dataclasses
import random

import numpy as np

from tests.kernel.checking import executable_of
from tests.kernel.fused_ops import random_schedule
from tests.sizes.exact import poison
from zyxc import Dim, Tape, Tensor, einsum
from zyxc.graph.sizes.padding import padded
from zyxc.kernel.gpu.generator import GpuGenerator
from zyxc.plan import Options
from zyxc.plan.extract.search_space import SearchSpace
from zyxc.plan.fusion.saturated import SaturatedProgram

BOUNDS = {"B": 5, "T": 24, "S": 19}
CASES = {
    "elementwise": (lambda x: [x.exp()], ("B", 3, "T")),
    "softmax": (lambda x: [x.softmax(-1)], ("B", "S", "T")),
    "sums": (lambda x: [x.sum((0, 1)), x.amax((0, 2)), x.sum()], ("B", "T", 8)),
    "sums of rows": (lambda x: [x.sum((0, 2))], ("B", 4, "T")),
    "linear": (lambda x, w: [(x @ w).relu()], ("B", "T", 16), (16, 40)),
    "weight gradient": (lambda x, g: [x.flatten(0, 1).T @ g.flatten(0, 1)], *[("B", "T", 16)] * 2),
    "channels first": (lambda x, g: [einsum("bct,bdt->cd", x, g)], *[("B", 9, "T")] * 2),
    "batched": (lambda a, b: [a @ b], ("B", "S", "T"), ("B", "T", "S")),
    "half": (lambda a, b: [a.half() @ b.half()], ("B", "S", "T"), ("T", "T")),
    "convolution": (lambda x, w: [x.conv2d(w, padding=1)], ("B", 4, "S", "T"), (8, 4, 3, 3)),
    "scan": (lambda x: [x.cumsum(1), x.cumsum(2)], ("B", "S", "T")),
    "scatter": (
        lambda x: [Tensor.zeros(3, x.shape[1]).scatter_add(0, (x > 0).long(), x)],
        ("S", "T"),
    ),
}


def frozen(function, shapes, **options):
    dims = {name: Dim(name, max=bound) for name, bound in BOUNDS.items()}
    inputs = [
        Tensor.randn(*(BOUNDS.get(n, n) for n in shape)).dynamic(
            {axis: dims[n] for axis, n in enumerate(shape) if n in dims}
        )
        for shape in shapes
    ]
    with Tape(*inputs) as tape:
        return tape.freeze(function(*inputs), inputs, **options)


def fused_ops(name, backend):
    """Those of its greedy plan."""
    function, *shapes = CASES[name]
    program = padded(frozen(function, shapes, device="reference")._trace.program()).program
    saturated = SaturatedProgram(program, Options.resolve(), has_views=False)
    space = SearchSpace.generated(saturated.problem(saturated.values(), backend))
    return [candidate.kernel.fused_op for candidate in space.extraction.greedy()]


def drawn(backend, name, seed, wanted=None):
    chance = random.Random(f"{name} {seed}")
    for fused_op in fused_ops(name, backend):
        generator = GpuGenerator(fused_op, backend.target)
        schedule = random_schedule(generator.template, chance)
        if wanted and wanted.keys() <= schedule.keys():
            schedule = generator.template.canonicalize(generator.template.default | wanted)
        executable = executable_of(backend, fused_op, generator.kernel(schedule))
        sizes = tuple(chance.randint(min(1, most), most) for _, most in fused_op.program.sizes)
        checked = dataclasses.replace(fused_op, smaller_sizes=sizes)
        yield f"{name} at {sizes} under {schedule}", checked, executable


def assert_like_eager(step, function, shapes):
    for sizes in (BOUNDS, dict.fromkeys(BOUNDS, 1), {"B": 2, "T": 9, "S": 14}):
        inputs = [Tensor.randn(*(sizes.get(n, n) for n in shape)) for shape in shapes]
        poison(step._runner)
        for found, wanted in zip(step.replay(inputs), function(*inputs), strict=True):
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-3, 1e-3)
