"""Provenance: which fast-math rules a plan's kernels rely on.

An e-graph does not remember which rule added an e-node. So each match of a fast rule leaves a
witness: e-classes that come together in one kernel only if that kernel uses the rule's result.
"""

from collections.abc import Sequence

from zyxc.egraph.eclasses import EClasses
from zyxc.egraph.extract.greedy import is_plain_view


def witness(eclasses: EClasses, value: int, operands: Sequence[int]) -> frozenset[int]:
    """The witness of a rule that added an e-node over `operands` to the e-class `value`.

    Other rules may bypass views, and `value` itself, so an operand that is not in the trace is the
    most reliable evidence.
    """
    sources = {_strip_views(eclasses, operand) for operand in operands}
    new = {at for at in sources if at >= eclasses.traced and eclasses.enodes[at][0].operands}
    return frozenset(new or {_strip_views(eclasses, value), *sources})


def _strip_views(eclasses: EClasses, eclass: int) -> int:
    while is_plain_view(first := eclasses.enodes[eclass][0]):
        (eclass,) = first.operands
    return eclass
