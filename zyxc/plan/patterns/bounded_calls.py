"""Calling a pattern's kernel at the bounds of sizes that vary, on inputs padded with zeros."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from zyxc.egraph import Operand, Pattern
from zyxc.egraph.match.patterns import instantiate, traced
from zyxc.graph import build
from zyxc.graph.checks import ERRORS
from zyxc.graph.dtypes import Array, DType, to_bits
from zyxc.graph.interpreter import interpret
from zyxc.graph.node import Node, Shape, ancestors, constant
from zyxc.graph.ops import Callee, CallResult, Op, Pad, Slice
from zyxc.graph.program import Program
from zyxc.graph.sizes.masks import UNUSED, Limit
from zyxc.graph.sizes.padding import PaddedProgram, padded
from zyxc.graph.sizes.symbols import Derived, Size, Symbol, maximum, minimum, most, same, value_of
from zyxc.kernel.lower.liveness import Masks
from zyxc.plan.patterns.occurrences import Occurrence, Probes, at_sizes
from zyxc.tune.verify import samples

_PADDING_TRIED = 5  # elements along each axis
_EPSILON = {2: 2.0**-7, 4: 2.0**-23, 8: 2.0**-52}  # by a float's bytes


class BoundedCall(NamedTuple):
    """How the kernel is called at an occurrence."""

    reference: Program  # at the bounds. Its last inputs are any live sizes.
    shapes: list[Shape]  # of the outputs, as they vary
    fill: int  # of the padding of integers
    sizes: list[Any]  # the live sizes that the kernel is told
    smaller: tuple[int, ...]  # values of those, to check it at

    def outputs(self, occurrence: Occurrence, given: Sequence[Node]) -> list[Node]:
        """The reference's outputs for the `given` inputs, from a call site of fixed shapes."""
        entry, pairs = occurrence.entry, zip(given, occurrence.operands, strict=True)
        inputs = [_padded(_reshaped(x, like.shape), self.fill) for x, like in pairs]
        inputs += (constant(size, (), DType.I32) for size in self.sizes)
        callee = Callee(entry.name, self.reference.digest, occurrence.scalars, entry.is_forced)
        found = []
        for at, y in enumerate(instantiate(self.reference, inputs)):
            result = CallResult(callee, at, lambda *_: {})
            marked = Node(Op.CALL_SITE, (y, *inputs), y.shape, y.dtype, result)
            found.append(_cropped(marked, self.shapes[at]))
        return found


def _reshaped(x: Node, shape: Shape) -> Node:
    return x if same(x.shape, shape) else Node(Op.RESHAPE, (x,), shape, x.dtype)


def _padded(x: Node, fill: int) -> Node:
    bits = to_bits(fill if x.dtype.is_integer else 0, x.dtype)
    for axis, size in _varying(x.shape):
        shape = build.resized(x.shape, axis, most(size))
        x = Node(Op.PAD, (x,), shape, x.dtype, Pad(axis, 0, 1, bits))
    return x


def _cropped(x: Node, shape: Shape) -> Node:
    for axis, size in _varying(shape):
        x = Node(Op.SLICE, (x,), build.resized(x.shape, axis, size), x.dtype, Slice(axis, 0, 1))
    return x


def _varying(shape: Shape) -> Iterator[tuple[int, Any]]:
    return ((axis, size) for axis, size in enumerate(shape) if isinstance(size, Size))


def at_bounds(operands: Sequence[Operand]) -> tuple[Operand, ...]:
    return tuple(Operand(tuple(map(most, x.shape)), x.dtype) for x in operands)


def bounded_call(occurrence: Occurrence, probes: Probes) -> BoundedCall | str:
    """Or else what stands in its way."""
    pattern, operands, scalars = occurrence.entry.pattern, occurrence.operands, occurrence.scalars
    # Padding leaves holes in a product of sizes, but a kernel gets such an axis without them.
    symbols = {size: _as_one(size) for x in operands for _, size in _varying(x.shape)}
    sizes = {symbol: size for size, symbol in symbols.items() if symbol}
    renamed: dict[Any, Any] = {size: Size.of(symbol) for symbol, size in sizes.items()}
    dense = [Operand(tuple(renamed.get(n, n) for n in x.shape), x.dtype) for x in operands]
    large, small = ({**at, **{s: value_of(n, at) for s, n in sizes.items()}} for at in probes)
    general, fixed = traced(pattern, dense, scalars), traced(pattern, at_bounds(dense), scalars)
    if not (general and fixed and all(x.holds(large) and x.holds(small) for x in general.guards)):
        return "its reference does not take every size"
    whole = padded(general)
    shapes = [general.instructions[at].shape for at in general.outputs]
    results = [
        each.instructions[at].shape for each in (fixed, whole.program) for at in each.outputs
    ]
    has_holes = any(_as_one(size) for shape in shapes for _, size in _varying(shape))
    if has_holes or results != [tuple(map(most, shape)) for shape in shapes] * 2:
        return "the sizes of its outputs do not follow those of its inputs"

    shapes = [tuple(_substituted(size, sizes) for size in shape) for shape in shapes]
    if not symbols:
        return BoundedCall(fixed, shapes, 0, [], ())
    # A reference may refuse zeros, as a division does.
    zeros = [np.zeros(each.shape, each.dtype.numpy) for each in fixed.inputs]
    fill = 0 if samples.passes_checks(fixed, zeros) else 1
    if occurrence.entry.takes_live_sizes:
        reference, told = _with_live_sizes(general, whole)
        smaller = tuple(value_of(size, small) for size in told)
        told = [_substituted(size, sizes) for size in told]
        return BoundedCall(reference, shapes, fill, told, smaller)
    if not all(guard.holds({x: x.high for x in large}) for guard in general.guards):
        return "its reference does not take the largest sizes"
    if _reads_sizes(whole) or not _ignores_padding(pattern, dense, small, scalars, fill):
        return "padding would change its results"
    return BoundedCall(fixed, shapes, fill, [], ())


def _as_one(size: Size) -> Symbol | None:
    """A symbol for a product of sizes."""
    (atoms, *others) = size.terms
    if others or len(atoms) < 2:
        return None
    return Symbol(str(size), max(0, size.low), size.high, value_of(size))


def _substituted(size: Any, sizes: Mapping[Symbol, Size]) -> Any:
    if isinstance(size, Symbol):
        return sizes.get(size, Size.of(size))
    if isinstance(size, Derived):
        op = {"//": operator.floordiv, "min": minimum, "max": maximum}[size.op]
        return op(_substituted(size.left, sizes), _substituted(size.right, sizes))
    terms = size.terms.items() if isinstance(size, Size) else [((), size)]
    return sum(c * math.prod(_substituted(x, sizes) for x in atoms) for atoms, c in terms)


def _with_live_sizes(general: Program, whole: PaddedProgram) -> tuple[Program, list[Any]]:
    """The padded reference, which takes each size that it or an argument has, and those sizes."""
    count, fixed = general.input_count, whole.program
    arguments = [general.instructions[at].shape for at in (*range(count), *general.outputs)]
    told = [size for shape in arguments for _, size in _varying(shape)]
    told = list(dict.fromkeys([*told, *(size for size in whole.sizes if isinstance(size, Size))]))
    slots = {size: slot for slot, size in enumerate(told, count)}
    inputs = [build.placeholder(at, x.shape, x.dtype) for at, x in enumerate(fixed.inputs[:count])]
    inputs += (build.placeholder(slot, (), DType.I32) for slot in slots.values())
    scalars = (
        build.cast(inputs[slots[size]], x.dtype) if size in slots else constant(UNUSED, (), x.dtype)
        for size, x in zip(whole.sizes, fixed.inputs[count:], strict=True)
    )
    nodes = fixed.nodes([*inputs[:count], *scalars])
    program = fixed.rebuilt(nodes, inputs, [nodes[at] for at in fixed.outputs], {}, ())
    live = tuple(
        (at, tuple(Limit(axis, 1, most(size), slots[size]) for axis, size in _varying(shape)))
        for at, shape in zip((*range(count), *program.outputs), arguments, strict=True)
    )
    bounds = tuple((slot, most(size)) for size, slot in slots.items())
    return replace(program, sizes=bounds, live=live), told


def _reads_sizes(whole: PaddedProgram) -> bool:
    """Whether its outputs depend on a size, other than by a mask that zeros might stand in for."""
    program, nodes = whole.program, whole.program.nodes()
    masks = Masks.of(program, nodes)
    reads = set(nodes[len(whole.inputs) : program.input_count])
    outputs = [nodes[at] for at in program.outputs]
    for node in ancestors(outputs):
        is_harmless = node in masks.unused or any(masks.filled(node, 0))
        if not reads.isdisjoint(node.inputs[1:2] if is_harmless else node.inputs):
            reads.add(node)
    return not reads.isdisjoint(outputs)


def _ignores_padding(
    pattern: Pattern, operands: Sequence[Operand], small: Any, scalars: Sequence[float], fill: int
) -> bool:
    """Tried on numbers, since only arithmetic shows that the terms that padding adds are zero."""
    exact, bounds = at_sizes(operands, small), at_bounds(operands)
    grown = [
        Operand(tuple(np.minimum(np.add(x.shape, _PADDING_TRIED), most.shape).tolist()), x.dtype)
        for x, most in zip(exact, bounds, strict=True)
    ]
    live = traced(pattern, exact, scalars)
    wide = traced(pattern, grown, scalars) or traced(pattern, bounds, scalars)
    if not (live and wide):
        return False
    for draw in (samples.DYADIC["small"], samples.DYADIC["positive"], samples.STRICT["normal"]):
        inputs = samples.inputs_for(live, draw)
        filled = [np.full(x.shape, fill * x.dtype.is_integer, x.dtype.numpy) for x in wide.inputs]
        for whole, part in zip(filled, inputs, strict=True):
            _corner(whole, part)[...] = part
        try:
            pairs = zip(interpret(wide, filled), interpret(live, inputs), strict=True)
        except tuple(ERRORS.values()):
            return False
        if not all(_is_close(_corner(found, wanted), wanted) for found, wanted in pairs):
            return False
    return True


def _corner(whole: Array, like: Array) -> Array:
    corner: Any = (*map(slice, like.shape), ...)
    return np.asarray(whole[corner])


def _is_close(found: Array, wanted: Array) -> bool:
    if wanted.dtype.kind in "iub":
        return bool(np.array_equal(found, wanted))
    a, b = found.astype(np.float64), wanted.astype(np.float64)
    slack = 16 * _EPSILON[wanted.itemsize] * np.abs(b[np.isfinite(b)]).max(initial=0)
    return bool(np.allclose(a, b, 0, slack, equal_nan=True))
