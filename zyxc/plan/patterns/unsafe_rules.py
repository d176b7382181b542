"""The user's rules that could carry the garbage beyond a varying size into live results."""

import functools
import itertools
from dataclasses import replace

import numpy as np

from zyxc.egraph import Operand, Rewrite
from zyxc.egraph.match.patterns import traced
from zyxc.graph.dtypes import Array
from zyxc.graph.interpreter import interpret
from zyxc.graph.program import Program
from zyxc.plan.patterns.snapshot import RegistrySnapshot
from zyxc.tune.verify import samples


def unsafe_with_padding(math: str) -> frozenset[str]:
    """A rule file's strict rules hold for NaN. Its fast rules, and Python's, need not."""
    names: set[str] = set()
    for rule in RegistrySnapshot.current().rules:
        if isinstance(rule, Rewrite):
            names.update(rule.names if _spreads_nan(rule) else ())
        elif math == "fast":
            names.update(rule.fast_names)
    return frozenset(names)


@functools.lru_cache(maxsize=64)
def _spreads_nan(rule: Rewrite) -> bool:
    """Whether NaN at an end of an axis changes an element on the right and not on the left."""
    example = rule.pattern.operands
    scalars = [each for each in rule.pattern.example if not isinstance(each, Operand)]
    grown = [Operand(tuple(max(3, size) for size in x.shape), x.dtype) for x in example]
    for operands in (example, grown):
        left, right = (traced(x, operands, scalars) for x in (rule.pattern, rule.counterpart))
        if not (left and right):
            continue
        inputs = samples.inputs_for(left, samples.DYADIC["positive"])
        floats = (slot for slot, each in enumerate(operands) if each.dtype.is_float)
        axes = ((slot, axis) for slot in floats for axis in range(inputs[slot].ndim))
        for (slot, axis), end in itertools.product(axes, (slice(1), slice(-1, None))):
            poisoned = [each.copy() for each in inputs]
            np.moveaxis(poisoned[slot], axis, 0)[end] = np.nan
            pairs = zip(*(_changed(side, inputs, poisoned) for side in (left, right)), strict=True)
            if any((theirs & ~own).any() for own, theirs in pairs):
                return True
    return False


def _changed(program: Program, before: list[Array], after: list[Array]) -> list[Array]:
    results = (interpret(replace(program, checks=()), each) for each in (before, after))
    return [np.asarray(old != new) for old, new in zip(*results, strict=True)]
