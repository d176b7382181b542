"""Running an executable on a GPU."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zyxc.backends.executable import Code, Executable, Place, Step
from zyxc.backends.gpu.alarms import Word, checking_code
from zyxc.backends.gpu.driver import Batch, Launch, Region
from zyxc.backends.gpu.memory import Block, Device, DeviceArray
from zyxc.backends.host import Host
from zyxc.backends.protocol import Fenced
from zyxc.graph.checks import fail
from zyxc.graph.dtypes import Array
from zyxc.graph.memory import Contents, allocate
from zyxc.graph.ops import Failure


class _Pending(NamedTuple):
    """A launch, with each argument as a buffer and the bytes to skip in it."""

    code: Code
    arguments: list[tuple[int, int]]


@dataclass(eq=False)
class _Segment:
    """Launches that need nothing of the host in between, and the call that follows them."""

    launches: list[_Pending] = field(default_factory=list)
    checks: list[tuple[Step, Word]] = field(default_factory=list)
    call: Step | None = None
    batch: Batch | None = None
    outdated: set[int] = field(default_factory=set)  # launches whose arguments have moved


class GpuRunner:
    def __init__(self, executable: Executable, device: Device) -> None:
        self._device, self._places = device, executable.places
        self._blocks: dict[int, Block] = {}
        self._regions: dict[int, Region] = {}
        self._users: dict[int, list[tuple[_Segment, int]]] = {}
        self._uploaded: dict[int, Block] = {}  # for the inputs that come from the host
        self._outputs = [at for at, place in enumerate(self._places) if place.kind == "output"]
        self._host = Host(executable)
        self._unfinished: dict[int, Array] = {}  # the buckets of collectives under way
        self._place_arena()

        self._more_buffers = itertools.count(len(self._places))
        # Checks write the word that kernels read, but while they are timed they write another.
        self._halt, self._ignored = Word(device), Word(device)
        self._halt_read, self._halt_written = self._added(self._halt), self._added(self._halt)
        self._never_halt = self._added(Word(device))  # A check cannot read the word it writes.
        self._setups = [self._segments(setup.steps) for setup in executable.setups]
        self._main = self._segments(executable.steps)
        self._stale = set(range(len(self._setups)))
        self._setups_of = executable.setups_by_slot()

    def _place_arena(self) -> None:
        """Places start at the same offset or are apart, so each offset is an allocation."""
        arena = {at: place for at, place in enumerate(self._places) if place.kind == "arena"}
        sizes: dict[int, int] = {}
        for _, offset, form in arena.values():
            sizes[offset] = max(sizes.get(offset, 0), form.nbytes)
        blocks = {offset: self._device.block(nbytes) for offset, nbytes in sizes.items()}
        for buffer, place in arena.items():
            self._point(buffer, blocks[place.at])

    def _added(self, word: Word) -> int:
        buffer = next(self._more_buffers)
        self._blocks[buffer] = word.block
        self._regions[buffer] = Region(word.block.handle, 0, word.nbytes)
        return buffer

    def _segments(self, steps: Sequence[Step]) -> list[_Segment]:
        segments = [_Segment()]
        for step in steps:
            action, segment = step.action, segments[-1]
            if isinstance(action, Failure):
                segment.checks.append((step, verdict := Word(self._device)))
                buffers = step.buffers[0], self._added(verdict), self._halt_written
                self._add(segment, Step(checking_code(self._device), buffers), self._never_halt)
            elif not isinstance(action, Code):
                segment.call = step
                segments.append(_Segment())
            elif action.support is not None:
                self._add(segment, step, self._halt_read)
            else:
                if segment.checks:  # A user's code cannot be halted, so the host looks first.
                    segments.append(segment := _Segment())
                self._add(segment, step)
        return segments

    def _add(self, segment: _Segment, step: Step, *halt: int) -> None:
        code = step.action
        assert isinstance(code, Code)
        given = itertools.zip_longest((*step.buffers, *halt), step.offsets, fillvalue=0)
        arguments = [each for at, each in enumerate(given) if at not in code.unused]
        for buffer, _ in arguments:
            self._users.setdefault(buffer, []).append((segment, len(segment.launches)))
        segment.launches.append(_Pending(code, arguments))

    def _point(self, buffer: int, block: Block, offset: int = 0) -> None:
        nbytes = self._places[buffer].form.nbytes if buffer < len(self._places) else Word.nbytes
        old, self._blocks[buffer] = self._regions.get(buffer), block
        if old is None or old.handle is not block.handle or old.offset != offset:
            self._regions[buffer] = Region(block.handle, offset, nbytes)
            for segment, launch in self._users.get(buffer, ()):
                segment.outdated.add(launch)

    def owned(self, contents: Contents) -> Contents:
        return self._device.copied(contents)

    def bind(self, slot: int, contents: Contents) -> None:
        if isinstance(contents, DeviceArray) and contents.device is self._device:
            self._point(slot, contents.block)
        else:
            if slot not in self._uploaded:
                self._uploaded[slot] = self._device.block(contents.nbytes)
            self._device.upload(self._uploaded[slot], np.asarray(contents))
            self._point(slot, self._uploaded[slot])
        self._stale.update(self._setups_of.get(slot, ()))

    def run(self) -> list[Contents]:
        outputs = self._fresh_outputs()
        self._set_up()
        self._host.run(lambda: self._walk(self._main))
        return outputs

    def release(self, count: int) -> None:
        """A host array was copied when it was bound."""

    def _fresh_outputs(self) -> list[Contents]:
        outputs = [self._device.empty(self._places[buffer].form) for buffer in self._outputs]
        for buffer, output in zip(self._outputs, outputs, strict=True):
            self._point(buffer, output.block)
        return list(outputs)

    def probe(self, arguments: Sequence[Fenced]) -> None:
        device, alignment = self._device, self._device.target.offset_bytes
        mirrors = []
        for buffer, (whole, _, start) in enumerate(arguments):
            mirrored = whole[start % alignment :]
            device.upload(block := device.block(mirrored.nbytes), mirrored)
            self._point(buffer, block, start - start % alignment)
            mirrors.append((block, mirrored))
        self._stale.update(range(len(self._setups)))
        self._set_up()
        self._walk(self._main)
        for block, mirrored in mirrors:
            device.download(block, mirrored)

    def time(self, outputs: Sequence[Array], repeats: int) -> float:
        if any(buffer not in self._regions for buffer in self._outputs):
            self._fresh_outputs()
        self._set_up()
        self._point(self._halt_written, self._ignored.block)
        seconds = 0.0
        for segment in self._main:
            if batch := self._batch(segment):
                with self._device.driver():
                    seconds += batch.seconds(repeats)
            if segment.call:
                began = time.perf_counter()
                self._call(segment.call)
                seconds += time.perf_counter() - began
        self._point(self._halt_written, self._halt.block)
        return seconds

    def _set_up(self) -> None:
        for number in sorted(self._stale):
            self._walk(self._setups[number])
        self._stale.clear()

    def _walk(self, segments: Sequence[_Segment]) -> None:
        for segment in segments:
            if batch := self._batch(segment):
                with self._device.driver():
                    batch.submit()
            if segment.checks:
                self._raise_failure(segment.checks)
            if segment.call:
                self._call(segment.call)

    def _batch(self, segment: _Segment) -> Batch | None:
        with self._device.driver() as driver:
            if segment.batch:
                for at in segment.outdated:
                    segment.batch.replace(at, self._launch(segment.launches[at]))
            elif segment.launches:
                segment.batch = driver.batch(list(map(self._launch, segment.launches)))
        segment.outdated.clear()
        return segment.batch

    def _launch(self, pending: _Pending) -> Launch:
        regions = ((self._regions[buffer], skipped) for buffer, skipped in pending.arguments)
        return Launch(
            pending.code,
            tuple(Region(handle, at + by, nbytes - by) for (handle, at, nbytes), by in regions),
        )

    def _raise_failure(self, checks: Sequence[tuple[Step, Word]]) -> None:
        try:
            if not self._halt.is_set():
                return
            failure, buffers, _ = next(step for step, verdict in checks if verdict.is_set())
            assert isinstance(failure, Failure)
            fail(failure, map(self._read, buffers[1:]))
        except BaseException:  # After an interrupt too, the next run must not find itself halted.
            self._halt.clear()
            raise

    def _call(self, step: Step) -> None:
        *operands, buffer = step.buffers
        result = self._unfinished.pop(buffer, None)
        if result is None:
            result = allocate(*self._places[buffer].form)
        if self._host.call(step, list(map(self._read, operands)), result):
            self._device.upload(self._blocks[buffer], result)
        else:
            self._unfinished[buffer] = result

    def _read(self, buffer: int) -> Array:
        place: Place = self._places[buffer]
        return self._device.download(self._blocks[buffer], allocate(*place.form))
