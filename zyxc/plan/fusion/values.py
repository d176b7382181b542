"""The values that a plan may compute, and what fusion needs to know about each."""

from __future__ import annotations

import collections
import functools
import heapq
import math
from collections.abc import Container, Iterable, Mapping, Sequence

from zyxc.egraph import Alternatives
from zyxc.graph.editing import invariants, strip_views
from zyxc.graph.host.collectives import is_collective
from zyxc.graph.narrow import is_widening
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, LEAVES, OPAQUE, VIEWS, Op
from zyxc.graph.sizes.masks import Limits
from zyxc.kernel.lower.indexing import Layout
from zyxc.kernel.lower.layout import choose_layouts
from zyxc.kernel.lower.liveness import Masks
from zyxc.plan.fusion.horizontal import horizontal_groups
from zyxc.plan.fusion.rules import fusible_edges
from zyxc.plan.fusion.weights import Prepacking, weight_expansions

# Positions follow the trace order, which is topological for every e-node.
END_POSITION = 1 << 62  # the position at which a program's results are used
_MAX_FREE_OPERATIONS = 12
_MIN_USES_TO_PREPACK = 6


class Values:
    """One value (the preferred e-node) per e-class. Its position is its serial, in trace order."""

    def __init__(
        self,
        alternatives: Alternatives,
        results: Sequence[Node],
        seeds: Iterable[Node],
        pinned: Mapping[Node, Layout],
        row_major: Iterable[Node] = (),
        disable: Container[str] = (),
        sizes: Mapping[Node, int] = {},
        live: Iterable[tuple[Node, Limits]] = (),
        prepacking: Prepacking = Prepacking.ALL,
    ) -> None:
        """`sizes` and `live` are those of `Program`, with every result among the latter."""
        self.masks = Masks(alternatives.values, sizes)
        self.results = [value for value in dict.fromkeys(results) if value.size]
        self.other_enodes = dict(alternatives.other_enodes)
        self.fusible = fusible_edges(alternatives, disable)
        self.tiled_regions = alternatives.regions
        self.needed = set(ancestors(self.results))
        self.users: dict[Node, list[Node]] = {value: [] for value in alternatives.values}
        self.free: set[Node] = set()  # cheap functions of the index alone, which need no storage
        self.heights: dict[Node, int] = {}  # the longest chain of fusible ops that ends at each
        operations: dict[Node, float] = {}
        must_be_row_major = {*results, *row_major}
        for value in alternatives.values:
            for source in value.inputs:
                if value in self.needed or source not in self.needed:
                    self.users[source].append(value)
            chained = (
                x for x in value.inputs if x.op is not Op.CONTRACT and (x, value) in self.fusible
            )
            self.heights[value] = 1 + max(map(self.heights.__getitem__, chained), default=0)
            if value.op in OPAQUE:
                must_be_row_major.update(value.inputs)
            is_formula = value.op in ELEMENTWISE or value.op in VIEWS or value.op in LEAVES
            own = (value.op in ELEMENTWISE) if is_formula and value.op is not Op.INPUT else math.inf
            operations[value] = own + sum(operations[source] for source in set(value.inputs))
            if value in sizes:
                operations[value] = 0
            elif operations[value] <= _MAX_FREE_OPERATIONS:
                self.free.add(value)
        # A collective is never invariant: the other ranks' operands may have changed.
        work = (x for x in alternatives.values if x not in self.free and not is_collective(x.attr))
        constants = self.free - self.masks.varying
        self.invariant = invariants(seeds, ((x, x.op, x.inputs) for x in work), constants)
        self._close_invariants(alternatives.values, self.invariant | constants)
        self.live = self.masks.live(alternatives.values, live, self.other_enodes, self.invariant)
        self._prepacking = prepacking
        self._widened, copies = weight_expansions(alternatives.values, self.invariant, self.free)
        # Every kernel that reads one of these computes it, in registers.
        self.inlined = self._widened | {x for x in alternatives.values if x.op is Op.BARRIER}
        self.invariant -= self._widened if prepacking is Prepacking.ALL else self._widened | copies
        self.layouts_filling = functools.partial(
            choose_layouts, alternatives.values, must_be_row_major, pinned
        )
        self.layouts = self.layouts_filling()
        self._operand_uses = collections.Counter(
            (value.attr, side, operand)
            for value in self.needed
            if value.op is Op.CONTRACT
            for side, operand in enumerate(value.inputs)
        )
        self._is_result = set(self.results)
        needed = [value for value in alternatives.values if value in self.needed]
        needed = [value for value in needed if value not in self.masks.limit]
        self.horizontal_groups = horizontal_groups(needed, self.users, self._is_result, self.free)
        # What another value's kernel may store too.
        self.by_products = {v for group in self.horizontal_groups.values() for v in group}
        self.by_products.update(v for region in self.tiled_regions for v in region.outputs)

    def _close_invariants(self, values: Sequence[Node], known: set[Node]) -> None:
        """Drop invariant values' e-nodes that read varying ones, since prepacks run first."""
        for value in filter(self.invariant.__contains__, reversed(values)):
            enodes = self.other_enodes.pop(value, [])
            if enodes := [enode for enode in enodes if known.issuperset(enode.inputs)]:
                self.other_enodes[value] = enodes
            self.invariant.update(source for enode in (value, *enodes) for source in enode.inputs)

    def prepacked(self, inputs: Iterable[Node], members: Sequence[Node]) -> set[Node]:
        """The inputs that a kernel with matmuls may pack once, and keep."""
        operands = (x for member in members if member.op is Op.CONTRACT for x in member.inputs)
        sources = (strip_views(operand, VIEWS | {Op.BARRIER})[0] for operand in operands)
        if any(member.op is Op.WINDOW for member in members):
            may_copy = self._prepacking is not Prepacking.NONE
        else:  # Packing undoes any dequantization, though it leaves a mere cast to the microkernel.
            packed = (strip_views(x.inputs[0], VIEWS)[0] if is_widening(x) else x for x in sources)
            is_wide = not self._widened.isdisjoint(packed)
            may_copy = self._prepacking is Prepacking.ALL and not is_wide
        return {x for x in inputs if x in self.invariant and (may_copy or x.op is not Op.INPUT)}

    def reused_by(self, matmul: Node) -> set[Node]:
        """The operands that many matmuls read in the same way, like an unrolled loop's weights."""
        reused = set()
        for side, operand in enumerate(matmul.inputs):
            if self._operand_uses[matmul.attr, side, operand] >= _MIN_USES_TO_PREPACK:
                while operand.op in VIEWS or is_widening(operand):
                    operand = operand.inputs[0]
                reused.add(operand)
        return reused

    def first_use(self, value: Node, overrides: dict[Node, int]) -> int | None:
        """The position of `value`'s first user. `overrides` delays a user, or if < 0 drops it."""
        uses = [END_POSITION] if value in self._is_result else []
        for user in self.users[value]:
            uses.append(overrides.get(user, user.serial))
            if user not in overrides:  # The other users come later, and there may be thousands.
                break
        return min((use for use in uses if use >= 0), default=None)

    def between(self, inputs: Iterable[Node], outputs: Iterable[Node]) -> list[Node]:
        """The values that `outputs` depend on through preferred e-nodes, and `inputs` do not."""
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
