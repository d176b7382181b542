"""Where patterns occur in a program whose sizes vary.

The matcher knows only exact sizes, and padding would hide matches behind masks. So the program is
matched at a large and at a small size, and a match that is the same at both is taken to be general.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from zyxc.egraph import Operand, explore
from zyxc.egraph.match.patterns import traced
from zyxc.egraph.partial import output_positions
from zyxc.graph.node import Node, Shape
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.graph.sizes.binding import Values, specialized
from zyxc.graph.sizes.symbols import Size, exact_quotient, most, symbols_in, value_of
from zyxc.plan.options import Options
from zyxc.plan.patterns.registry import RegisteredPattern

_SMALL = 3  # At fewer, axes look broadcast and rules simplify reductions away.
_MAX_TRIED = 4096


class Occurrence(NamedTuple):
    entry: RegisteredPattern
    inputs: tuple[int | None, ...]  # instructions; None for a value that only a rule has made
    operands: tuple[Operand, ...]  # the inputs as the reference takes them
    scalars: tuple[float, ...]
    outputs: tuple[tuple[int, int], ...]  # (position among the reference's, instruction)
    is_general: bool = True  # or else it was found at some sizes only


class Probes(NamedTuple):
    """Sizes that pass the program's guards."""

    large: Values
    small: Values

    @classmethod
    def of(cls, program: Program) -> Probes:
        return cls(_probe(program, is_large=True), _probe(program, is_large=False))


def _probe(program: Program, is_large: bool) -> Values:
    """Where they can, the symbols differ from each other and leave no axis short."""
    steps = (step for each in program.with_bodies() for step in each.instructions)
    sizes = {size for step in steps for size in step.shape if isinstance(size, Size)}
    values = {symbol: symbol.example for symbol in program.symbols}
    for count, symbol in enumerate(program.symbols):
        taken = list(values.values())[:count]
        own = [size for size in sizes if symbol in symbols_in(size)]
        every = range(symbol.low, symbol.high + 1)
        for value in every[:: -1 if is_large else 1][:_MAX_TRIED]:
            tried = values | {symbol: value}
            if (
                value not in taken
                and all(guard.holds(tried) for guard in program.guards)
                and all(value_of(size, tried) >= min(_SMALL, most(size)) for size in own)
            ):
                values = tried
                break
    return values


def at_sizes(operands: Sequence[Operand], values: Values | None = None) -> tuple[Operand, ...]:
    """By default, at the examples."""
    return tuple(Operand(tuple(value_of(n, values) for n in x.shape), x.dtype) for x in operands)


def occurrences(
    program: Program, entries: Sequence[RegisteredPattern], probes: Probes, options: Options
) -> list[Occurrence]:
    """Outside its bodies: calls, then general matches, then the rest. None share an output."""
    examples = {symbol: symbol.example for symbol in probes.large}
    large = _matches(program, probes.large, entries, options)
    usual = large if examples == probes.large else _matches(program, examples, entries, options)
    small = _matches(program, probes.small, entries, options) if large else []
    general = (_general(program, probes, *pair) for pair in itertools.product(large, small))
    others = (each._replace(is_general=False) for each in usual)
    found, taken = [], set[int]()
    for each in (*_calls(program, entries), *filter(None, general), *others):
        if outputs := tuple(pair for pair in each.outputs if pair[1] not in taken):
            found.append(each._replace(outputs=outputs))
            taken.update(at for _, at in outputs)
    return found


def _calls(program: Program, entries: Sequence[RegisteredPattern]) -> Iterator[Occurrence]:
    named, calls = {entry.name: entry for entry in entries}, dict[Any, list[tuple[int, int]]]()
    for callee, inputs, position, value in program.call_sites:
        calls.setdefault((callee, inputs), []).append((position, value))
    for (callee, inputs), outputs in calls.items():
        operands = tuple(Operand(*program.instructions[at][2:4]) for at in inputs)
        entry = named.get(callee.pattern)
        reference = entry and traced(entry.pattern, at_sizes(operands), callee.scalars)
        if entry and reference and reference.digest == callee.digest:
            yield Occurrence(entry, inputs, operands, callee.scalars, tuple(outputs))


def _matches(
    program: Program, values: Values, entries: Sequence[RegisteredPattern], options: Options
) -> list[Occurrence]:
    named, nodes = {entry.name: entry for entry in entries}, specialized(program, values).nodes()
    patterns = [pattern for entry in entries for pattern in entry.searched]
    roots = [nodes[at] for at in program.results]
    graph = explore(nodes, roots, options.disable, patterns=patterns, math=options.math)
    position = {graph.canonical.get(x): at for at, x in reversed(list(enumerate(nodes)))}

    def source(value: Node) -> int | None:
        while value not in position and value.op is Op.RESHAPE:
            (value,) = value.inputs
        return position.get(value)

    found = []
    for pattern, inputs, scalars, outputs, operands in graph.matches:
        pairs = zip(output_positions(pattern), outputs, strict=True)
        own = tuple((number, position[value]) for number, value in pairs if value in position)
        entry = named[pattern.name]
        found.append(Occurrence(entry, tuple(map(source, inputs)), operands, scalars, own))
    return sorted(found, key=lambda each: not each.entry.is_forced)


def _general(
    program: Program, probes: Probes, large: Occurrence, small: Occurrence
) -> Occurrence | None:
    """The two as one, with sizes that vary, if nothing else differs between them."""
    if large._replace(operands=()) != small._replace(operands=()):
        return None
    operands = []
    for at, one, other in zip(large.inputs, large.operands, small.operands, strict=True):
        if at is None:
            return None
        shape = _folded(program.instructions[at].shape, one.shape, other.shape, probes)
        if shape is None:
            return None
        operands.append(Operand(shape, one.dtype))
    return large._replace(operands=tuple(operands))


def _folded(whole: Shape, large: Shape, small: Shape, probes: Probes) -> Shape | None:
    """The reshape of `whole` that has these shapes at the probes."""
    known = {tuple(value_of(size, values) for values in probes): size for size in whole}
    trailing = [
        known.get((a, b), a if a == b else None) for a, b in zip(large[1:], small[1:], strict=True)
    ]
    sizes = [size for size in trailing if size is not None]
    if len(sizes) < len(trailing) or not math.prod(map(most, sizes)):
        return None
    leading = exact_quotient(math.prod(whole), math.prod(sizes))
    return None if leading is None else (leading, *sizes)[: len(large)]
