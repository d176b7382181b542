"""Registering algebraic rewrites, from Python functions or from an egglog file."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zyxc import egraph
from zyxc.custom.patterns import require_name
from zyxc.custom.registration import Registration
from zyxc.custom.tracing import pattern_of
from zyxc.egraph import Operand, Rewrite, RuleFile
from zyxc.egraph.match.patterns import traced
from zyxc.graph.program import Program
from zyxc.tune.verify import samples
from zyxc.tune.verify.oracle import Example, edge_examples

_DRAWS: dict[str, samples.Draw] = {
    "small": samples.DYADIC["small"],
    "positive": samples.DYADIC["positive"],
    "normal": lambda random, shape: random.standard_normal(shape),
    "wide": lambda random, shape: random.uniform(-20, 20, shape),
}


def register_rule(
    name: str, lhs: Callable[..., Any], rhs: Callable[..., Any], example: Sequence[Any]
) -> Registration:
    """Let plans compute `rhs` wherever a graph computes `lhs`, if that is cheaper.

    `example` is as for `register_pattern`. Raises ValueError if the two sides disagree on random
    finite inputs, at the example's sizes and scalars or at others, or if `rhs` loses accuracy that
    `lhs` has on offset, negative, tiny, zero or wide-integer inputs.

    >>> import zyxc
    >>> example = [zyxc.Tensor.ones(4)]
    >>> zyxc.register_rule("unflip", lambda x: x.flip(0).flip(0), lambda x: x, example).remove()
    """
    require_name(name)
    rewrite = Rewrite(pattern_of(name, lhs, example), pattern_of(name, rhs, example).trace)
    for where, left, right in _sides(rewrite):
        if mismatch := _disagreement(left, right):
            raise ValueError(
                f"the two sides of rule {name!r} disagree {where}: {mismatch}. "
                "A rule must hold for all values, sizes and scalars; correct one side."
            )
    return _register(rewrite)


def load_rules(path: str | os.PathLike[str]) -> Registration:
    """Add the rules of an egglog file. Raises FormatError, with the line, if it is malformed."""
    rules = egraph.read_rules(path)
    egraph.verify_rules(rules)
    return _register(rules)


def _register(rules: Rewrite | RuleFile) -> Registration:
    egraph.add_rules(rules)
    return Registration(rules.names, functools.partial(egraph.remove_rules, rules))


def _sides(rewrite: Rewrite) -> Iterator[tuple[str, Program, Program]]:
    """Both sides traced at the example, and at other shapes and scalars that both accept."""
    left, right = rewrite.pattern, rewrite.counterpart
    yield "at its example", left.program, right.program
    scalars = [each for each in left.example if not isinstance(each, Operand)]
    others = [0.75 * scalar + 0.125 * order for order, scalar in enumerate(scalars, 1)]
    grown = [
        Operand(tuple(size + 3 * (size > 1) for size in shape), dtype)
        for shape, dtype in left.operands
    ]
    variations = {f"for the shapes {[each.shape for each in grown]}": (grown, scalars)}
    if scalars:
        variations[f"for the scalars {others}"] = left.operands, others
    for where, arguments in variations.items():
        first, second = traced(left, *arguments), traced(right, *arguments)
        if first and second:
            yield where, first, second


def _disagreement(left: Program, right: Program) -> str | None:
    """A difference that rounding does not explain."""
    ordinary = [Example(left, name, draw) for name, draw in _DRAWS.items()]
    for first in (*ordinary, *edge_examples(left)):
        second = first.of(right)
        if [each.shape for each in second.expected] != [each.shape for each in first.expected]:
            return "their shapes differ"
        mismatch = first.mismatch(second.expected)
        # Edge cases test whether `right` is far less accurate, so only `left`'s error bound counts.
        if mismatch and (first.is_edge_case or second.mismatch(first.expected)):
            return mismatch
        first.forget()
    return None
