"""Pieces under random legal schedules for a GPU, checked against the interpreter."""

import collections
import dataclasses
import random

import numpy as np

from tests.kernel.checking import faults_among
from tests.kernel.pieces import piece_of, random_schedule
from zyxc.backends.executable import Executable
from zyxc.backends.gpu import platforms
from zyxc.backends.gpu.memory import Block
from zyxc.kernel.generator import Generator
from zyxc.kernel.listing import verify
from zyxc.tune.bench import forms_of
from zyxc.tune.oracle import examples_for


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
    return faults_among(drawn(backend, names, seed), backend)


def run_alone(backend, names, seed):
    """Each argument in an allocation of just its size, so that a simulator sees any overrun."""
    device = platforms.opened(backend.device)

    def exact_block(nbytes):
        with device.driver() as driver:
            return Block(driver.allocate(max(4, nbytes)), nbytes, collections.deque())

    device.block = exact_block
    for title, piece, executable in drawn(backend, names, seed):
        runner, example = backend.load(executable), examples_for(piece.program, False)[0]
        for slot, (array, layout) in enumerate(zip(example.inputs, piece.layouts, strict=False)):
            runner.bind(slot, array.transpose(layout).copy())
        outputs = map(in_program_order, runner.run(), piece.layouts[len(example.inputs) :])
        assert example.mismatch(list(outputs)) is None, title


def in_program_order(stored, layout):
    shape = [stored.shape[axis] for axis in layout]
    return np.asarray(stored).reshape(shape).transpose(np.argsort(layout))
