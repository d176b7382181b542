"""Running an executable on a GPU."""

import itertools
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zyxc.backends.dependencies import Order
from zyxc.backends.executable import Code, Executable, Jump, Place, Step
from zyxc.backends.gpu.checks import Flag, check_kernel
from zyxc.backends.gpu.driver import Batch, Launch, Region
from zyxc.backends.gpu.memory import Block, Device, DeviceArray
from zyxc.backends.host import Host
from zyxc.backends.protocol import GuardedArray
from zyxc.graph.checks import fail
from zyxc.graph.dtypes import Array
from zyxc.graph.host.memory import Contents, allocate
from zyxc.graph.ops import Failure
from zyxc.interrupts import deliver


class _UnboundLaunch(NamedTuple):
    """A launch, with each argument as a buffer and the bytes to skip in it."""

    code: Code
    arguments: list[tuple[int, int]]
    after: tuple[int, ...]


@dataclass(eq=False)
class _Segment:
    """Launches with no host work in between, and the host call or the jump that follows them."""

    launches: list[_UnboundLaunch] = field(default_factory=list)
    order: Order = field(default_factory=Order)
    checks: list[tuple[Step, Flag]] = field(default_factory=list)
    call: Step | None = None
    jump: Step | None = None
    target: int = 0  # the segment that the jump goes to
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
        # Checks write the flag that kernels read, but while they are timed they write another.
        self._halt, self._ignored = Flag(device), Flag(device)
        self._halt_read, self._halt_written = self._add_flag(self._halt), self._add_flag(self._halt)
        self._never_halt = self._add_flag(Flag(device))  # A check cannot read the flag it writes.
        self._prepacks = [self._segments(prepack.steps) for prepack in executable.prepacks]
        self._main = self._segments(executable.steps)
        self._stale = set(range(len(self._prepacks)))
        self._prepacks_of = executable.prepacks_by_slot()

    def _place_arena(self) -> None:
        """Arena buffers share an offset or do not overlap, so each offset is one allocation."""
        arena = {at: place for at, place in enumerate(self._places) if place.kind == "arena"}
        sizes: dict[int, int] = {}
        for _, offset, tensor_type in arena.values():
            sizes[offset] = max(sizes.get(offset, 0), tensor_type.nbytes)
        blocks = {offset: self._device.block(nbytes) for offset, nbytes in sizes.items()}
        for buffer, place in arena.items():
            self._set_buffer(buffer, blocks[place.at])

    def _add_flag(self, flag: Flag) -> int:
        buffer = next(self._more_buffers)
        self._blocks[buffer] = flag.block
        self._regions[buffer] = Region(flag.block.handle, 0, flag.nbytes)
        return buffer

    def _segments(self, steps: Sequence[Step]) -> list[_Segment]:
        segments, jumps, starts = [_Segment()], dict[_Segment, int](), dict[int, int]()
        targets = {at + 1 + x.distance for at, (x, _, _) in enumerate(steps) if isinstance(x, Jump)}
        for at, step in enumerate(steps):
            if at in targets:
                starts[at] = len(segments)
                segments.append(_Segment())
            action, segment = step.action, segments[-1]
            if isinstance(action, Jump):
                segment.jump, jumps[segment] = step, at + 1 + action.distance
                segments.append(_Segment())
            elif isinstance(action, Failure):
                segment.checks.append((step, has_failed := Flag(self._device)))
                buffers = step.buffers[0], self._add_flag(has_failed), self._halt_written
                self._add(segment, Step(check_kernel(self._device), buffers), self._never_halt)
            elif not isinstance(action, Code):
                segment.call = step
                segments.append(_Segment())
            elif action.support is not None:
                self._add(segment, step, self._halt_read)
            else:
                if segment.checks:  # A user's code cannot be halted, so the host checks first.
                    segments.append(segment := _Segment())
                self._add(segment, step)
        for segment, at in jumps.items():
            segment.target = starts.get(at, len(segments))
        return segments

    def _path(self, segments: Sequence[_Segment]) -> Iterator[_Segment]:
        """The segments as they run. Each must have run before the next is asked for."""
        at, remaining = 0, list[int]()  # the iterations left, for each scan that has begun
        while at < len(segments):
            yield (segment := segments[at])
            at += 1
            if segment.jump:
                deliver()
                at = segment.target if self._takes(segment.jump, remaining) else at

    def _takes(self, step: Step, remaining: list[int]) -> bool:
        jump = step.action
        assert isinstance(jump, Jump)
        if not jump.count:
            return not step.buffers or not self._read(step.buffers[0])
        left = remaining.pop() - 1 if jump.distance else jump.count
        if left:
            remaining.append(left)
        return left > 0

    def _add(self, segment: _Segment, step: Step, *halt: int) -> None:
        code = step.action
        assert isinstance(code, Code)
        given = itertools.zip_longest((*step.buffers, *halt), step.offsets, fillvalue=0)
        arguments = [each for at, each in enumerate(given) if at not in code.unused]
        for buffer, _ in arguments:
            self._users.setdefault(buffer, []).append((segment, len(segment.launches)))
        read = [self._memory_of(buffer) for buffer, _ in arguments]
        buffers = (*step.buffers, *halt)
        written = (
            read if code.written is None else [self._memory_of(buffers[x]) for x in code.written]
        )
        if code.support is None:  # A library has one workspace, and a user's code may keep state.
            written = [*written, None]
        after = tuple(sorted(segment.order.before(read, written)))
        segment.order.add(len(segment.launches), read, written)
        segment.launches.append(_UnboundLaunch(code, arguments, after))

    def _memory_of(self, buffer: int) -> Hashable:
        """Buffers of the arena share blocks, and so do the halt flags."""
        is_own = buffer < len(self._places) and self._places[buffer].kind != "arena"
        return buffer if is_own else self._blocks[buffer]

    def _set_buffer(self, buffer: int, block: Block, offset: int = 0) -> None:
        nbytes = self._places[buffer].type.nbytes if buffer < len(self._places) else Flag.nbytes
        old, self._blocks[buffer] = self._regions.get(buffer), block
        if old is None or old.handle != block.handle or old.offset != offset:
            self._regions[buffer] = Region(block.handle, offset, nbytes)
            for segment, launch in self._users.get(buffer, ()):
                segment.outdated.add(launch)

    def owned(self, contents: Contents) -> Contents:
        return self._device.copied(contents)

    def bind(self, slot: int, contents: Contents) -> None:
        """A host array may be only the start of the input."""
        if isinstance(contents, DeviceArray) and contents.device is self._device:
            self._set_buffer(slot, contents.block)
        else:
            if slot not in self._uploaded:
                self._uploaded[slot] = self._device.block(self._places[slot].type.nbytes)
            self._device.upload(self._uploaded[slot], np.asarray(contents))
            self._set_buffer(slot, self._uploaded[slot])
        self._stale.update(self._prepacks_of.get(slot, ()))

    def run(self) -> list[Contents]:
        outputs = self._allocate_outputs()
        self._run_prepacks()
        self._host.run(lambda: self._run_segments(self._main))
        return outputs

    def release(self, count: int) -> None:
        """A host array was copied when it was bound. The outputs' blocks may go to the pool."""
        for buffer in self._outputs:
            self._blocks.pop(buffer, None)

    def _allocate_outputs(self) -> list[Contents]:
        outputs = [self._device.empty(self._places[buffer].type) for buffer in self._outputs]
        for buffer, output in zip(self._outputs, outputs, strict=True):
            self._set_buffer(buffer, output.block)
        return list(outputs)

    def probe(self, arguments: Sequence[GuardedArray]) -> None:
        device, alignment = self._device, self._device.target.offset_bytes
        mirrors = []
        for buffer, (whole, _, start) in enumerate(arguments):
            mirrored = whole[start % alignment :]
            device.upload(block := device.block(mirrored.nbytes), mirrored)
            self._set_buffer(buffer, block, start - start % alignment)
            mirrors.append((block, mirrored))
        self._stale.update(range(len(self._prepacks)))
        self._run_prepacks()
        self._run_segments(self._main)
        for block, mirrored in mirrors:
            device.download(block, mirrored)

    def time(self, outputs: Sequence[Array], repeats: int) -> float:
        if any(buffer not in self._blocks for buffer in self._outputs):
            self._allocate_outputs()
        self._run_prepacks()
        self._set_buffer(self._halt_written, self._ignored.block)
        seconds = 0.0
        for segment in self._path(self._main):
            if batch := self._batch(segment):
                with self._device.driver():
                    seconds += batch.seconds(repeats)
            if segment.call:
                began = time.perf_counter()
                self._call(segment.call)
                seconds += time.perf_counter() - began
        self._set_buffer(self._halt_written, self._halt.block)
        return seconds

    def _run_prepacks(self) -> None:
        for number in sorted(self._stale):
            self._run_segments(self._prepacks[number])
        self._stale.clear()

    def _run_segments(self, segments: Sequence[_Segment]) -> None:
        for segment in self._path(segments):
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

    def _launch(self, unbound: _UnboundLaunch) -> Launch:
        regions = ((self._regions[buffer], skipped) for buffer, skipped in unbound.arguments)
        return Launch(
            unbound.code,
            tuple(Region(handle, at + by, nbytes - by) for (handle, at, nbytes), by in regions),
            unbound.after,
        )

    def _raise_failure(self, checks: Sequence[tuple[Step, Flag]]) -> None:
        try:
            if not self._halt.is_set():
                return
            failure, buffers, _ = next(step for step, has_failed in checks if has_failed.is_set())
            assert isinstance(failure, Failure)
            fail(failure, map(self._read, buffers[1:]))
        except BaseException:  # After an interrupt too, the next run must not find itself halted.
            self._halt.clear()
            raise

    def _call(self, step: Step) -> None:
        *operands, buffer = step.buffers
        result = self._unfinished.pop(buffer, None)
        if result is None:
            result = allocate(*self._places[buffer].type)
        if self._host.call(step, list(map(self._read, operands)), result):
            self._device.upload(self._blocks[buffer], result)
        else:
            self._unfinished[buffer] = result

    def _read(self, buffer: int) -> Array:
        place: Place = self._places[buffer]
        return self._device.download(self._blocks[buffer], allocate(*place.type))
