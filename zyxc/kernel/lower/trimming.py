"""Trimming a computation's loops to the sizes that vary, so that its work follows them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.ops import Op, identity
from zyxc.graph.sizes.masks import Limit
from zyxc.kernel.emitter import Emitter
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.computation import (
    Apply,
    Computation,
    Computed,
    Element,
    Expression,
    IndexValue,
    Literal,
    Output,
    walk,
)
from zyxc.kernel.ir.index import ZERO, Index, LiveAxis, Parameter, Variable, minimum
from zyxc.kernel.ir.loops import Buffer, Function, used_by
from zyxc.kernel.ir.loops import walk as statements
from zyxc.kernel.lower.indexing import Position


def size_in(buffer: Buffer, bound: int) -> Index:
    """The size that a scalar argument holds. It is clamped, since loops trust it."""
    value: Expression = Element(DType.I32, buffer, ZERO)
    for op, end in ((Op.MAX, 0), (Op.MIN, bound)):
        value = Apply(DType.I32, op, (value, Literal(DType.I32, end)))
    return Computed("size", bound + 1, value).index


def margins(
    position: Position, limits: Iterable[Limit], sizes: Callable[[Any], Index]
) -> tuple[Index, ...]:
    """None of these is negative where the limits hold."""
    return tuple(sizes(x.size) - 1 - position[x.axis] // x.stride % x.extent for x in limits)


def bind_computed(function: Function) -> None:
    """Start the function by computing the parameters that it uses."""
    builder = Builder()

    @functools.cache
    def bind(parameter: Computed) -> None:
        indices = (index for part in walk([parameter.value]) for index in part.indices)
        bind_all(variable for index in indices for variable in index.variables)
        builder.set(parameter, Emitter(builder, 1).value(parameter.value))

    def bind_all(used: Iterable[object]) -> None:
        for each in used:
            if isinstance(each, Computed):
                bind(each)

    bind_all(each for statement in statements(function.body) for each in used_by(statement))
    function.body[:0] = builder.function.body


def trimmed(computation: Computation) -> Computation:
    """With a `LiveAxis` for each axis whose end is unneeded or masked, and without those masks."""
    outputs = computation.outputs
    if not any(isinstance(each, Computed) for each in computation.parameters):
        return computation
    axes: dict[Variable, Variable] = {}
    implied: set[Index] = set()
    for axis in (*computation.parallel_axes, *computation.reduction_axes):
        first, *others = list(_margins_along(computation, axis)) or [()]
        for margin in (x for x in first if all(x in each for each in others)):
            stop = margin + axis.index + 1
            if all(isinstance(variable, Parameter) for variable in stop.variables):
                old, stop = axes.get(axis, axis), stop.clamped(0, axis.extent)
                ends = (old.start, minimum(old.stop, stop)) if isinstance(old, LiveAxis) else None
                axes[axis] = LiveAxis(axis.name, axis.extent, *(ends or (ZERO, stop)))
                implied.add(margin)
    bare = tuple(Output(replace(target, needed=()), value) for target, value in outputs)
    parallel, reduction = (
        [axes.get(axis, axis) for axis in each]
        for each in (computation.parallel_axes, computation.reduction_axes)
    )
    aliases: dict[Expression, Expression] = {}
    for each in computation.expressions:
        if isinstance(each, Apply) and _margin(each) in implied:
            aliases[each] = each.operands[1]
        elif isinstance(each, Element) and each.needed:
            aliases[each] = replace(each, needed=())
    values: Mapping[Variable, Index] = {old: new.index for old, new in axes.items()}
    return replace(computation, outputs=bare).rewritten(
        parallel, reduction, values, aliases=aliases
    )


def _margins_along(computation: Computation, axis: Variable) -> Iterator[Sequence[Index]]:
    """For each thing that a step along `axis` does, the margins beyond which it has no effect."""
    if axis in computation.parallel_axes:
        yield from (target.needed for target, _ in computation.outputs)
        return
    for each in (each for each in computation.reductions if not each.is_scan):
        yield from (_masked_by(factor, each.combine) for factor in each.factors)
    for target, value in filter(computation.is_per_step, computation.outputs):
        if isinstance(value, Apply) and value.parts[:1] and _is_same(value.parts[0], target):
            yield _masked_by(value.operands[-1], value.op)  # a scatter's update
        else:
            yield target.needed


def _is_same(value: Expression, target: Element) -> bool:
    return isinstance(value, Element) and value.buffer is target.buffer


def _masked_by(value: Expression, combine: Op) -> list[Index]:
    """The margins of the masks that give `value` the identity of `combine`."""
    found, dtype = [], value.dtype
    while isinstance(value, Apply) and combine in (Op.ADD, Op.MUL, Op.MAX, Op.MIN):
        if value.op is Op.CAST and value.operands[0].dtype.accumulator is dtype:
            (value,) = value.operands
            continue
        margin, fill = _margin(value), value.operands[-1]
        if not (margin and isinstance(fill, Literal)):
            break
        if from_bits(fill.bits, fill.dtype).item() != identity(combine, dtype):
            break
        found.append(margin)
        value = value.operands[1]
    return found


def _margin(mask: Apply) -> Index | None:
    """Of `where(index < size, value, fill)`."""
    match mask.op, mask.operands[0]:
        case Op.WHERE, Apply(op=Op.LT, operands=(IndexValue(index=at), IndexValue(index=size))):
            return size - 1 - at
    return None
