"""Drawing kernels at random and running them against the interpreter, on any backend."""

import random

from tests.kernel.pieces import piece_of, random_schedule
from zyxc.backends.executable import Executable
from zyxc.kernel.generator import Generator
from zyxc.kernel.listing import verify
from zyxc.tune.bench import Bench, Rejected, forms_of


def executable_of(backend, piece, kernel):
    verify(kernel)
    return Executable.of_routine(backend.render(kernel), *forms_of(piece))


def drawn(backend, names, seed, varied):
    """For each name, a piece under a random schedule, for the target `varied(target, chance)`."""
    for name in names:
        chance = random.Random(f"{name} {seed}")
        piece = piece_of(name, chance if chance.random() < 0.4 else None)
        generator = Generator(piece, varied(backend.target, chance))
        schedule = random_schedule(generator.template, chance)
        assert generator.template.settled(schedule) == schedule
        executable = executable_of(backend, piece, generator.kernel(schedule))
        yield f"{name} in {piece.layouts} under {schedule}", piece, executable


def faults_among(kernels, backend, is_strict=False):
    """The kernels that give wrong values, or that touch the guard zones around their buffers."""
    found = []
    for title, piece, executable in kernels:
        bench, runner = Bench(piece, is_strict), backend.load(executable)
        bench.bind(runner)
        try:
            bench.check(runner, limit=0)
            bench.check_memory()
        except Rejected as rejection:
            found.append(f"{title}: {rejection.verdict.value}, {rejection.detail}")
    return found
