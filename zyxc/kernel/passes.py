"""Reductions: how many trips through the reduced axes they take, and the loops of each trip."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from zyxc.graph.ops import TRANSCENDENTAL, Op, identity
from zyxc.kernel.builder import Builder
from zyxc.kernel.computation import (
    Apply,
    Computation,
    Element,
    Expression,
    Fold,
    Guarded,
    Output,
    walk,
)
from zyxc.kernel.index import Variable, ceil_div, fixed, ravel, volume
from zyxc.kernel.loops import Buffer, Intrinsic, Space, Value
from zyxc.kernel.nest import WHOLE, Share, nest, sweep
from zyxc.kernel.site import Site
from zyxc.kernel.template import Built

_SUM_BLOCK = 512  # steps that one float accumulator takes before it is added to a second one
_UNROLLED_OPERATIONS = 320
_CACHED_ROW = 8192  # elements

# For each fold, one accumulator per vector that is handled side by side.
_Accumulators: TypeAlias = dict[Fold, list[Value]]


class Pass(NamedTuple):
    """One trip through the reduced axes."""

    folds: list[Fold]
    outputs: list[Output]

    @property
    def roots(self) -> list[Expression]:
        factors = (factor for fold in self.folds for factor in fold.factors)
        return [*factors, *(output.value for output in self.outputs)]


def passes_of(computation: Computation) -> list[Pass]:
    ready: dict[Expression, int] = {}  # the first pass in which a value can be used
    for expression in computation.expressions:
        is_whole = isinstance(expression, Fold) and not expression.is_running
        ready[expression] = max((ready[part] for part in expression.parts), default=0) + is_whole
    passes: dict[int, Pass] = {}
    for fold in computation.folds:
        passes.setdefault(ready[fold] - (not fold.is_running), Pass([], [])).folds.append(fold)
    # Outputs wait for the last pass, since one of them may overwrite an input.
    if outputs := list(filter(computation.is_per_step, computation.outputs)):
        last = max([*passes, *(ready[output.value] for output in outputs)])
        passes.setdefault(last, Pass([], [])).outputs.extend(outputs)
    return [passes[number] for number in sorted(passes)]


def split_folds(
    computation: Computation, part: Variable, order: Sequence[Variable], built: Built
) -> tuple[list[Output], Computation]:
    """Outputs that keep each `part` of the folds, and the computation that finishes from them."""
    outputs, swapped = [], dict[Expression, Expression]()
    for fold in computation.folds:
        size = part.extent * volume(order)
        buffer = Buffer(f"parts{len(built.workspaces)}", fold.dtype, size, Space.WORKSPACE)
        built.workspaces.append(buffer)
        kept = Element(fold.dtype, buffer, ravel([part, *order]))
        outputs.append(Output(kept, fold))
        swapped[fold] = Fold(fold.dtype, fold.combine, (kept,), frozenset([part]))
    remaining = tuple(out for out in computation.outputs if not computation.is_per_step(out))
    finish = Computation(computation.kept, (), remaining)
    return outputs, finish.rewritten(computation.kept, [part], {}, swapped)


def accumulated(builder: Builder, fold: Fold, total: Value, factors: Sequence[Value]) -> Value:
    if len(factors) == 1:
        return builder.apply(fold.combine, total, factors[0])
    if fold.dtype.is_float:
        return builder.apply(Intrinsic.FMA, *factors, total)
    return builder.apply(Op.ADD, total, builder.apply(Op.MUL, *factors))


class Row:
    """Writes the passes of a computation, for sites that stand at some kept position."""

    def __init__(
        self,
        computation: Computation,
        builder: Builder,
        vector: Variable | None,
        unroll: int,
        share: Share,
    ) -> None:
        self._passes = passes_of(computation)
        self._builder = builder
        self._share = share
        self._unroll = unroll
        # The lanes lie either along one reduced axis, then the innermost, or across rows.
        self._along = vector if vector in computation.reduced else None
        self._loops = sorted(computation.reduced, key=lambda axis: axis is vector)
        self._is_ordered = computation.is_ordered
        operations = volume(self._loops) * len(computation.expressions) * unroll
        self._is_unrolled = (
            share.parts == 1 and not self._along and operations <= _UNROLLED_OPERATIONS
        ) or not self._loops
        self._cached = self._cache_shared_functions()

    def _cache_shared_functions(self) -> dict[Expression, tuple[Pass, Element]]:
        """The costly values that several passes need: the first of those, and where it is kept."""
        first_use: dict[Expression, Pass] = {}
        cached: dict[Expression, tuple[Pass, Element]] = {}
        size = volume(self._loops)
        for current in self._passes if size <= _CACHED_ROW else ():
            for value in walk(current.roots, lambda inner: isinstance(inner, Fold | Guarded)):
                is_costly = isinstance(value, Apply) and value.op in TRANSCENDENTAL
                if is_costly and self._along in value.axes and value not in cached:
                    first = first_use.setdefault(value, current)
                    if first is not current:
                        buffer = self._builder.local("row", value.dtype, size)
                        cached[value] = first, Element(value.dtype, buffer, ravel(self._loops))
        return cached

    def run(self, sites: list[Site]) -> None:
        """Make every fold known at `sites`, and write the outputs that have reduced axes."""
        builder = self._builder
        blank = Site(builder, sites[0].lanes)
        for current in self._passes:
            totals = self._fresh(current, sites)
            if blocking := self._blocking(current, blank.lanes):
                cut, blocks = blocking
                for outer in nest(blank, self._loops[:cut], self._share):
                    with builder.loop("block", blocks) as block:
                        share = Share(block, blocks).within(WHOLE if cut else self._share)
                        partial = self._fresh(current, sites)
                        for steps in self._steps(sites, outer, self._loops[cut:], share):
                            self._advance(current, steps, partial)
                        for fold in current.folds:
                            for total, part in zip(totals[fold], partial[fold], strict=True):
                                builder.assign(total, builder.apply(fold.combine, total, part))
            else:
                for steps in self._steps(sites, blank, self._loops, self._share):
                    self._advance(current, steps, totals)
            for fold in current.folds:
                self._finish(fold, sites, totals[fold])

    def _fresh(self, current: Pass, sites: list[Site]) -> _Accumulators:
        builder, copies = self._builder, self._unroll if self._along else len(sites)
        starts = {
            fold: builder.constant(identity(fold.combine, fold.dtype), fold.dtype, sites[0].lanes)
            for fold in current.folds
        }
        return {fold: [builder.mutable(starts[fold]) for _ in range(copies)] for fold in starts}

    def _blocking(self, current: Pass, lanes: int) -> tuple[int, int] | None:
        """For a long float sum: which loop is cut into blocks, and into how many."""
        is_sum = any(fold.combine is Op.ADD and fold.dtype.is_float for fold in current.folds)
        counts = [
            ceil_div(axis.extent, lanes * self._unroll if axis is self._along else 1)
            for axis in self._loops
        ]
        limit = max(_SUM_BLOCK, math.isqrt(math.prod(counts)))
        for cut in reversed(range(len(counts))) if is_sum and not self._is_ordered else ():
            if (steps := math.prod(counts[cut:])) > limit:
                return cut, min(counts[cut], ceil_div(steps, limit))
        return None

    def _steps(
        self, sites: list[Site], outer: Site, loops: list[Variable], share: Share
    ) -> Iterator[list[Site]]:
        if self._is_unrolled:
            for values in itertools.product(*(map(fixed, range(axis.extent)) for axis in loops)):
                yield [site.at(dict(zip(loops, values, strict=True))) for site in sites]
        elif self._along:
            for step in nest(outer, loops[:-1], share):
                inner_share = share if len(loops) == 1 else WHOLE
                yield from sweep(sites[0].at(step.axes), self._along, self._unroll, inner_share)
        else:
            for step in nest(outer, loops, share):
                yield [site.at(step.axes) for site in sites]

    def _advance(self, current: Pass, steps: list[Site], totals: _Accumulators) -> None:
        builder = self._builder
        for copy, site in enumerate(steps):
            for value, (first, element) in self._cached.items():
                if first is current:
                    site.write([Output(element, value)])
                elif self._passes.index(first) < self._passes.index(current):
                    site.known[value] = site.value(element)
            for fold in current.folds:
                total = totals[fold][copy]
                after = accumulated(builder, fold, total, [site.value(f) for f in fold.factors])
                builder.assign(total, site.mask(after, total) if self._along else after)
                if fold.is_running:
                    site.known[fold] = after
            site.write(current.outputs)

    def _finish(self, fold: Fold, sites: list[Site], totals: list[Value]) -> None:
        builder = self._builder
        results = [builder.snapshot(total) for total in totals]
        if self._along:
            while len(results) > 1:
                pairs = zip(results[::2], results[1::2], strict=True)
                results = [builder.apply(fold.combine, *pair) for pair in pairs]
            results = [builder.fold_lanes(fold.combine, results[0])]
        for site, result in zip(sites, results, strict=True):
            site.known[fold] = result
