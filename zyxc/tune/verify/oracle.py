"""The test oracle: the interpreter's outputs on sample inputs, and the comparison with them."""

from __future__ import annotations

import functools
import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from zyxc.graph.dtypes import Array, DType, as_dtype
from zyxc.graph.interpreter import evaluate
from zyxc.graph.program import Program
from zyxc.graph.transforms.slicing import Span
from zyxc.kernel.lower.fused_op import Tolerance
from zyxc.tune.verify import samples
from zyxc.tune.verify.chunking import ChunkedProgram
from zyxc.tune.verify.error_bounds import (
    ChunkedBounds,
    Limits,
    bound_of,
    large_intermediates,
    noisy_bound_of,
)

Oracle: TypeAlias = Callable[[list[Array]], list[Array]]

_ULPS = 32
_MIN_FINITE_SHARE = 0.6
_SAMPLE = 1024


class Example:
    """Inputs, and the outputs expected of them, with axes in the program's order."""

    def __init__(
        self,
        program: Program,
        name: str,
        draw: samples.Draw | samples.EdgeCase,
        oracle: Oracle | None = None,
    ) -> None:
        self._program, self._oracle = program, oracle
        self._draw = draw
        self._case = draw if isinstance(draw, samples.EdgeCase) else samples.EdgeCase(draw)
        self.name = name
        self.is_edge_case = isinstance(draw, samples.EdgeCase)
        self.seconds = 0.0  # that the interpreter took, once `expected` is known

    @functools.cached_property
    def inputs(self) -> list[Array]:
        return samples.inputs_for(self._program, self._draw)

    @functools.cached_property
    def expected(self) -> list[Array]:
        inputs, began = self.inputs, time.monotonic()
        chunked = ChunkedProgram[Array](
            self._program,
            lambda _, instruction, operands: evaluate(instruction, operands),
            lambda first, second, axis: np.concatenate((first, second), axis),
        )
        expected = [
            np.asarray(each, order="C") for each in (self._oracle or chunked.outputs)(inputs)
        ]
        self.seconds = time.monotonic() - began
        return expected

    def forget(self, *, keep_results: bool = False) -> None:
        """Free the arrays, which are made again when they are needed."""
        for name in ("inputs",) if keep_results else ("inputs", "expected", "_known_bounds"):
            vars(self).pop(name, None)

    def of(self, program: Program) -> Example:
        """The example for another program on the same inputs."""
        other = Example(program, self.name, self._draw)
        other.inputs = self.inputs
        return other

    @property
    def finite_share(self) -> float:
        """The share of finite values in the output that has fewest."""
        with np.errstate(all="ignore"):
            return min((float(np.isfinite(e).mean()) for e in self.expected if e.size), default=1)

    def mismatch(self, outputs: Sequence[Array], tolerance: Tolerance | None = None) -> str | None:
        """Describes a value among `outputs` that rounding cannot explain, if there is one."""
        for number, (got, expected) in enumerate(zip(outputs, self.expected, strict=True)):
            wrong, is_counted = self._wrong(number, got, tolerance)
            if wrong.any():
                at, count = _first(wrong), f"{'' if is_counted else 'up to '}{wrong.sum()}"
                beyond = " by more than the tolerance" if tolerance else ""
                return (
                    f"on {self.name} inputs, {count} of the {wrong.size} elements of output "
                    f"{number} differ{beyond}; at {list(at)} it has {got[at]} for {expected[at]}"
                )
        return None

    def _wrong(self, number: int, got: Array, tolerance: Tolerance | None) -> tuple[Array, bool]:
        """The wrong elements, and whether all are certain. The first one always is.

        Error bounds are slow, so each kind is computed only if the one before leaves a difference.
        """
        expected = self.expected[number]
        # Rows of zeros must not make the other rows' tolerance tighter than it is without them.
        quartiles = _quartiles(expected[expected != 0] if self._case.zero_rows else expected)

        def differs(bound: Array | float, block: Any = ...) -> Array:
            return _differs(got[block], expected[block], bound, quartiles, tolerance)

        wrong = differs(0.0)
        if self.is_edge_case:  # Where the reference itself breaks down, a kernel may do better.
            wrong &= np.isfinite(expected)
        if wrong.any():
            wrong &= differs(self._known_bounds[number])
        if not (wrong.any() and large_intermediates(self._program)):
            return wrong, True

        def analyse(spans: Sequence[Span]) -> None:
            block: Any = (*(slice(span.start, span.start + span.length) for span in spans), ...)
            self._known_bounds[number][block] = bound = self._bounds().full(number, spans)
            wrong[block] &= differs(bound, block)

        first = _first(wrong)
        analyse([Span(axis, at, 1) for axis, at in enumerate(first)])
        if wrong[first]:
            return wrong, wrong.sum() == 1
        if wrong.any():
            analyse(_bounding_box(wrong))
        return wrong, True

    def _bounds(self) -> ChunkedBounds:
        propagate = noisy_bound_of if self._case.is_offset else bound_of
        return ChunkedBounds(self._program, self.inputs, propagate)

    @functools.cached_property
    def _known_bounds(self) -> list[Array]:
        """The lower bounds at first. Full ones replace them, and so serve the next schedule too."""
        return [np.array(each) for each in self._bounds().lower()]


def _first(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def _bounding_box(mask: Array) -> list[Span]:
    axes = set(range(mask.ndim))
    hits = {axis: np.flatnonzero(mask.any(tuple(axes - {axis}))) for axis in sorted(axes)}
    return [Span(axis, int(at[0]), int(at[-1] - at[0]) + 1) for axis, at in hits.items()]


def examples_for(program: Program, is_strict: bool, oracle: Oracle | None = None) -> list[Example]:
    """The examples to check a kernel on. The first is also used for timing."""
    tried = []
    for name, draw in samples.DYADIC.items():
        tried.append(Example(program, name, draw, oracle))
        if tried[-1].finite_share >= _MIN_FINITE_SHARE:
            break
    examples = [max(tried, key=lambda example: example.finite_share)]
    if is_strict:
        examples += [Example(program, name, draw) for name, draw in samples.STRICT.items()]
        examples += edge_examples(program)
    return examples


def edge_examples(program: Program) -> list[Example]:
    """The edge cases, except those on which the program raises, since their results are unused."""
    return [
        Example(program, name, case)
        for name, case in samples.edge_cases(program).items()
        if not program.checks or samples.passes_checks(program, samples.inputs_for(program, case))
    ]


@functools.cache
def check_digest() -> str:
    """A digest of the samples and tolerances, so that a verdict holds only for the same check."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _differs(
    got: Array,
    expected: Array,
    bound: Array | float,
    quartiles: tuple[float, float],
    tolerance: Tolerance | None,
) -> Array:
    """`quartiles` stand in for the size of the terms that may have cancelled in an element."""
    dtype = as_dtype(expected.dtype)
    if dtype is DType.Bool:  # Any byte but 0 and 1 is wrong, although NumPy reads it as True.
        got, expected = got.view(np.uint8), expected.view(np.uint8)
    with np.errstate(all="ignore"):
        differs = np.asarray(got != expected)
        if dtype.is_float and differs.any():
            got, expected = (x.astype(dtype.accumulator.numpy, copy=False) for x in (got, expected))
            epsilon, smallest, _ = Limits.of(dtype)
            # The lower quartile, so that a few huge values do not widen the tolerance.
            size = np.abs(expected) + quartiles[0]
            allowed = (1 if dtype.is_half else _ULPS) * epsilon * size + smallest
            if tolerance:
                allowed += tolerance.atol + tolerance.rtol * (np.abs(expected) + quartiles[1])
            is_close = np.isfinite(expected) & (np.abs(got - expected) <= allowed + 2 * bound)
            differs &= ~(is_close | (np.isnan(got) & np.isnan(expected)))
    return np.asarray(differs & np.isfinite(bound))


def _quartiles(values: Array) -> tuple[float, float]:
    """The lower and the upper one of the finite magnitudes."""
    with np.errstate(all="ignore"):
        sample = np.abs(values.flat[:: values.size // _SAMPLE | 1].astype(np.float64))
    finite = np.sort(sample[np.isfinite(sample)])
    if not finite.size:
        return 0.0, 0.0
    return float(finite[finite.size // 4]), float(finite[3 * finite.size // 4])
