"""Running an executable on the CPU: its buffers, and the step table for the thread pool."""

import functools
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zyxc.backends.c.binaries import Binaries
from zyxc.backends.c.loader import buffer_pointer, native
from zyxc.backends.c.runtime.arenas import Arena
from zyxc.backends.c.runtime.prepacks import PrepackResults
from zyxc.backends.c.runtime.step_table import step_rows
from zyxc.backends.c.runtime.team import borrowed_team
from zyxc.backends.executable import Code, Executable
from zyxc.backends.host import Host
from zyxc.backends.protocol import GuardedArray
from zyxc.graph.checks import fail
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.host.memory import Contents, allocator, copied
from zyxc.graph.limits import require_memory
from zyxc.graph.ops import Call, Failure
from zyxc.interrupts import deliver


@functools.cache
def _pool_codes() -> list[Code]:
    source = "\n".join((Path(__file__).parent / name).read_text() for name in ("pool.c", "team.c"))
    return [Code(source, 1, symbol=name) for name in ("zx_run", "zx_time", "zx_run_on_team")]


_pool_functions: list[Any] = []


def _pool(binaries: Binaries) -> list[Any]:
    """The pool's entry points. A process has one pool, whichever compiler built it."""
    if not _pool_functions:
        ffi, _ = native()
        run, measure, run_on_team = (each.address for each in binaries.functions(_pool_codes()))
        _pool_functions[:] = [
            ffi.cast("int64_t(*)(intptr_t, int64_t, int64_t)", run),
            ffi.cast("double(*)(intptr_t, int64_t, int64_t, int64_t)", measure),
            ffi.cast("int64_t(*)(intptr_t, int, intptr_t, int64_t, int64_t)", run_on_team),
        ]
    return _pool_functions


class CRunner:
    def __init__(self, executable: Executable, binaries: Binaries) -> None:
        stride, scratch_bytes = executable.scratch_bytes
        io_bytes = executable.bytes_of("input") + executable.bytes_of("output")
        require_memory(io_bytes + executable.arena_bytes + scratch_bytes, "a run of this plan")
        codes = executable.codes
        if not _pool_functions:
            binaries.compile([*_pool_codes(), *codes])
        self._run, self._time, run_on_team = _pool(binaries)
        if (team := borrowed_team.get()) and 1 < executable.threads <= team.size:
            self._run = functools.partial(run_on_team, *team)
        ffi, _ = native()
        self._from_buffer = buffer_pointer()
        self._places = places = executable.places
        self._addresses = ffi.new("void *[]", len(places) + 1)
        self._pointers = np.frombuffer(ffi.buffer(self._addresses), np.int64)
        kept, self._scratch_at = (
            executable.kept_bytes,
            executable.arena_bytes - executable.kept_bytes,
        )
        offsets = {
            at: x.at - kept for at, x in enumerate(places) if x.kind == "arena" and x.at >= kept
        }
        self._transient, self._offsets = np.array([list(offsets), list(offsets.values())], np.int64)
        self._arena = Arena(self._scratch_at + scratch_bytes)
        self._base = 0
        self._arrays: list[Array | None] = [None] * len(places)
        self._outputs = [
            (buffer, allocator(*place.type))
            for buffer, place in enumerate(places)
            if place.kind == "output"
        ]

        groups = [*(prepack.steps for prepack in executable.prepacks), executable.steps]
        self._steps = [step for group in groups for step in group]
        bounds = itertools.pairwise([0, *itertools.accumulate(map(len, groups))])
        *self._prepacks, self._main = bounds
        self._calls_host = any(isinstance(step.action, Call) for step in executable.steps)
        self._host = Host(executable)
        self._results = PrepackResults(executable)
        self._stale = set(range(len(self._prepacks)))
        self._prepacks_of = executable.prepacks_by_slot()

        self._buffer_lists = [
            np.array(list(itertools.zip_longest(step.buffers, step.offsets, fillvalue=0)), np.int64)
            for step in self._steps
        ]
        self._functions = binaries.functions(codes)
        addresses = {code: x.address for code, x in zip(codes, self._functions, strict=True)}
        operands = [buffers.ctypes.data for buffers in self._buffer_lists]
        self._table = np.array(step_rows(executable, addresses, operands), np.int64)
        table, pointers = self._table.ctypes.data, int(ffi.cast("intptr_t", self._addresses))
        self._header = np.array([table, pointers, 0, stride, 0], np.int64)
        self._program = self._header.ctypes.data
        self._take_arena()
        self._arena.give_back()

    def owned(self, contents: Contents) -> Array:
        return copied(np.asarray(contents), as_dtype(contents.dtype))

    def bind(self, slot: int, contents: Contents) -> None:
        self._set_buffer(slot, contents if type(contents) is np.ndarray else np.asarray(contents))
        if slot in self._prepacks_of:
            self._stale.update(self._prepacks_of[slot])
            self._results.drop(self._prepacks_of[slot])

    def _take_arena(self) -> None:
        if (base := self._arena.take()) != self._base:
            self._pointers[self._transient] = self._offsets + base
            self._header[2] = base + self._scratch_at
            self._base = base

    def _set_buffer(self, buffer: int, array: Array) -> None:
        self._arrays[buffer] = array
        try:
            self._addresses[buffer] = self._from_buffer(array)
        except ValueError:  # The buffer protocol has no name for BF16.
            self._addresses[buffer] = self._from_buffer(array.view(np.uint16))

    def run(self) -> list[Array]:
        outputs = []
        for buffer, allocate_output in self._outputs:
            outputs.append(output := allocate_output())
            self._set_buffer(buffer, output)
        if is_shared := self._arena.is_shared:
            self._take_arena()
        if self._stale:
            self._run_prepacks(is_trial=False)
        start, stop = self._main
        if self._calls_host:
            self._host.run(functools.partial(self._walk, start, stop))
        elif (reached := self._run(self._program, start, stop)) < stop:
            self._walk(self._resume(reached), stop)
        if is_shared:  # Not after an error, when a collective may still be writing there.
            self._arena.give_back()
        return outputs

    def release(self, count: int) -> None:
        arrays = self._arrays
        while count:
            arrays[count := count - 1] = None
        for buffer, _ in self._outputs:
            arrays[buffer] = None

    def probe(self, arguments: Sequence[GuardedArray]) -> None:
        count = len(arguments) - len(self._outputs)
        for slot, argument in enumerate(arguments[:count]):
            self.bind(slot, argument.inner)
        self.time([argument.inner for argument in arguments[count:]], 1)

    def time(self, outputs: Sequence[Array], repeats: int) -> float:
        for (buffer, _), output in zip(self._outputs, outputs, strict=True):
            self._set_buffer(buffer, output)
        self._take_arena()
        self._run_prepacks(is_trial=True)
        if self._calls_host:
            began = time.perf_counter()
            for _ in range(repeats):
                self._walk(*self._main, raises=False)
            seconds = (time.perf_counter() - began) / repeats
        else:
            seconds = float(self._time(self._program, *self._main, repeats))
        self._arena.give_back()  # Plans that race then differ less by the luck of their pages.
        return seconds

    def profile(self, outputs: Sequence[Array], repeats: int) -> Array:
        seconds = np.zeros(len(self._steps))
        self._header[4] = seconds.ctypes.data
        try:
            self.time(outputs, repeats)
        finally:
            self._header[4] = 0
        return seconds[self._main[0] :] / repeats

    def _run_prepacks(self, is_trial: bool) -> None:
        for number in sorted(self._stale):
            with self._results.bound(number, self._arrays, self._pointers, is_trial) as is_new:
                if is_new:
                    self._walk(*self._prepacks[number])
        self._stale.clear()

    def _walk(self, start: int, stop: int, raises: bool = True) -> None:
        while (reached := self._run(self._program, start, stop)) < stop:
            start = self._resume(reached, raises)

    def _resume(self, reached: int, raises: bool = True) -> int:
        """Deal with what made the native code return early. Returns the step to go on from."""
        if reached < 0:
            deliver()
            return ~reached
        step = self._steps[reached]
        if not isinstance(step.action, Failure):
            *operands, result = map(self._array, step.buffers)
            self._host.call(step, operands, result)
        elif raises:
            fail(step.action, map(self._array, step.buffers[1:]))
        return reached + 1

    def _array(self, buffer: int) -> Array:
        (shape, dtype), array = self._places[buffer].type, self._arrays[buffer]
        if array is None:
            memory = native()[0].buffer(self._addresses[buffer], self._places[buffer].type.nbytes)
            array = np.frombuffer(memory, np.uint8).view(dtype.numpy)
        return array.reshape(shape)
