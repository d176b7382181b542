"""Checking that a match broadcasts like the example that the pattern's kernel was written for."""

import itertools
from collections.abc import Sequence

from zyxc.egraph import Operand, Pattern
from zyxc.egraph.match.patterns import traced
from zyxc.graph.ops import Op


def broadcasts_alike(pattern: Pattern, inputs: Sequence[Operand], scalars: Sequence[float]) -> bool:
    """Whether no axis is broadcast in only one of the match and the example."""
    example = pattern.operands
    given = [each for each in pattern.example if not isinstance(each, Operand)]
    return not (
        _has_extra_broadcast(pattern, inputs, scalars, unlike=example)
        or _has_extra_broadcast(pattern, example, given, unlike=inputs)
    )


def _has_extra_broadcast(
    pattern: Pattern, inputs: Sequence[Operand], scalars: Sequence[float], unlike: Sequence[Operand]
) -> bool:
    """Whether the reference broadcasts an axis that has size 1 in `inputs` and not in `unlike`.

    The test is to give the axis a new size: a batch of one accepts any, a broadcast axis does not.
    """
    sizes = {size for each in inputs for size in each.shape}
    fresh = next(size for size in itertools.count(2) if size not in sizes)
    grown = [
        Operand(
            tuple(fresh if a == 1 < b else a for a, b in zip(own.shape, other.shape, strict=True)),
            own.dtype,
        )
        for own, other in zip(inputs, unlike, strict=True)
    ]
    if grown == list(inputs) or traced(pattern, grown, scalars):
        return False
    program = traced(pattern, inputs, scalars)
    steps = program.instructions if program else ()
    return any(s.op is Op.EXPAND and steps[s.operands[0]].op is not Op.CONSTANT for s in steps)
