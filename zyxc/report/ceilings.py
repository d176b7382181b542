"""The ceilings of the roofline model: a device's measured peak FLOP rate and bandwidths."""

from typing import NamedTuple

from zyxc.backends.protocol import Backend
from zyxc.report.microbenchmarks import microbenchmark_for

_FOOTPRINTS = [16 << (10 + 2 * step) for step in range(8)]  # 16 KiB to 256 MiB


class Ceilings(NamedTuple):
    """Measured on all threads."""

    flop_rate: float  # of F32 multiply-adds
    bandwidths: dict[int, float]  # bytes per second, by the size of the working set

    def min_seconds(self, flop: int, nbytes: int) -> tuple[float, float]:
        """Lower bounds on a kernel's time, from its arithmetic and from its memory traffic."""
        rates = [rate for footprint, rate in self.bandwidths.items() if footprint <= nbytes]
        bandwidth = rates[-1] if rates else max(self.bandwidths.values())
        return flop / self.flop_rate, nbytes / bandwidth


# Not kept in the cache, where one busy moment would spoil every later report.
_measured: dict[str, Ceilings] = {}


def measure(backend: Backend, max_bytes: int) -> Ceilings:
    """The ceilings for kernels that move up to `max_bytes`."""
    benchmark = microbenchmark_for(backend)
    usable = [footprint for footprint in _FOOTPRINTS if footprint >= benchmark.min_bytes]
    footprints = [footprint for footprint in usable if footprint <= max_bytes] or usable[:1]
    if backend.fingerprint not in _measured:
        _measured[backend.fingerprint] = Ceilings(benchmark.flop_rate(), {})
    flop_rate, known = _measured[backend.fingerprint]
    known |= {each: benchmark.bandwidth(each) for each in footprints if each not in known}
    return Ceilings(flop_rate, {each: known[each] for each in footprints})
