"""Guessing a pattern's scalar arguments from the constants of a candidate."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator

from zyxc.egraph.egglog.terms import constant_text
from zyxc.egraph.match.patterns import Operand, Pattern, traced
from zyxc.graph.dtypes import from_bits
from zyxc.graph.node import Node
from zyxc.graph.ops import Op

_Inverse = Callable[[float], float]

# Inverses of the ways a reference may make a constant from a scalar argument, the simplest first.
_INVERSES: tuple[_Inverse, ...] = (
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
# Scalars are perturbed by this much, so that each can be told from every other constant.
_PERTURBATION = 0.0437


class Scalars:
    def __init__(self, pattern: Pattern) -> None:
        given = tuple(each for each in pattern.example if not isinstance(each, Operand))
        self.initial: tuple[float, ...] = tuple(
            (value if value and math.isfinite(value) else 0.5) * (1 - _PERTURBATION) ** order
            for order, value in enumerate(given, 1)
        )
        program = traced(pattern, pattern.operands, self.initial) if given else None
        if program is None:
            program, self.initial = pattern.program, given
        nodes = program.nodes()
        tolerance = 1e-2 if any(node.dtype.is_half for node in nodes) else 1e-5
        constants = _constants(nodes)
        self._inverses = [
            [
                inverse
                for inverse in _INVERSES
                if any(math.isclose(x, scalar, rel_tol=tolerance) for x in _map(inverse, constants))
            ]
            for scalar in self.initial
        ]

    def guesses(self, position: int, nodes: Iterable[Node]) -> list[float]:
        """The program may divide where the reference multiplies, or leave out a factor of one."""
        constants = _constants(nodes)
        spellings = [*(x for each in _INVERSES[:3] for x in _map(each, constants)), 1.0]
        found = (x for inverse in self._inverses[position] for x in _map(inverse, spellings))
        return list({repr(guess): guess for guess in found}.values())


def _constants(nodes: Iterable[Node]) -> list[float]:
    """In their shortest decimal form: 0.1, and not 0.10000000149."""
    values = {(x.attr, x.dtype): None for x in nodes if x.op is Op.CONSTANT and x.dtype.is_float}
    return [
        math.nan if math.isnan(from_bits(*each)) else float(constant_text(*each)) for each in values
    ]


def _map(function: _Inverse, values: Iterable[float]) -> Iterator[float]:
    for value in values:
        with contextlib.suppress(ArithmeticError, ValueError):
            yield function(value)
