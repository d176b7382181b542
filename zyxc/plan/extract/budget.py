"""A memory budget in extraction: prices on stored bytes, which favour fused and tiled kernels."""

import functools
from collections.abc import Callable, Iterator, Sequence

from zyxc.plan.fusion.candidates import Candidate

# What a plan's stored bytes cost in all, as a share of its time.
_PRICES = 0.3, 10.0


def memory_prices(
    chosen: Sequence[Candidate], seconds: float
) -> Iterator[Callable[[Candidate], float]]:
    """Penalties to extract with, given a plan that is too large and its time."""
    per_byte = seconds / max(1, sum(map(_stored, chosen)))
    # A value that shares its kernel with others cannot be computed again apart from them.
    yield functools.partial(_by_products, _PRICES[-1] * per_byte)
    for price in _PRICES:
        yield functools.partial(_all_stored, price * per_byte)


def _stored(candidate: Candidate) -> int:
    return candidate.runs * sum(value.nbytes for value in candidate.outputs)


def _all_stored(per_byte: float, candidate: Candidate) -> float:
    return per_byte * _stored(candidate)


def _by_products(per_byte: float, candidate: Candidate) -> float:
    sizes = sorted(value.nbytes for value in candidate.outputs)
    return 0.0 if candidate.is_tiled else per_byte * candidate.runs * sum(sizes[:-1])
