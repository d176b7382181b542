"""Measuring the most that a CPU can do: the roof of a roofline."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zyxc.backends.executable import Code, Executable, Form, Routine
from zyxc.backends.protocol import Backend
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.memory import CACHE_LINE

_FOOTPRINTS = [16 << (10 + 2 * step) for step in range(8)]  # 16 KiB to 256 MiB
_BYTES_IN_A_SAMPLE = 32 << 20
_ROUNDS_IN_A_SAMPLE = 400_000
_FEWEST_SAMPLES = 4
_SECONDS_FOR_EACH = 0.04
_STREAMS = 8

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


class Ceilings(NamedTuple):
    """With all threads at work."""

    flop_rate: float  # of F32 multiply-adds
    bandwidths: dict[int, float]  # bytes a second, when reading this many over and over

    def least_seconds(self, flop: int, nbytes: int) -> tuple[float, float]:
        """For the arithmetic alone, and for the traffic alone."""
        rates = [rate for footprint, rate in self.bandwidths.items() if footprint <= nbytes]
        return flop / self.flop_rate, nbytes / (
            rates[-1] if rates else max(self.bandwidths.values())
        )


# Not kept in the cache, where one busy moment would spoil every later report.
_measured: dict[str, Ceilings] = {}


def measure(backend: Backend, most_bytes: int) -> Ceilings:
    """The ceilings for kernels that move up to `most_bytes`."""
    least = backend.target.threads * _STREAMS * backend.target.vector_bytes
    usable = [footprint for footprint in _FOOTPRINTS if footprint >= least]
    footprints = [footprint for footprint in usable if footprint <= most_bytes] or usable[:1]
    if backend.fingerprint not in _measured:
        _measured[backend.fingerprint] = Ceilings(_flop_rate(backend), {})
    flop_rate, known = _measured[backend.fingerprint]
    known |= {each: _bandwidth(backend, each) for each in footprints if each not in known}
    return Ceilings(flop_rate, {each: known[each] for each in footprints})


def _flop_rate(backend: Backend) -> float:
    target = backend.target
    count = 3 * target.registers // 4
    source = _CHAINS.format(count=count, step="zx_fma(sums[c], factor, factor)")
    seconds = _best_seconds(backend, source, count, _ROUNDS_IN_A_SAMPLE)
    return 2 * (target.vector_bytes // 4) * count * _ROUNDS_IN_A_SAMPLE * target.threads / seconds


def _bandwidth(backend: Backend, footprint: int) -> float:
    stride = backend.target.threads * backend.target.vector_bytes
    vectors = footprint // stride // _STREAMS * _STREAMS
    rounds = max(1, _BYTES_IN_A_SAMPLE * backend.target.threads // footprint)
    source = _CHAINS.format(count=_STREAMS, step="sums[c] + data[at + c]")
    return vectors * stride * rounds / _best_seconds(backend, source, vectors, rounds)


def _best_seconds(backend: Backend, source: str, vectors: int, rounds: int) -> float:
    """`vectors` is the count for each thread."""
    threads, lanes = backend.target.threads, backend.target.vector_bytes // 4
    count = threads * vectors * lanes
    # The code reads whole aligned vectors, and a small array comes with no such promise.
    padded = np.ones(count + CACHE_LINE, np.float32)
    data = padded[-padded.ctypes.data % CACHE_LINE // padded.itemsize :][:count]
    inputs: list[Array] = [data, np.array([vectors, rounds], np.int64)]
    routine = Routine((Code(source, threads, support=()),))
    forms = [Form(data.shape, DType.F32), Form((2,), DType.I64)]
    runner = backend.load(Executable.of_routine(routine, forms, [Form((threads,), DType.F32)]))
    for slot, array in enumerate(inputs):
        runner.bind(slot, array)
    results = [np.empty(threads, np.float32)]
    samples: list[float] = []
    while len(samples) < _FEWEST_SAMPLES or sum(samples) < _SECONDS_FOR_EACH:
        samples.append(runner.time(results, 1))
    return min(samples)
