"""The values that a plan may compute, and what fusion needs to know about each."""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Iterable, Mapping, Sequence

from zyxc.egraph import Alternatives
from zyxc.graph.collectives import is_collective
from zyxc.graph.narrow import is_widening
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Op
from zyxc.kernel.frame import Layout
from zyxc.plan.layout import choose_layouts
from zyxc.plan.siblings import find_siblings

AT_THE_END = 1 << 62  # the position at which a program's results are used
_FREE_OPERATIONS = 12
_WORTH_PACKING_ONCE = 6


class Values:
    """A value's position is its serial: the trace's order, which every form respects."""

    def __init__(
        self,
        alternatives: Alternatives,
        results: Sequence[Node],
        steady_inputs: Iterable[Node],
        pinned: Mapping[Node, Layout],
        row_major: Iterable[Node] = (),
    ) -> None:
        self.results = [value for value in dict.fromkeys(results) if value.size]
        self.other_forms = dict(alternatives.other_forms)
        self.fusible = alternatives.fusible
        self.needed = set(ancestors(self.results))
        self.users: dict[Node, list[Node]] = {value: [] for value in alternatives.values}
        # Values that depend on steady inputs alone, and small formulas of position alone.
        self.steady = set(steady_inputs)
        self.free: set[Node] = set()
        operations: dict[Node, float] = {}
        plain = {*results, *row_major}
        for value in alternatives.values:
            for source in value.inputs:
                if value in self.needed or source not in self.needed:
                    self.users[source].append(value)
            if value.op is Op.CALL:
                plain.update(value.inputs)
            is_formula = value.op in ELEMENTWISE or value.op in VIEWS or not value.inputs
            own = (value.op in ELEMENTWISE) if is_formula and value.op is not Op.INPUT else math.inf
            operations[value] = own + sum(operations[source] for source in set(value.inputs))
            if operations[value] <= _FREE_OPERATIONS:
                self.free.add(value)
            elif is_collective(value.attr):
                continue  # Never steady: the other ranks' operands may have changed.
            elif not self.steady.isdisjoint(value.inputs) and all(
                source in self.steady or source in self.free for source in value.inputs
            ):
                self.steady.add(value)
        self._close_steady(alternatives.values)
        self.layouts = choose_layouts(alternatives.values, plain, pinned)
        self._products = collections.Counter(
            (value.attr, side, operand)
            for value in self.needed
            if value.op is Op.CONTRACT
            for side, operand in enumerate(value.inputs)
        )
        self._is_result = set(self.results)
        needed = [value for value in alternatives.values if value in self.needed]
        self.siblings = find_siblings(needed, self.users, self._is_result, self.free)
        self.later_siblings = {value for later in self.siblings.values() for value in later}

    def _close_steady(self, values: Sequence[Node]) -> None:
        """Setups run before any other step, so steady values may be made of steady ones only."""
        known = self.steady | self.free
        for value in filter(self.steady.__contains__, reversed(values)):
            forms = self.other_forms.pop(value, [])
            if forms := [form for form in forms if known.issuperset(form.inputs)]:
                self.other_forms[value] = forms
            self.steady.update(source for form in (value, *forms) for source in form.inputs)

    def reused_by(self, product: Node) -> set[Node]:
        """What `product` reads just as many others do, like the weights of an unrolled loop."""
        reused = set()
        for side, operand in enumerate(product.inputs):
            if self._products[product.attr, side, operand] >= _WORTH_PACKING_ONCE:
                while operand.op in VIEWS or is_widening(operand):
                    operand = operand.inputs[0]
                reused.add(operand)
        return reused

    def first_use(self, value: Node, besides: dict[Node, int]) -> int | None:
        """The position of `value`'s first user, with `besides` overriding or removing some."""
        uses = [besides.get(user, user.serial) for user in self.users[value]]
        uses += [AT_THE_END] * (value in self._is_result)
        return min((use for use in uses if use >= 0), default=None)

    def between(self, inputs: Iterable[Node], outputs: Iterable[Node]) -> list[Node]:
        """The values that `outputs` depend on in their preferred forms, and `inputs` do not."""
        is_given = dict.fromkeys(outputs, False) | dict.fromkeys(inputs, True)
        waiting = [(-value.serial, value) for value in is_given]
        heapq.heapify(waiting)
        remaining, found = sum(not given for given in is_given.values()), []
        while remaining:
            _, value = heapq.heappop(waiting)
            if not is_given[value]:
                found.append(value)
                remaining -= 1
            for source in value.inputs:
                if source not in is_given:
                    heapq.heappush(waiting, (-source.serial, source))
                    is_given[source] = is_given[value]
                    remaining += not is_given[value]
                elif is_given[value] and not is_given[source]:
                    is_given[source] = True
                    remaining -= 1
        return found
