"""What a kernel must compute on made-up inputs, according to the interpreter."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Sequence

import numpy as np

from zyxc.graph.dtypes import Array, DType, as_dtype
from zyxc.graph.interpreter import interpret
from zyxc.graph.program import Program
from zyxc.tune import samples
from zyxc.tune.rounding import Limits, radii

_ULPS = 32
_ENOUGH_ORDINARY = 0.6
_SAMPLE = 1024


class Example:
    """Inputs, and the outputs expected of them, with axes in the program's order."""

    def __init__(self, program: Program, name: str, draw: samples.Draw) -> None:
        self._program = dataclasses.replace(program, checks=(), updates=())
        self.name = name
        self.inputs = samples.inputs_for(program, draw)
        began = time.monotonic()
        self.expected = interpret(self._program, self.inputs)
        self.seconds = time.monotonic() - began

    @property
    def ordinary(self) -> float:
        """The share of finite values in the output that has fewest."""
        with np.errstate(all="ignore"):
            return min((float(np.isfinite(e).mean()) for e in self.expected if e.size), default=1)

    def mismatch(self, outputs: Sequence[Array]) -> str | None:
        """Describes a value among `outputs` that rounding cannot explain, if there is one."""
        for number, (got, expected) in enumerate(zip(outputs, self.expected, strict=True)):
            if _differs(got, expected, 0.0).any():
                # Radii are slow to work out, and few kernels need them.
                wrong = _differs(got, expected, self._radii[number])
                if wrong.any():
                    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                    return (
                        f"on {self.name} inputs, {wrong.sum()} of the {wrong.size} elements of "
                        f"output {number} differ; at {list(at)} it has {got[at]} for {expected[at]}"
                    )
        return None

    @functools.cached_property
    def _radii(self) -> list[Array]:
        return radii(self._program, self.inputs)


def examples_for(program: Program, is_strict: bool) -> list[Example]:
    """The first one is fit for timing."""
    tried = []
    for name, draw in samples.DYADIC.items():
        tried.append(Example(program, name, draw))
        if tried[-1].ordinary >= _ENOUGH_ORDINARY:
            break
    further = samples.STRICT.items() if is_strict else ()
    return [
        max(tried, key=lambda example: example.ordinary),
        *(Example(program, name, draw) for name, draw in further),
    ]


def _differs(got: Array, expected: Array, radius: Array | float) -> Array:
    dtype = as_dtype(expected.dtype)
    if dtype is DType.Bool:  # Any byte but 0 and 1 is wrong, although NumPy reads it as True.
        got, expected = got.view(np.uint8), expected.view(np.uint8)
    with np.errstate(all="ignore"):
        differs = np.asarray(got != expected)
        if dtype.is_float and differs.any():
            got, expected = (x.astype(dtype.accumulator.numpy, copy=False) for x in (got, expected))
            epsilon, smallest, _ = Limits.of(dtype)
            size = np.abs(expected)
            allowed = (1 if dtype.is_half else _ULPS) * epsilon * (size + _typical(size)) + smallest
            is_close = np.isfinite(expected) & (np.abs(got - expected) <= allowed + 2 * radius)
            differs &= ~(is_close | (np.isnan(got) & np.isnan(expected)))
    return np.asarray(differs & np.isfinite(radius))


def _typical(sizes: Array) -> float:
    """A size that most values exceed, so that a few huge ones excuse nothing."""
    sample = sizes.reshape(-1)[:: sizes.size // _SAMPLE | 1]
    finite = np.sort(sample[np.isfinite(sample)])
    return float(finite[finite.size // 4]) if finite.size else 0.0
