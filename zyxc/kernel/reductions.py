"""Reductions: grouping them into passes, splitting them (as in split-K), and their CPU loops."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from zyxc.graph.host.memory import CACHE_LINE
from zyxc.graph.ops import TRANSCENDENTAL, Op
from zyxc.kernel.emitter import Emitter
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.computation import (
    Apply,
    Computation,
    Element,
    Expression,
    Guarded,
    Output,
    Reduce,
    is_live,
    walk,
)
from zyxc.kernel.ir.index import ZERO, LiveAxis, Variable, ceil_div, fixed, ravel, volume
from zyxc.kernel.ir.loops import Buffer, Intrinsic, Space, Value
from zyxc.kernel.loop_nests import WHOLE, Share, loop_nest, per_vector, vector_loop
from zyxc.kernel.template import LoopModule

SUM_BLOCK = 512  # steps that one float accumulator takes before it is added to a second one
_UNROLLED_OPERATIONS = 320
_CACHED_ROW = 8192  # elements
_STREAMED_BYTES, _AHEAD_BYTES = 32 << 10, 1024

# For each reduction, one accumulator per unrolled vector.
_Accumulators: TypeAlias = dict[Reduce, list[Value]]


class Pass(NamedTuple):
    """One loop over the reduction axes. A softmax, for example, takes three."""

    reductions: list[Reduce]
    outputs: list[Output]

    @property
    def roots(self) -> list[Expression]:
        factors = (factor for reduction in self.reductions for factor in reduction.factors)
        return [*factors, *(output.value for output in self.outputs)]

    @property
    def sums_floats(self) -> bool:
        return any(each.combine is Op.ADD and each.dtype.is_float for each in self.reductions)


def passes_of(computation: Computation) -> list[Pass]:
    ready: dict[Expression, int] = {}  # the first pass in which a value can be used
    for expression in computation.expressions:
        is_whole = isinstance(expression, Reduce) and not expression.is_scan
        ready[expression] = max((ready[part] for part in expression.parts), default=0) + is_whole
    passes: dict[int, Pass] = {}
    for reduction in computation.reductions:
        number = ready[reduction] if reduction.is_scan else ready[reduction] - 1
        passes.setdefault(number, Pass([], [])).reductions.append(reduction)
    # Outputs wait for the last pass, since one of them may overwrite an input.
    if outputs := list(filter(computation.is_per_step, computation.outputs)):
        last = max([*passes, *(ready[output.value] for output in outputs)])
        passes.setdefault(last, Pass([], [])).outputs.extend(outputs)
    return [passes[number] for number in sorted(passes)]


def split_reductions(
    computation: Computation, part: Variable, order: Sequence[Variable], module: LoopModule
) -> tuple[list[Output], Computation]:
    """Split each reduction along `part`, as split-K does.

    Returns the outputs that store the partial results, and the computation that combines them and
    runs the epilogue.
    """
    outputs, swapped = [], dict[Expression, Expression]()
    for reduction in computation.reductions:
        size = part.extent * volume(order)
        buffer = Buffer(f"parts{len(module.workspaces)}", reduction.dtype, size, Space.WORKSPACE)
        module.workspaces.append(buffer)
        partial = Element(reduction.dtype, buffer, ravel([part, *order]))
        outputs.append(Output(partial, reduction))
        swapped[reduction] = Reduce(partial.dtype, reduction.combine, (partial,), frozenset([part]))
    epilogue = Computation(computation.parallel_axes, (), tuple(computation.epilogue))
    return outputs, epilogue.rewritten(computation.parallel_axes, [part], {}, swapped)


def accumulate(builder: Builder, into: Reduce, total: Value, factors: Sequence[Value]) -> Value:
    if len(factors) == 1:
        return builder.apply(into.combine, total, factors[0])
    if into.dtype.is_float:
        return builder.apply(Intrinsic.FMA, *factors, total)
    return builder.apply(Op.ADD, total, builder.apply(Op.MUL, *factors))


def is_short(computation: Computation, unroll: int) -> bool:
    """Whether the reduction loops can be unrolled whole."""
    axes = computation.reduction_axes
    operations = volume(axes) * len(computation.expressions) * unroll
    return operations <= _UNROLLED_OPERATIONS and not any(isinstance(x, LiveAxis) for x in axes)


def unroll_factors(
    vector: Variable, axes: Sequence[Variable], lanes: int, unroll: int
) -> dict[Variable, int]:
    """For the other reduction axes. They fill what a short vectorized one leaves of `unroll`."""
    room = 1 if isinstance(vector, LiveAxis) else max(1, unroll // ceil_div(vector.extent, lanes))
    factors = dict.fromkeys((axis for axis in axes if axis is not vector), 1)
    for axis in reversed(factors):
        factors[axis] = 1 if isinstance(axis, LiveAxis) else math.gcd(axis.extent, room)
        room //= factors[axis]
    return factors


def _streamed_by(computation: Computation, vector: Variable | None) -> list[Element]:
    """The matrices of products with a vector. Each element is read once, from main memory."""
    products = (x for each in computation.reductions if len(each.factors) > 1 for x in each.factors)
    return [
        each
        for each in walk(products if vector else ())
        if isinstance(each, Element) and not each.parts and each.buffer.nbytes >= _STREAMED_BYTES
        if vector and each.index.stride(vector) == 1 and each.axes >= {*computation.parallel_axes}
    ]


class RowReducer:
    """Emits a computation's passes over one row, which is one point of the parallel axes."""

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
        # The vectorized axis is either a reduction axis, which goes innermost, or a parallel one.
        self._vector_axis = vector if vector in computation.reduction_axes else None
        self._loops = sorted(computation.reduction_axes, key=lambda axis: axis is vector)
        self._is_ordered = computation.is_ordered
        may_unroll = share.parts == 1 and not self._vector_axis
        self._is_unrolled = (may_unroll and is_short(computation, unroll)) or not self._loops
        self._cached = self._cache_shared_functions()
        self._streams = _streamed_by(computation, self._vector_axis)

    def _cache_shared_functions(self) -> dict[Expression, tuple[Pass, Element]]:
        """Costly values that several passes need: the first such pass, and their buffer."""
        first_use: dict[Expression, Pass] = {}
        cached: dict[Expression, tuple[Pass, Element]] = {}
        size = volume(self._loops)
        for current in self._passes if size <= _CACHED_ROW else ():
            for value in walk(current.roots, lambda inner: isinstance(inner, Reduce | Guarded)):
                is_costly = isinstance(value, Apply) and value.op in TRANSCENDENTAL
                if is_costly and self._vector_axis in value.axes and value not in cached:
                    first = first_use.setdefault(value, current)
                    if first is not current:
                        buffer = self._builder.local("row", value.dtype, size)
                        cached[value] = first, Element(value.dtype, buffer, ravel(self._loops))
        return cached

    def run(self, emitters: list[Emitter]) -> None:
        """Make every reduction known to `emitters`, and write the outputs of each step."""
        builder = self._builder
        blank = Emitter(builder, emitters[0].lanes)
        for current in self._passes:
            totals = self._new_accumulators(current, emitters)
            if blocking := self._blocking(current, blank.lanes):
                cut, blocks = blocking
                for outer in loop_nest(blank, self._loops[:cut], self._share):
                    with builder.loop("block", blocks) as block:
                        share = Share(block, blocks).within(WHOLE if cut else self._share)
                        partial = self._new_accumulators(current, emitters)
                        for steps in self._steps(emitters, outer, self._loops[cut:], share):
                            self._step(current, steps, partial)
                        for each in current.reductions:
                            for total, part in zip(totals[each], partial[each], strict=True):
                                builder.assign(total, builder.apply(each.combine, total, part))
            else:
                for steps in self._steps(emitters, blank, self._loops, self._share):
                    self._step(current, steps, totals)
            for reduction in current.reductions:
                self._combine(reduction, emitters, totals[reduction])

    def _new_accumulators(self, current: Pass, emitters: list[Emitter]) -> _Accumulators:
        builder, copies = self._builder, self._unroll if self._vector_axis else len(emitters)
        lanes = emitters[0].lanes
        starts = {x: builder.identity(x.combine, x.dtype, lanes) for x in current.reductions}
        return {each: [builder.mutable(starts[each]) for _ in range(copies)] for each in starts}

    def _blocking(self, current: Pass, lanes: int) -> tuple[int, int] | None:
        """A long float sum is blocked for accuracy: which loop to cut, and the block count."""
        counts = [
            ceil_div(axis.extent, lanes * self._unroll if axis is self._vector_axis else 1)
            for axis in self._loops
        ]
        limit = max(SUM_BLOCK, math.isqrt(math.prod(counts)))
        counts[:1] = [ceil_div(count, self._share.parts) for count in counts[:1]]
        may_block = current.sums_floats and not self._is_ordered
        for cut in reversed(range(len(counts))) if may_block else ():
            if (steps := math.prod(counts[cut:])) > limit:
                return cut, min(counts[cut], ceil_div(steps, limit))
        return None

    def _steps(
        self, emitters: list[Emitter], outer: Emitter, loops: list[Variable], share: Share
    ) -> Iterator[list[Emitter]]:
        if self._is_unrolled:
            for values in itertools.product(*(map(fixed, range(axis.extent)) for axis in loops)):
                yield [emitter.at(dict(zip(loops, values, strict=True))) for emitter in emitters]
        elif vector := self._vector_axis:
            factors = unroll_factors(vector, loops, outer.lanes, self._unroll)
            strips = [x if n == 1 else Variable(x.name, x.extent // n) for x, n in factors.items()]
            for step in loop_nest(outer, strips, share):
                starts = (step.axes[x] * n for x, n in zip(strips, factors.values(), strict=True))
                choices = [
                    [x + at for at in range(n)]
                    for x, n in zip(starts, factors.values(), strict=True)
                ]
                rows = [
                    emitters[0].at({**step.axes, **dict(zip(factors, values, strict=True))})
                    for values in itertools.product(*choices)
                ]
                if len(rows) > 1:
                    yield [
                        x for row in rows for x in per_vector(row, [vector], ZERO, vector.extent)
                    ]
                else:
                    yield from vector_loop(
                        rows[0], vector, self._unroll, WHOLE if strips else share
                    )
        else:
            for step in loop_nest(outer, loops, share):
                yield [emitter.at(step.axes) for emitter in emitters]

    def _step(self, current: Pass, steps: list[Emitter], totals: _Accumulators) -> None:
        builder = self._builder
        for element in self._streams:
            self._prefetch(element, steps)
        if len(steps) > 1 and not self._cached:
            Emitter.share_guards(steps, current.roots)
        for copy, emitter in enumerate(steps):
            for value, (first, element) in self._cached.items():
                if first is current:
                    emitter.write([Output(element, value)])
                elif self._passes.index(first) < self._passes.index(current):
                    emitter.known[value] = emitter.value(element)
            for reduction in current.reductions:
                total = totals[reduction][copy]
                factors = [emitter.value(factor) for factor in reduction.factors]
                after = accumulate(builder, reduction, total, factors)
                if isinstance(axis := self._vector_axis, LiveAxis):
                    after = builder.apply(Op.WHERE, emitter.value(is_live(axis)), after, total)
                builder.assign(total, emitter.mask(after, total) if self._vector_axis else after)
                if reduction.is_scan:
                    emitter.known[reduction] = after
            emitter.write(current.outputs)

    def _prefetch(self, element: Element, steps: list[Emitter]) -> None:
        itemsize, first = element.dtype.itemsize, steps[0].address(element)
        span = max((step.address(element) - first).offset for step in steps) + steps[0].lanes
        for offset in range(0, min(span, len(steps) * steps[0].lanes), CACHE_LINE // itemsize):
            self._builder.prefetch(element.buffer, first + (offset + _AHEAD_BYTES // itemsize))

    def _combine(self, reduction: Reduce, emitters: list[Emitter], totals: list[Value]) -> None:
        builder = self._builder
        results = [builder.snapshot(total) for total in totals]
        if self._vector_axis:
            total = builder.reduce_pairwise(reduction.combine, results)
            results = [builder.reduce_lanes(reduction.combine, total)]
        for emitter, result in zip(emitters, results, strict=True):
            emitter.known[reduction] = result
