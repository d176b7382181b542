"""Drawing kernels at random and running them against the interpreter, on any backend."""

import random

from tests.kernel.fused_ops import fused_op_of, random_schedule
from zyxc.backends.executable import Executable
from zyxc.kernel.cpu.generator import CpuGenerator
from zyxc.kernel.gpu.generator import GpuGenerator
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.ir.listing import verify
from zyxc.tune.verify.checker import Checker, Rejected, argument_types


def generator_for(fused_op, target):
    return (GpuGenerator if isinstance(target, GpuTarget) else CpuGenerator)(fused_op, target)


def executable_of(backend, fused_op, kernel):
    verify(kernel)
    return Executable.of_routine(backend.render(kernel), *argument_types(fused_op))


def drawn(backend, names, seed, varied):
    """For each name, a fused op under a random schedule, for `varied(target, chance)`."""
    for name in names:
        chance = random.Random(f"{name} {seed}")
        fused_op = fused_op_of(name, chance if chance.random() < 0.4 else None)
        generator = generator_for(fused_op, varied(backend.target, chance))
        schedule = random_schedule(generator.template, chance)
        assert generator.template.canonicalize(schedule) == schedule
        executable = executable_of(backend, fused_op, generator.kernel(schedule))
        yield f"{name} in {fused_op.layouts} under {schedule}", fused_op, executable


def faults_among(kernels, backend, is_strict=False):
    """The kernels that give wrong values, or that touch the guard zones around their buffers."""
    found = []
    for title, fused_op, executable in kernels:
        checker, runner = Checker(fused_op, is_strict), backend.load(executable)
        checker.bind(runner)
        try:
            checker.check(runner, limit=0)
            checker.check_memory()
        except Rejected as rejection:
            found.append(f"{title}: {rejection.verdict.value}, {rejection.detail}")
    return found
