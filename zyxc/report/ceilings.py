"""Measuring the most that a device can do: the roof of a roofline."""

from __future__ import annotations

from typing import NamedTuple

from zyxc.backends.protocol import Backend
from zyxc.report.meters import meter_for

_FOOTPRINTS = [16 << (10 + 2 * step) for step in range(8)]  # 16 KiB to 256 MiB


class Ceilings(NamedTuple):
    """With all threads at work."""

    flop_rate: float  # of F32 multiply-adds
    bandwidths: dict[int, float]  # bytes a second, when reading this many over and over

    def least_seconds(self, flop: int, nbytes: int) -> tuple[float, float]:
        """For the arithmetic alone, and for the traffic alone."""
        rates = [rate for footprint, rate in self.bandwidths.items() if footprint <= nbytes]
        bandwidth = rates[-1] if rates else max(self.bandwidths.values())
        return flop / self.flop_rate, nbytes / bandwidth


# Not kept in the cache, where one busy moment would spoil every later report.
_measured: dict[str, Ceilings] = {}


def measure(backend: Backend, most_bytes: int) -> Ceilings:
    """The ceilings for kernels that move up to `most_bytes`."""
    meter = meter_for(backend)
    usable = [footprint for footprint in _FOOTPRINTS if footprint >= meter.least_bytes]
    footprints = [footprint for footprint in usable if footprint <= most_bytes] or usable[:1]
    if backend.fingerprint not in _measured:
        _measured[backend.fingerprint] = Ceilings(meter.flop_rate(), {})
    flop_rate, known = _measured[backend.fingerprint]
    known |= {each: meter.bandwidth(each) for each in footprints if each not in known}
    return Ceilings(flop_rate, {each: known[each] for each in footprints})
