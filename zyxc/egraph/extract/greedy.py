"""Greedy e-class extraction: the cheapest e-node of each, and the others that are not dominated."""

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from zyxc.graph.editing import invariants
from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import ELEMENTWISE, SLOW_OPS, VIEWS, Op
from zyxc.graph.program import Instruction

# Costs are integers, so that ties are exact. A view costs 1, and one simple operation this much.
_OP_COST = 64
_SAVED_BY_NARROW_OPERAND = 16
_PASSES = 6
_HORIZON = 64
_HORIZON_PER_CHANGE = 4
# An e-node that brings a long chain of new work is preferred only if it is this many times cheaper.
_CLEAR_GAIN = 4
_LONG_STEPS_PER_ECLASS = 4  # in each pass
_COMPARED_ECLASSES = 512


class GreedyExtractor:
    """Starts from the traced e-nodes, and swaps one at a time while that lowers the total cost.

    E-classes are reference counted. An e-node is charged for the operands that nothing else needs,
    and credited with those that only the replaced e-node needed, so shared work is never
    duplicated.
    """

    def __init__(
        self, enodes: Mapping[int, Sequence[Instruction]], roots: Iterable[int], invariant: set[int]
    ) -> None:
        self._enodes, self._roots = enodes, set(roots)
        self._costs: dict[Instruction, int] = {}
        steps = ((eclass, first.op, first.operands) for eclass, (first, *_) in enodes.items())
        self._invariant = invariants(invariant, steps)
        self.preferred = {eclass: options[0] for eclass, options in enodes.items()}
        self._refcounts: Counter[int] = Counter()
        self._add_references(self._roots, +1)
        for _ in range(_PASSES):
            if not self._improve():
                break

    def _cost(self, eclass: int, enode: Instruction) -> int:
        if not enode.operands:
            return 0
        if enode.op in VIEWS or eclass in self._invariant or self._widens(enode):
            return 1
        if enode not in self._costs:
            self._costs[enode] = self._arithmetic_cost(enode)
        return self._costs[enode]

    def _widens(self, enode: Instruction) -> bool:
        """A widening cast is part of a load, and so is nearly free."""
        return (
            enode.op is Op.CAST
            and WIDE.get(self._enodes[enode.operands[0]][0].dtype) is enode.dtype
        )

    def _arithmetic_cost(self, enode: Instruction) -> int:
        shapes = [self._enodes[operand][0].shape for operand in enode.operands]
        if enode.op is Op.CONTRACT:
            # Packing counts too, so a product with no reuse costs no less than multiply and sum.
            sizes = dict(zip(sum(enode.attr, ()), sum(shapes, ()), strict=True))
            work = math.prod(sizes.values()) + sum(map(math.prod, shapes))
            narrow = sum(self._widens(self._enodes[operand][0]) for operand in enode.operands)
            return (_OP_COST - narrow * _SAVED_BY_NARROW_OPERAND) * work
        touched = shapes[0] if enode.op is Op.REDUCE else enode.shape
        weight = SLOW_OPS[enode.op].weight if enode.op in SLOW_OPS else 1
        # Of two equally cheap operations, prefer the one with less to read.
        return _OP_COST * weight * math.prod(touched) + len(shapes)

    def _add_references(self, eclasses: Iterable[int], change: int) -> None:
        """Add `change` to the reference counts, recursing where a count leaves or reaches zero."""
        worklist = list(eclasses)
        while worklist:
            eclass = worklist.pop()
            self._refcounts[eclass] += change
            if self._refcounts[eclass] == max(change, 0):
                worklist += self.preferred[eclass].operands

    def _delta(
        self,
        eclass: int,
        enode: Instruction,
        change: int,
        changes: dict[int, int],
        further: int = 0,
    ) -> float:
        """The cost that using `enode` adds (+1) or dropping it saves (-1). Counts go in `changes`.

        Beyond a horizon, added cost counts as infinite and saved cost as zero. That favours the
        current e-node, and keeps long chains from taking quadratic time.
        """
        work = self._cost(eclass, enode)
        worklist = list(enode.operands)
        # An e-node over a long concatenation replaces as many terms, so the horizon grows with it.
        horizon = _HORIZON + further + _HORIZON_PER_CHANGE * len(changes)
        for step, operand in enumerate(worklist):
            horizon += _HORIZON_PER_CHANGE * (self.preferred[operand].op is Op.CONCAT)
            if step >= horizon:
                return math.inf if change > 0 else work
            changes[operand] = changes.get(operand, 0) + change
            if self._refcounts[operand] + changes[operand] == max(change, 0):
                work += self._cost(operand, self.preferred[operand])
                worklist += self.preferred[operand].operands
        return work

    def _improve(self) -> bool:
        improved, spare_steps = False, _LONG_STEPS_PER_ECLASS * len(self._enodes)
        # The cost that each unused e-class would add.
        extra: dict[int, int] = {}
        for eclass, options in self._enodes.items():
            if not self._refcounts[eclass]:
                costs = [
                    self._cost(eclass, enode) + sum(extra.get(at, 0) for at in set(enode.operands))
                    for enode in options
                ]
                extra[eclass] = min(costs)
                self.preferred[eclass] = options[costs.index(extra[eclass])]
                continue
            for enode in options:
                old = self.preferred[eclass]
                if enode is old or (enode.op is old.op and enode.operands == old.operands[::-1]):
                    continue
                changes: dict[int, int] = {}
                added = self._delta(eclass, enode, +1, changes)
                if added == math.inf and spare_steps > 0:
                    changes.clear()
                    added = _CLEAR_GAIN * self._delta(eclass, enode, +1, changes, spare_steps)
                    spare_steps -= len(changes)
                if added < math.inf and added < self._delta(eclass, old, -1, changes):
                    self.preferred[eclass] = enode
                    self._add_references(enode.operands, +1)
                    self._add_references(old.operands, -1)
                    improved = True
        return improved

    def undominated(self) -> dict[int, list[Instruction]]:
        """For each e-class, the preferred e-node and all others that are better in some respect."""
        distinct = {eclass: self._distinct(eclass) for eclass in self._enodes}
        users: dict[int, set[int]] = {eclass: set() for eclass in distinct}
        for eclass in reversed(distinct):
            for enode in distinct[eclass] if users[eclass] or eclass in self._roots else ():
                for operand in enode.operands:
                    users[operand].add(eclass)
        positions = {eclass: position for position, eclass in enumerate(distinct)}

        def dominates(eclass: int, first: Instruction, second: Instruction) -> bool:
            return self._dominates(eclass, (first, second), users, positions)

        for eclass, (preferred, *others) in distinct.items():
            kept = [preferred]
            for enode in others:
                if not any(dominates(eclass, other, enode) for other in kept):
                    kept[1:] = [x for x in kept[1:] if not dominates(eclass, enode, x)] + [enode]
            distinct[eclass] = kept
        return distinct

    def _distinct(self, eclass: int) -> list[Instruction]:
        """The preferred e-node, and one for each other `_signature`."""
        preferred, (traced, *rest) = self.preferred[eclass], self._enodes[eclass]
        if not rest:
            return [preferred]
        # A dot product of rows gains nothing from being a contraction.
        rest = [enode for enode in rest if enode.op is not Op.CONTRACT or any(enode.attr.free)]
        distinct: dict[Hashable, Instruction] = {}
        for enode in (preferred, traced, *rest):
            distinct.setdefault(self._signature(enode), enode)
        return list(distinct.values())

    def _dominates(
        self,
        eclass: int,
        enodes: tuple[Instruction, Instruction],
        users: Mapping[int, set[int]],
        positions: Mapping[int, int],
    ) -> bool:
        """Whether the first e-node is no worse than the second, whatever else a plan computes.

        Each pays for the e-classes that nothing else could use, and what both need cancels. Of the
        e-classes that are shared, the first may need only those that the second needs too.
        """
        needed_by: dict[int, set[int]] = {}  # by the first (0), by the second (1), or by both
        waiting: list[tuple[int, int]] = []
        private, near, excess = {eclass}, set(enodes[1].operands), Counter[Hashable]()

        def visit(enode: Instruction, side: int, is_paid: bool) -> None:
            if is_paid:
                (excess.subtract if side else excess.update)(self._resources(enode))
            for operand in enode.operands:
                if operand not in needed_by:
                    heapq.heappush(waiting, (-positions[operand], operand))
                needed_by.setdefault(operand, set()).add(side)

        for side, enode in enumerate(enodes):
            visit(enode, side, is_paid=True)
        while waiting and len(needed_by) <= _COMPARED_ECLASSES:
            _, at = heapq.heappop(waiting)
            enode, (side, *both) = self.preferred[at], needed_by[at]
            if both:
                continue
            # A prepack takes no time, but it is one more operand to keep.
            is_stored = enode.op is Op.INPUT or at in self._invariant or at in self._roots
            if users[at] <= private and not is_stored:
                private.add(at)
            elif not side and enode.op not in (*VIEWS, Op.CONSTANT, Op.IOTA):
                return False
            # Looking one op into shared work finds the operands that the first reads instead.
            if side and (at in private or (at in near and is_plain_view(enode))):
                near.update(enode.operands)
            if not side or at in near:
                visit(enode, side, is_paid=at in private)
        return not waiting and all(amount <= 0 for amount in excess.values())

    def _resources(self, enode: Instruction) -> dict[Hashable, int]:
        """Bytes written, and work by kind, since devices differ in what they are good at."""
        if not enode.operands or enode.op in VIEWS:
            return {}
        kind: Hashable = "elementwise"
        if enode.op not in ELEMENTWISE:
            # It is other work to load an operand that is narrow, or in several parts.
            sources = [self.preferred[operand] for operand in enode.operands]
            kind = enode.op, sum(map(self._widens, sources)), Op.CONCAT in {x.op for x in sources}
        nbytes = math.prod(enode.shape) * enode.dtype.itemsize
        return {"bytes": nbytes, kind: self._arithmetic_cost(enode) // _OP_COST}

    def _signature(self, enode: Instruction) -> Hashable:
        """An e-node's op, operands and size, ignoring views and operand order."""
        if is_plain_view(enode):
            enode = self.preferred[self._strip_views(enode.operands[0])]
        operands = tuple(sorted(map(self._strip_views, enode.operands)))
        return enode.op, operands, math.prod(enode.shape)

    def _strip_views(self, eclass: int) -> int:
        while is_plain_view(self.preferred[eclass]):
            (eclass,) = self.preferred[eclass].operands
        return eclass


def is_plain_view(enode: Instruction) -> bool:
    """Whether the e-node is a view of a single source."""
    return enode.op in VIEWS and enode.op is not Op.CONCAT
