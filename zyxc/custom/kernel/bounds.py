"""Proving that an index is in range, from the loops and branches around it."""

from collections.abc import Iterator, Sequence

from zyxc.kernel.ir.index import Atom, Clamp, Index, Quotient

_MAX_STEPS = 4


def never_negative(index: Index, facts: Sequence[Index]) -> bool:
    """Whether `index >= 0` follows from every `fact >= 0`. False means not proven."""
    is_unreachable = any(fact.high < 0 for fact in facts)
    return is_unreachable or any(_follows(index, facts, n) for n in range(_MAX_STEPS + 1))


def _follows(index: Index, facts: Sequence[Index], steps: int) -> bool:
    """Each step cancels one term against a fact, which leaves something no greater."""
    if index.low >= 0 or not steps:
        return index.low >= 0
    for atom, weight in index.terms.items():
        for fact in (*facts, *_by_definition(atom, facts, steps - 1)):
            own = fact.terms.get(atom, 0)
            if own * weight > 0:
                # A multiple of `own` that is above `-own` is not negative.
                rest = index * abs(own) + (abs(own) - 1) - fact * abs(weight)
                if _follows(rest, facts, steps - 1):
                    return True
    return False


def _by_definition(atom: Atom, facts: Sequence[Index], steps: int) -> Iterator[Index]:
    itself = Index({atom: 1})
    if isinstance(atom, Quotient):
        remainder = atom.operand - itself * atom.divisor
        yield remainder
        yield atom.divisor - 1 - remainder
    elif isinstance(atom, Clamp):
        low, high = atom.bounds
        if _follows(atom.operand - low, facts, steps):
            yield atom.operand - itself
        if _follows(high - atom.operand, facts, steps):
            yield itself - atom.operand
