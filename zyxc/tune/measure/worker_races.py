"""The worker's side of a race: whole plans, run in turn on the same made-up inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zyxc.backends.executable import Code, Executable
from zyxc.backends.protocol import DeviceRunner, Profiler
from zyxc.graph.dtypes import Array
from zyxc.graph.host.memory import allocate, copied
from zyxc.graph.node import TensorType
from zyxc.tune.measure import timing
from zyxc.tune.measure.contention import Load
from zyxc.tune.measure.worker_tasks import Context, kept_for_races
from zyxc.tune.verify import samples
from zyxc.tune.verify.checker import time_limit


class Race(NamedTuple):
    samples: list[Array]  # for each plan, a row for each round: its seconds, or those of each step
    load: Load


class _Inputs:
    """Those that no plan writes are read-only, so that plans share their packed weights."""

    def __init__(self, executable: Executable, written: frozenset[int]) -> None:
        random = np.random.default_rng(0)
        self.arrays = [samples.plan_input(each, random) for each in _types(executable, "input")]
        for slot, bound in executable.sizes:
            self.arrays[slot][...] = bound
        self._state = {
            at: copied(self.arrays[at], executable.places[at].type.dtype) for at in written
        }
        for slot, array in enumerate(self.arrays):
            array.flags.writeable = slot in written
        self.outputs = [allocate(*each) for each in _types(executable, "output")]
        self.runners: list[DeviceRunner] = []  # of the last race, which hold its packed weights

    def reset(self) -> None:
        """A model soon fits made-up data, and its gradients then sink into the slow subnormals."""
        for slot, original in self._state.items():
            self.arrays[slot][...] = original


def race(
    context: Context, executables: Sequence[Executable], duration: timing.Duration, by_step: bool
) -> Race | None:
    """None if the device cannot time steps, and `by_step` asks for that."""
    backend = context.backend(executables)
    runners = list(map(backend.load, executables))
    if by_step and not isinstance(runners[0], Profiler):
        return None
    first, written = executables[0], frozenset().union(*map(written_inputs, executables))
    key = _types(first, "input"), _types(first, "output"), first.sizes, written
    if key not in kept_for_races:
        kept_for_races.clear()
        kept_for_races[key] = _Inputs(first, written)
    inputs: _Inputs = kept_for_races[key]

    def clock_for(runner: DeviceRunner) -> timing.StepClock:
        for slot, array in enumerate(inputs.arrays):
            runner.bind(slot, array)

        def clock(repeats: int) -> Array:
            with time_limit(context.hang_seconds):
                inputs.reset()
                if repeats > 1:  # Quick enough that cold caches and sleeping threads would show.
                    runner.time(inputs.outputs, 1)
                if by_step and isinstance(runner, Profiler):
                    return runner.profile(inputs.outputs, repeats)
                return np.array([runner.time(inputs.outputs, repeats)])

        return clock

    clocks = list(map(clock_for, runners))
    for clock in clocks:  # This packs the weights, and maps the memory.
        clock(1)
    inputs.runners, began = runners, Load.so_far()
    return Race(timing.interleaved(clocks, duration), began.until_now())


def written_inputs(executable: Executable) -> set[int]:
    """Where that is not known, all that a step is given."""
    return {
        buffer
        for action, buffers, _ in executable.steps
        if isinstance(action, Code)
        for at, buffer in enumerate(buffers)
        if action.written is None or at in action.written
        if executable.places[buffer].kind == "input"
    }


def _types(executable: Executable, kind: str) -> tuple[TensorType, ...]:
    return tuple(place.type for place in executable.places if place.kind == kind)
