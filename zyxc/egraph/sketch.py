"""A pattern's example in all its forms: the outline by which candidates are found."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.egraph.engine import empty_engine
from zyxc.egraph.ordering import acyclic_forms, needed_in_order
from zyxc.egraph.patterns import Operand, Pattern, traced
from zyxc.egraph.rulefiles import RuleFile
from zyxc.egraph.saturation import Saturation
from zyxc.egraph.terms import constant_text
from zyxc.graph.dtypes import DType, from_bits
from zyxc.graph.ops import TRANSCENDENTAL, Op
from zyxc.graph.program import Instruction

# Ways back from a constant to the scalar that a reference made it from, the most direct first.
_INVERSES: tuple[Callable[[float], float], ...] = (
    lambda c: c,
    lambda c: -c,
    lambda c: 1 / c,
    lambda c: 1 - c,
    lambda c: c - 1,
    lambda c: c + 1,
    lambda c: c * 2,
    lambda c: c / 2,
    lambda c: c * c,
    lambda c: 1 / (c * c),
    math.sqrt,
    math.exp,
)
# Scalars are nudged apart by this much, so that each can be told from every other constant.
_NUDGE = 0.0437
# No rule makes or removes these, so a graph without one cannot hold a pattern with it.
_LANDMARKS = (TRANSCENDENTAL - {Op.POW}) | {Op.SQRT, Op.CONTRACT, Op.GATHER, Op.SCATTER, Op.SCAN}


class Guess(NamedTuple):
    """A value for a scalar. Of two guesses, the lesser is the more direct."""

    inverse: int
    value: float


@dataclass
class Sketch:
    operands: list[Operand]
    width: int  # the number of arguments
    forms: dict[int, list[Instruction]]
    outputs: list[int]
    # The arguments that each class depends on: inputs by slot, and then scalars.
    arguments: dict[int, frozenset[int]]
    # For a constant made from a scalar: which argument that is, and which of `_INVERSES` undoes it.
    origins: dict[int, tuple[int, int]]
    landmarks: frozenset[Op]


_sketches: weakref.WeakKeyDictionary[Pattern, tuple[Hashable, Sketch]] = weakref.WeakKeyDictionary()


def sketch_of(pattern: Pattern, files: tuple[RuleFile, ...], disable: frozenset[str]) -> Sketch:
    rules, sketch = _sketches.get(pattern, (None, None))
    if sketch is None or rules != (files, disable):
        sketch = _drawn(pattern, files, disable)
        _sketches[pattern] = (files, disable), sketch
    return sketch


def guess(inverse: int, bits: int, dtype: DType) -> Guess | None:
    """The scalar that gives a constant, if `inverse` is the way back."""
    value = float(from_bits(bits, dtype))
    if not inverse and value == value:
        return Guess(0, float(constant_text(bits, dtype)))  # 0.1, and not 0.10000000149
    try:
        return Guess(inverse, _INVERSES[inverse](value))
    except (ArithmeticError, ValueError):
        return None


def _drawn(pattern: Pattern, files: tuple[RuleFile, ...], disable: frozenset[str]) -> Sketch:
    given = [argument for argument in pattern.example if not isinstance(argument, Operand)]
    scalars = [
        (value if value and math.isfinite(value) else 0.5) * (1 - _NUDGE) ** order
        for order, value in enumerate(given, 1)
    ]
    program = traced(pattern, pattern.operands, scalars) if scalars else None
    if program is None:
        program, scalars = pattern.program, given
    nodes = program.nodes()
    with empty_engine(files, disable) as engine:
        saturation = Saturation(engine, nodes)
        saturation.saturate(matching=True)
        classes = saturation.classes()
    outputs = [classes.of[saturation.numbers[nodes[at]]] for at in program.outputs]
    forms = acyclic_forms(classes, {})

    arguments: dict[int, frozenset[int]] = {}
    origins: dict[int, tuple[int, int]] = {}
    for number, (first, *_) in forms.items():
        own = [first.attr] if first.op is Op.INPUT else []
        if first.op is Op.CONSTANT and (origin := _origin(first, scalars)):
            origins[number] = program.input_count + origin[0], origin[1]
            own = [origins[number][0]]
        arguments[number] = frozenset(own).union(*(arguments[at] for at in first.operands))
    used = needed_in_order(outputs, lambda number: forms[number][0].operands, classes.traced)
    landmarks = _LANDMARKS.intersection(forms[at][0].op for at in used if arguments[at])
    return Sketch(
        pattern.operands, len(pattern.example), forms, outputs, arguments, origins, landmarks
    )


def _origin(constant: Instruction, scalars: list[float]) -> tuple[int, int] | None:
    tolerance = 1e-2 if constant.dtype.is_half else 1e-5
    for inverse in range(len(_INVERSES)):
        found = guess(inverse, constant.attr, constant.dtype)
        for position, scalar in enumerate(scalars):
            if found and math.isclose(found.value, scalar, rel_tol=tolerance):
                return position, inverse
    return None
