"""Quantities in the unit that suits them."""

import math


def duration(seconds: float) -> str:
    """
    >>> [duration(seconds) for seconds in (3.14e-8, 4.2e-5, 0.0009999, 0.0125, 3)]
    ['31.4 ns', '42 µs', '1 ms', '12.5 ms', '3 s']
    """
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def size(nbytes: float) -> str:
    """
    >>> size(0), size(1000), size(1536), size(5 << 30)
    ('0 B', '1000 B', '1.5 KiB', '5 GiB')
    """
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def decimal(amount: float, unit: str) -> str:
    """
    >>> decimal(3.61e11, "FLOP/s")
    '361 GFLOP/s'
    """
    return _scaled(amount, 1000, tuple(prefix + unit for prefix in ("", "k", "M", "G", "T")))


def _scaled(amount: float, step: int, units: tuple[str, ...]) -> str:
    if not math.isfinite(amount):
        return "unknown"
    power = 0
    while round(amount) >= step and power + 1 < len(units):
        amount, power = amount / step, power + 1
    return f"{amount:.0f} {units[power]}" if amount >= 100 else f"{amount:.3g} {units[power]}"
