"""Pieces under random legal schedules for a GPU, checked against the interpreter."""

import dataclasses
import random

from tests.kernel.pieces import piece_of, random_schedule
from zyxc.backends.executable import Executable
from zyxc.kernel.generator import Generator
from zyxc.kernel.listing import verify
from zyxc.tune.bench import Bench, Rejected, forms_of


def drawn(backend, names, seed):
    """Within the device's limits, or else those that WebGPU guarantees of the smallest GPU."""
    for name in names:
        chance, target = random.Random(f"{name} {seed}"), backend.target
        piece = piece_of(name, chance if chance.random() < 0.4 else None)
        if chance.random() < 0.5:
            target = dataclasses.replace(target, group_threads=256, group_bytes=16 << 10)
        generator = Generator(piece, target)
        schedule = random_schedule(generator.template, chance)
        assert generator.template.settled(schedule) == schedule
        kernel = generator.kernel(schedule)
        verify(kernel)
        executable = Executable.of_routine(backend.render(kernel), *forms_of(piece))
        yield f"{name} in {piece.layouts} under {schedule}", piece, executable


def faults(backend, names, seed):
    """The kernels that give wrong values, or that touch the guard zones around their buffers."""
    found = []
    for title, piece, executable in drawn(backend, names, seed):
        try:
            Bench(piece, is_strict=False).check(backend.load(executable), limit=0)
        except Rejected as rejection:
            found.append(f"{title}: {rejection.verdict.value}, {rejection.detail}")
    return found
