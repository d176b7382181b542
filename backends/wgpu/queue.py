"""Submitting work to a device, and timing it."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import lib

from zyxc.backends.gpu.driver import MAX_PENDING
from zyxc.graph.dtypes import Array

_STAMPS, _STAMP_BYTES = 2, 16
_MAX_STAGED_BYTES = 16 << 20


class Dispatch(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    arguments: wgpu.GPUBindGroup
    groups: tuple[int, ...]


class Queue:
    def __init__(self, device: wgpu.GPUDevice) -> None:
        self._device = device
        self._pending = self._staged_bytes = 0
        self.has_clock = "timestamp-query" in device.features
        if self.has_clock:
            self._stamps = device.create_query_set(type="timestamp", count=_STAMPS)
            self._ticks = device.create_buffer(size=_STAMP_BYTES, usage="QUERY_RESOLVE | COPY_SRC")
            # wgpu's Python interface gives ticks, but not their length.
            self._tick_seconds = 1e-9 * lib.wgpuQueueGetTimestampPeriod(device.queue._internal)

    def submit(self, encoder: wgpu.GPUCommandEncoder) -> None:
        commands = encoder.finish()
        if self._pending >= MAX_PENDING:
            self.wait()
        self._device.queue.submit([commands])
        self._pending += 1

    def write(self, buffer: wgpu.GPUBuffer, offset: int, contents: Array | bytes) -> None:
        """wgpu keeps a copy of each write until work that was submitted after it has ended."""
        self._device.queue.write_buffer(buffer, offset, contents)
        self._staged_bytes += len(contents)
        if self._staged_bytes >= _MAX_STAGED_BYTES:
            self._staged_bytes = 0
            self.submit(self._device.create_command_encoder())
            self.wait()

    def wait(self) -> None:
        self._device.queue.on_submitted_work_done_sync()
        self._pending = 0

    def read(self, buffer: wgpu.GPUBuffer, nbytes: int) -> memoryview:
        self._pending = 0
        return memoryview(self._device.queue.read_buffer(buffer, 0, nbytes))

    def encoded(
        self, dispatches: Iterable[Dispatch], timed: bool = False
    ) -> wgpu.GPUCommandEncoder:
        encoder, stamps = self._device.create_command_encoder(), None
        if timed:
            stamps = wgpu.ComputePassTimestampWrites(
                query_set=self._stamps, beginning_of_pass_write_index=0, end_of_pass_write_index=1
            )
        work = encoder.begin_compute_pass(timestamp_writes=stamps)
        for pipeline, arguments, groups in dispatches:
            work.set_pipeline(pipeline)
            work.set_bind_group(0, arguments)
            work.dispatch_workgroups(*groups)
        work.end()
        return encoder

    def seconds(self, dispatches: Iterable[Dispatch]) -> float:
        """By the device's clock, or by the host's if that is missing or stood still."""
        encoder = self.encoded(dispatches, timed=self.has_clock)
        self.wait()
        began = time.perf_counter()
        self.submit(encoder)
        self.wait()
        elapsed = time.perf_counter() - began
        if not self.has_clock:
            return elapsed
        encoder = self._device.create_command_encoder()
        encoder.resolve_query_set(self._stamps, 0, _STAMPS, self._ticks, 0)
        self.submit(encoder)
        first, last = np.frombuffer(self.read(self._ticks, _STAMP_BYTES), np.uint64).tolist()
        return float((last - first) * self._tick_seconds) if last > first else elapsed
