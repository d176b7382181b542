"""Choosing each class's preferred form, and the other forms that are worth measuring."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import TRANSCENDENTAL, VIEWS, Op
from zyxc.graph.program import Instruction

# Costs are whole numbers, so that ties are exact: a view costs 1, and one simple operation this.
_OPERATION = 64
_SLOW = {Op.DIV: 4, Op.REM: 4, Op.SQRT: 4} | dict.fromkeys(TRANSCENDENTAL, 12)
_SAVED_BY_NARROW_OPERAND = 16
_PASSES = 6
_HORIZON = 64
_HORIZON_PER_CHANGE = 4
_MOST_OTHER_FORMS = 3


class Choice:
    """Starts from the traced forms, and switches one at a time while that lowers the total work.

    A form is charged for the operands that nothing else needs, and credited with those that only
    the form it replaces needed. So work that is shared is never done twice.
    """

    def __init__(
        self, forms: Mapping[int, Sequence[Instruction]], roots: Iterable[int], steady: set[int]
    ) -> None:
        self._forms = forms
        self._costs: dict[Instruction, int] = {}
        self._steady = set(steady)
        if steady:
            for number, (first, *_) in forms.items():
                if first.op is not Op.INPUT and self._steady.issuperset(first.operands):
                    self._steady.add(number)
        self.preferred = {number: options[0] for number, options in forms.items()}
        self._users: Counter[int] = Counter()
        self._count(roots, +1)
        for _ in range(_PASSES):
            if not self._improve():
                break

    def _cost(self, number: int, form: Instruction) -> int:
        if not form.operands:
            return 0
        if form.op in VIEWS or number in self._steady or self._widens(form):
            return 1
        if form not in self._costs:
            self._costs[form] = self._arithmetic(form)
        return self._costs[form]

    def _widens(self, form: Instruction) -> bool:
        """Such a cast is part of a load."""
        return form.op is Op.CAST and WIDE.get(self._forms[form.operands[0]][0].dtype) is form.dtype

    def _arithmetic(self, form: Instruction) -> int:
        shapes = [self._forms[operand][0].shape for operand in form.operands]
        if form.op is Op.CONTRACT:
            # Packing is what leaves a product without reuse no better than multiplying and summing.
            sizes = dict(zip(sum(form.attr, ()), sum(shapes, ()), strict=True))
            work = math.prod(sizes.values()) + sum(map(math.prod, shapes))
            narrow = sum(self._widens(self._forms[operand][0]) for operand in form.operands)
            return (_OPERATION - narrow * _SAVED_BY_NARROW_OPERAND) * work
        touched = shapes[0] if form.op is Op.REDUCE else form.shape
        # Of two equally cheap operations, prefer the one with less to read.
        return _OPERATION * _SLOW.get(form.op, 1) * math.prod(touched) + len(shapes)

    def _count(self, numbers: Iterable[int], change: int) -> None:
        """Give each class one user more or fewer, and likewise what that starts or stops using."""
        waiting = list(numbers)
        while waiting:
            number = waiting.pop()
            self._users[number] += change
            if self._users[number] == max(change, 0):
                waiting += self.preferred[number].operands

    def _work(self, number: int, form: Instruction, change: int, changes: dict[int, int]) -> float:
        """The work that `_count` would start or end for `form`, with the counts noted in `changes`.

        Beyond a horizon, work to start counts as infinite and work to end as nothing. That errs
        towards the present form, and keeps long chains from taking quadratic time.
        """
        work = self._cost(number, form)
        waiting = list(form.operands)
        # A form over a long concatenation replaces as many terms, and must get to see them all.
        horizon = _HORIZON + _HORIZON_PER_CHANGE * len(changes)
        for step, operand in enumerate(waiting):
            horizon += _HORIZON_PER_CHANGE * (self.preferred[operand].op is Op.CONCAT)
            if step >= horizon:
                return math.inf if change > 0 else work
            changes[operand] = changes.get(operand, 0) + change
            if self._users[operand] + changes[operand] == max(change, 0):
                work += self._cost(operand, self.preferred[operand])
                waiting += self.preferred[operand].operands
        return work

    def _improve(self) -> bool:
        improved = False
        # What each class that is not in use would add.
        extra: dict[int, int] = {}
        for number, options in self._forms.items():
            if not self._users[number]:
                costs = [
                    self._cost(number, form) + sum(extra.get(at, 0) for at in set(form.operands))
                    for form in options
                ]
                extra[number] = min(costs)
                self.preferred[number] = options[costs.index(extra[number])]
                continue
            for form in options:
                old = self.preferred[number]
                if form is old or (form.op is old.op and form.operands == old.operands[::-1]):
                    continue
                changes: dict[int, int] = {}
                added = self._work(number, form, +1, changes)
                if added < math.inf and added < self._work(number, old, -1, changes):
                    self.preferred[number] = form
                    self._count(form.operands, +1)
                    self._count(old.operands, -1)
                    improved = True
        return improved

    def other_forms(self, number: int) -> list[Instruction]:
        """The traced form and the cheapest few more, one for each way of doing the work."""
        traced, *rest = self._forms[number]
        # A dot product of rows gains nothing from being a contraction.
        rest = [form for form in rest if form.op is not Op.CONTRACT or _reuses(form)]
        ways = {self._way(self.preferred[number]): self.preferred[number]}
        for form in [traced, *sorted(rest, key=lambda form: self._work(number, form, +1, {}))]:
            ways.setdefault(self._way(form), form)
        return list(ways.values())[1 : 1 + _MOST_OTHER_FORMS]

    def _way(self, form: Instruction) -> Hashable:
        """What a form does, views and the order of operands aside."""
        if is_plain_view(form):
            form = self.preferred[self._beneath(form.operands[0])]
        return form.op, tuple(sorted(map(self._beneath, form.operands)))

    def _beneath(self, number: int) -> int:
        while is_plain_view(self.preferred[number]):
            (number,) = self.preferred[number].operands
        return number


def is_plain_view(form: Instruction) -> bool:
    """Whether the form is a view of a single source."""
    return form.op in VIEWS and form.op is not Op.CONCAT


def _reuses(contraction: Instruction) -> bool:
    left, right = contraction.attr
    return set(left) != set(right)
