"""Microbenchmarks of a device's peak FMA rate and read bandwidth."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from zyxc.backends.executable import Code, Executable, Routine
from zyxc.backends.protocol import Backend
from zyxc.graph.dtypes import Array, DType, as_dtype
from zyxc.graph.host.memory import CACHE_LINE
from zyxc.graph.node import TensorType
from zyxc.graph.ops import Op
from zyxc.kernel.cpu.target import Target
from zyxc.kernel.gpu.grid import grid
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.ir.loops import Access, Buffer, Intrinsic, LoopKernel, Space
from zyxc.kernel.template import LoopModule

_BYTES_PER_SAMPLE = 32 << 20
_ROUNDS_PER_SAMPLE = 400_000
_MIN_SAMPLES = 4
_MIN_SECONDS = 0.04
_STREAMS = 8
_GROUPS_PER_UNIT, _GPU_LANES, _GPU_ROUNDS = 16, 4, 1024

# Independent chains fill every pipeline. The arguments are data, two counts and the results.
_CHAINS = """void kernel(void **args, int thread, int threads) {{
  const long long vectors = ((long long *)args[1])[0], rounds = ((long long *)args[1])[1];
  const zx_f32 *data = (zx_f32 *)args[0] + thread * vectors, factor = data[0] * 0.5f;
  zx_f32 sums[{count}];
  _Pragma("GCC unroll 32") for (int c = 0; c < {count}; c++) sums[c] = data[0] + (float)c;
  for (long long round = 0; round < rounds; round++)
    for (long long at = 0; at < vectors; at += {count}) {{
      _Pragma("GCC unroll 32") for (int c = 0; c < {count}; c++) sums[c] = {step};
    }}
  _Pragma("GCC unroll 32") for (int c = 1; c < {count}; c++) sums[0] += sums[c];
  ((float *)args[2])[thread] = sums[0][0];
}}
"""


def microbenchmark_for(backend: Backend) -> _CpuMicrobenchmark | _GpuMicrobenchmark:
    if isinstance(target := backend.target, GpuTarget):
        return _GpuMicrobenchmark(backend, target)
    return _CpuMicrobenchmark(backend, target)


class _CpuMicrobenchmark:
    def __init__(self, backend: Backend, target: Target) -> None:
        self._backend, self._target = backend, target
        self._stride = target.threads * target.vector_bytes
        self.min_bytes = _STREAMS * self._stride

    def flop_rate(self) -> float:
        count = 3 * self._target.registers // 4
        source = _CHAINS.format(count=count, step="zx_fma(sums[c], factor, factor)")
        flop = 2 * self._stride // 4 * count * _ROUNDS_PER_SAMPLE
        return flop / self._seconds(source, count, _ROUNDS_PER_SAMPLE)

    def bandwidth(self, footprint: int) -> float:
        vectors = footprint // self._stride // _STREAMS * _STREAMS
        rounds = max(1, _BYTES_PER_SAMPLE * self._target.threads // footprint)
        source = _CHAINS.format(count=_STREAMS, step="sums[c] + data[at + c]")
        return vectors * self._stride * rounds / self._seconds(source, vectors, rounds)

    def _seconds(self, source: str, vectors: int, rounds: int) -> float:
        """`vectors` is the count for each thread."""
        threads, count = self._target.threads, vectors * self._stride // 4
        # The code uses aligned vector loads, and NumPy does not align small arrays that far.
        padded = np.ones(count + CACHE_LINE, np.float32)
        data = padded[-padded.ctypes.data % CACHE_LINE // padded.itemsize :][:count]
        inputs: list[Array] = [data, np.array([vectors, rounds], np.int64)]
        routine = Routine((Code(source, threads, support=()),))
        return _best_seconds(self._backend, routine, inputs, threads)


class _GpuMicrobenchmark:
    def __init__(self, backend: Backend, target: GpuTarget) -> None:
        self._backend = backend
        self._groups = _GROUPS_PER_UNIT * target.units
        self._threads = min(256, target.group_threads)
        self._width = self._groups * self._threads * _GPU_LANES  # elements, one vector a thread
        self.min_bytes = min(4 * self._width, _BYTES_PER_SAMPLE)

    def flop_rate(self) -> float:
        return 2 * _STREAMS * _GPU_ROUNDS * self._width / self._seconds(1, _GPU_ROUNDS)

    def bandwidth(self, footprint: int) -> float:
        trips = max(1, min(footprint, 4 * _BYTES_PER_SAMPLE) // (4 * self._width))
        return 4 * trips * self._width / self._seconds(trips, 0)

    def _seconds(self, trips: int, rounds: int) -> float:
        """Each thread reads `trips` vectors, then takes a few chains through `rounds` steps."""
        data = Buffer("data", DType.F32, trips * self._width, Space.INPUT)
        results = Buffer("results", DType.F32, self._width // _GPU_LANES, Space.OUTPUT)
        with grid(module := LoopModule(), self._groups, self._threads) as thread:
            builder, own = thread.builder, thread.group * self._threads + thread.number
            total = builder.mutable(builder.constant(0, DType.F32, _GPU_LANES))
            with builder.loop("trip", trips) as trip:
                access = Access(data, trip * self._width + own * _GPU_LANES, _GPU_LANES)
                vector = builder.load(access, _GPU_LANES)
                builder.assign(total, builder.apply(Op.ADD, total, vector))
            starts = (builder.constant(at, DType.F32) for at in range(_STREAMS if rounds else 0))
            chains = [builder.mutable(builder.apply(Op.ADD, total, start)) for start in starts]
            with builder.loop("round", max(1, rounds), unroll=4):
                for chain in chains:
                    builder.assign(chain, builder.apply(Intrinsic.FMA, chain, total, total))
            for chain in chains:
                builder.assign(total, builder.apply(Op.ADD, total, chain))
            builder.store(Access(results, own), builder.reduce_lanes(Op.ADD, total))
        routine = self._backend.render(LoopKernel((data, results), tuple(module.functions)))
        inputs = [np.full(data.size, 0.5, np.float32)]
        return _best_seconds(self._backend, routine, inputs, results.size)


def _best_seconds(backend: Backend, routine: Routine, inputs: Sequence[Array], count: int) -> float:
    """The shortest time of a kernel that writes `count` results."""
    types = [TensorType(array.shape, as_dtype(array.dtype)) for array in inputs]
    runner = backend.load(Executable.of_routine(routine, types, [TensorType((count,), DType.F32)]))
    for slot, array in enumerate(inputs):
        runner.bind(slot, array)
    results = [np.empty(count, np.float32)]
    samples: list[float] = []
    while len(samples) < _MIN_SAMPLES or sum(samples) < _MIN_SECONDS:
        samples.append(runner.time(results, 1))
    return min(samples)
