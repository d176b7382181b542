"""Cycle breaking: order the e-classes so that every kept e-node reads only earlier ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from zyxc.egraph.eclasses import EClasses
from zyxc.graph.editing import reachable
from zyxc.graph.program import Instruction

_Key = TypeVar("_Key")


def acyclic_enodes(
    eclasses: EClasses, predecessors: Mapping[int, Sequence[int]]
) -> dict[int, list[Instruction]]:
    """E-classes in topological order, less the e-nodes that close a cycle. Traced ones never do.

    `predecessors` gives, for an e-class, others that should precede it if possible.
    """
    placed: dict[int, list[Instruction]] = {}
    tried: set[int] = set()

    def can_place(eclass: int) -> bool:
        if eclass in placed or eclass in tried:
            return False
        # A traced e-class moves earlier only if no other op has to move with it.
        return eclass >= eclasses.traced or all(
            operand in placed or not eclasses.enodes[operand][0].operands
            for operand in eclasses.enodes[eclass][0].operands
        )

    def place(eclass: int) -> Iterator[int]:
        tried.add(eclass)
        enodes = eclasses.enodes[eclass]
        acyclic = []
        for enode in enodes if enodes[0].operands else enodes[:1]:
            for operand in enode.operands:
                if can_place(operand):
                    yield operand
                if operand not in placed:
                    break
            else:
                acyclic.append(enode)
        yield from filter(can_place, predecessors.get(eclass, ()))
        if acyclic:
            placed[eclass] = acyclic

    for eclass in range(eclasses.traced):
        if eclass not in placed:
            tried.clear()
            depth_first(eclass, place)
    return placed


def needed_in_order(
    roots: Iterable[int],
    needs: Callable[[int], Iterable[int]],
    traced: int,
    moved_to: Mapping[int, int] | None = None,
) -> list[int]:
    """What `roots` need: traced e-classes in trace order, others just before their first user.

    An e-class in `moved_to` takes the position of the earlier one given there.
    """
    needed = reachable(roots, needs)
    order: dict[int, None] = {}

    def place(eclass: int) -> Iterator[int]:
        yield from (operand for operand in needs(eclass) if operand not in order)
        order[eclass] = None

    for eclass in sorted(needed, key=lambda eclass: ((moved_to or {}).get(eclass, eclass), eclass)):
        if (moved_to or {}).get(eclass, eclass) < traced and eclass not in order:
            depth_first(eclass, place)
    return list(order)


def depth_first(start: _Key, visit: Callable[[_Key], Iterator[_Key]]) -> None:
    """Depth-first search on an explicit stack: `visit` yields what to visit before it resumes."""
    stack = [visit(start)]
    while stack:
        deeper = next(stack[-1], None)
        if deeper is None:
            stack.pop()
        else:
            stack.append(visit(deeper))
