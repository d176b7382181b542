"""Fused ops under random legal schedules for a GPU, checked against the interpreter."""

import collections
import dataclasses

import numpy as np

from tests.kernel.checking import drawn, faults_among
from zyxc.backends.gpu import platforms
from zyxc.backends.gpu.memory import Block
from zyxc.tune.verify.oracle import examples_for


def perhaps_the_smallest(target, chance):
    """The device's limits, or else those that WebGPU guarantees of the smallest GPU."""
    if chance.random() < 0.5:
        return dataclasses.replace(target, group_threads=256, group_bytes=16 << 10)
    return target


def faults(backend, names, seed):
    return faults_among(drawn(backend, names, seed, perhaps_the_smallest), backend)


def run_alone(backend, names, seed):
    """Each argument in an allocation of just its size, so that a simulator sees any overrun."""
    device = platforms.open_device(backend.device)

    def exact_block(nbytes):
        with device.driver() as driver:
            return Block(driver.allocate(max(4, nbytes)), nbytes, collections.deque())

    device.block = exact_block
    for title, fused_op, executable in drawn(backend, names, seed, perhaps_the_smallest):
        runner, example = backend.load(executable), examples_for(fused_op.program, False)[0]
        for slot, (array, layout) in enumerate(zip(example.inputs, fused_op.layouts, strict=False)):
            runner.bind(slot, array.transpose(layout).copy())
        outputs = map(in_program_order, runner.run(), fused_op.layouts[len(example.inputs) :])
        assert example.mismatch(list(outputs)) is None, title


def in_program_order(stored, layout):
    shape = [stored.shape[axis] for axis in layout]
    return np.asarray(stored).reshape(shape).transpose(np.argsort(layout))
