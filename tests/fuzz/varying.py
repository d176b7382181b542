"""Sizes that vary: the values that a plan is replayed at, and garbage in the memory beyond them."""

import functools
from unittest import mock

import numpy as np

from zyxc.backends.c.runtime.runner import CRunner
from zyxc.graph.sizes import callers
from zyxc.plan.varying import VaryingRunner

# For each replay, where in its range a symbol is. The largest is not last, so it leaves stale data.
EXTENTS = ("any", "any", "any", "largest", "least", "any")
_ATTEMPTS = 30
# Either is NaN in every float type. As integers they are -1, and nearly the largest.
_GARBAGE = ([0xFF, 0xFF], [0xFF, 0x7F])


def as_library():
    """Ops here compare sizes as zyxc's own do, and so leave no more guards than those."""
    return mock.patch.object(callers, "_LIBRARIES", (*callers._LIBRARIES, "tests"))


def values_of(random, every, guards, extent):
    """A value for each symbol, such that the guards hold. They always do for the examples."""

    def drawn(symbol, extent):
        low, high = symbol.low, symbol.high
        near_ends = np.clip([low, 1, 2, high - 1, high], low, high)
        anywhere = [random.choice(near_ends), *random.integers(low, high + 1, 2)]
        return int({"least": low, "largest": high}.get(extent, random.choice(anywhere)))

    for attempt in range(_ATTEMPTS):
        values = {x: drawn(x, extent if random.random() * 8 > attempt else "any") for x in every}
        if all(guard.holds(values) for guard in guards):
            return values
    return {symbol: symbol.example for symbol in every}


def own_arena(runner):
    """The memory of a C runner's intermediate values, which it shares no longer."""
    runner._take_arena()
    runner._arena.is_shared = False
    return runner._arena._block.memory


def poison(runner, replay):
    """Fill the padding of inputs with garbage, and on the CPU the arena, scratch and outputs."""
    fill = functools.partial(_filled, _GARBAGE[replay % 2])
    if isinstance(runner, VaryingRunner):
        for buffer in runner._buffers.values():
            fill(buffer)
        runner = runner._runner
    if isinstance(runner, CRunner):
        fill(own_arena(runner))
        for place, array in zip(runner._places, runner._arrays, strict=True):
            if place.kind == "arena" and array is not None:  # A sanitizer keeps them apart.
                fill(array)
        if not replay:
            runner._outputs = [(at, lambda new=new: fill(new())) for at, new in runner._outputs]


def _filled(pair, array):
    raw = array.reshape(-1).view(np.uint8)
    raw[::2], raw[1::2] = pair
    return array
