"""Running an executable on the CPU: its memory, and the table that the pool walks."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from zyxc.backends.c.binaries import Binaries
from zyxc.backends.c.loader import native
from zyxc.backends.c.team import lent
from zyxc.backends.executable import Code, Executable, Step
from zyxc.backends.host import Host
from zyxc.backends.protocol import Fenced
from zyxc.graph.checks import fail
from zyxc.graph.dtypes import Array, DType, as_dtype
from zyxc.graph.limits import require_memory
from zyxc.graph.memory import Contents, allocate, allocator, copied
from zyxc.graph.ops import Call, Failure

# Where a run of native steps starts and stops, and the host call that follows it.
_Segment: TypeAlias = tuple[int, int, Step | None]


@functools.cache
def _pool_codes() -> list[Code]:
    source = "\n".join((Path(__file__).parent / name).read_text() for name in ("pool.c", "team.c"))
    return [Code(source, 1, symbol=name) for name in ("zx_run", "zx_time", "zx_run_on_team")]


_pool_functions: list[Any] = []


def _pool(binaries: Binaries) -> list[Any]:
    """The pool's entry points. A process has one pool, whichever compiler built it."""
    if not _pool_functions:
        ffi, _ = native()
        run, measure, run_on_team = binaries.addresses(_pool_codes())
        _pool_functions[:] = [
            ffi.cast("int64_t(*)(intptr_t, int64_t, int64_t)", run),
            ffi.cast("double(*)(intptr_t, int64_t, int64_t, int64_t)", measure),
            ffi.cast("int64_t(*)(intptr_t, int, intptr_t, int64_t, int64_t)", run_on_team),
        ]
    return _pool_functions


class CRunner:
    def __init__(self, executable: Executable, binaries: Binaries) -> None:
        stride, scratch_bytes = executable.scratch_bytes
        ends = sum(place.form.nbytes for place in executable.places if place.kind != "arena")
        require_memory(ends + executable.arena_bytes + scratch_bytes, "a run of this plan")
        codes = executable.codes
        if not _pool_functions:
            binaries.compile([*_pool_codes(), *codes])
        self._run, self._time, run_on_team = _pool(binaries)
        threads = max((code.threads for code in codes), default=1)
        if (team := lent.get()) and 1 < threads <= team.size:
            self._run = functools.partial(run_on_team, *team)
        ffi, _ = native()
        self._from_buffer = functools.partial(ffi.from_buffer, ffi.typeof("char[]"))
        self._places = places = executable.places
        self._arena = allocate((executable.arena_bytes + scratch_bytes,), DType.U8)
        base = self._arena.ctypes.data
        self._addresses = ffi.new("void *[]", len(places) + 1)
        for buffer, place in enumerate(places):
            if place.kind == "arena":
                self._addresses[buffer] = ffi.cast("void *", base + place.at)
        self._arrays: list[Array | None] = [None] * len(places)
        self._outputs = [
            (buffer, allocator(*place.form))
            for buffer, place in enumerate(places)
            if place.kind == "output"
        ]

        groups = [*(setup.steps for setup in executable.setups), executable.steps]
        self._steps = [step for group in groups for step in group]
        bounds = itertools.pairwise([0, *itertools.accumulate(map(len, groups))])
        *self._setups, self._main = (self._segments(start, stop) for start, stop in bounds)
        self._host = Host(executable)
        self._stale = set(range(len(self._setups)))
        self._setups_of = executable.setups_by_slot()

        self._buffer_lists = [
            np.array(list(itertools.zip_longest(step.buffers, step.offsets, fillvalue=0)), np.int64)
            for step in self._steps
        ]
        addresses = dict(zip(codes, binaries.addresses(codes), strict=True))
        rows = [
            [*_call_of(step, addresses), len(buffers), buffers.ctypes.data]
            for step, buffers in zip(self._steps, self._buffer_lists, strict=True)
        ]
        self._table = np.array(rows, np.int64)
        table, pointers = self._table.ctypes.data, int(ffi.cast("intptr_t", self._addresses))
        self._header = np.array([table, pointers, base + executable.arena_bytes, stride], np.int64)
        self._program = self._header.ctypes.data

    def _segments(self, start: int, stop: int) -> list[_Segment]:
        segments: list[_Segment] = []
        for at in range(start, stop):
            if isinstance(self._steps[at].action, Call):
                segments.append((start, at, self._steps[at]))
                start = at + 1
        return [*segments, (start, stop, None)]

    def owned(self, contents: Contents) -> Array:
        return copied(np.asarray(contents), as_dtype(contents.dtype))

    def bind(self, slot: int, contents: Contents) -> None:
        self._point(slot, np.asarray(contents))
        if slot in self._setups_of:
            self._stale.update(self._setups_of[slot])

    def _point(self, buffer: int, array: Array) -> None:
        self._arrays[buffer] = array
        try:
            self._addresses[buffer] = self._from_buffer(array)
        except ValueError:  # The buffer protocol has no name for BF16.
            self._addresses[buffer] = self._from_buffer(array.view(np.uint16))

    def run(self) -> list[Array]:
        outputs = []
        for buffer, allocate_output in self._outputs:
            outputs.append(output := allocate_output())
            self._point(buffer, output)
        if self._stale:
            self._set_up()
        if len(self._main) == 1:
            self._walk(self._main)
        else:
            self._host.run(functools.partial(self._walk, self._main))
        return outputs

    def release(self, count: int) -> None:
        self._arrays[:count] = [None] * count
        for buffer, _ in self._outputs:
            self._arrays[buffer] = None

    def probe(self, arguments: Sequence[Fenced]) -> None:
        count = len(arguments) - len(self._outputs)
        for slot, argument in enumerate(arguments[:count]):
            self.bind(slot, argument.inner)
        self.time([argument.inner for argument in arguments[count:]], 1)

    def time(self, outputs: Sequence[Array], repeats: int) -> float:
        for (buffer, _), output in zip(self._outputs, outputs, strict=True):
            self._point(buffer, output)
        self._set_up()
        if len(self._main) == 1:
            return float(self._time(self._program, *self._main[0][:2], repeats))
        began = time.perf_counter()
        for start, stop, call in self._main * repeats:
            self._time(self._program, start, stop, 1)
            if call:
                self._call(call)
        return (time.perf_counter() - began) / repeats

    def _set_up(self) -> None:
        for number in sorted(self._stale):
            self._walk(self._setups[number])
        self._stale.clear()

    def _walk(self, segments: list[_Segment]) -> None:
        for start, stop, call in segments:
            reached = self._run(self._program, start, stop)
            if reached < stop:
                failure, buffers, _ = self._steps[reached]
                assert isinstance(failure, Failure)
                fail(failure, map(self._array, buffers[1:]))
            if call:
                self._call(call)

    def _call(self, step: Step) -> None:
        *operands, result = map(self._array, step.buffers)
        self._host.call(step, operands, result)

    def _array(self, buffer: int) -> Array:
        _, at, form = self._places[buffer]
        array = self._arrays[buffer]
        if array is None:
            array = self._arena[at : at + form.nbytes].view(form.dtype.numpy)
        return array.reshape(form.shape)


def _call_of(step: Step, addresses: dict[Code, int]) -> tuple[int, int, bool]:
    """The first fields of pool.c's `step`: kernel, threads and is_collective."""
    code = step.action
    if isinstance(code, Code):
        return addresses[code], code.threads, code.support is None
    return 0, 1, False
