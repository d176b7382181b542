"""Growing the regions of the graph that could each run as one kernel."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from zyxc.graph.narrow import is_widening
from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, TRANSCENDENTAL, VIEWS, Op
from zyxc.kernel.frame import Frame, Position, moved, through_view, variables_of
from zyxc.kernel.index import Variable
from zyxc.plan.values import Values

_MOST_OPERATIONS = 96
_MOST_READS = 4096
_DEEPEST = 64
_INSIDE = -1  # as a position of use: none, since the user is part of the region
_COSTLY = TRANSCENDENTAL | {Op.DIV, Op.SQRT, Op.REM}


class Liberty:
    """Fusions that do not always pay. A region is grown with and without each that applies.

    These are bits of a plain int, since the operators of enum flags would dominate planning.
    """

    PRODUCT = 1  # end a matrix product's register tile with its consumers
    REDUCTION = 2
    STORE = 4  # take in a shared producer, and store it for its other users
    RECOMPUTE = 8  # take in a cheap shared producer, and leave it to the others too
    STAGE = 16  # compute or pad a product's operand while packing it
    EARLY = 32  # also compute and store the root's later siblings
    LATE = 64  # take in a producer that a sibling's kernel could have stored

    EACH = (PRODUCT, REDUCTION, STORE, RECOMPUTE, STAGE, EARLY, LATE)
    SINGLE_USE = PRODUCT | REDUCTION | STAGE | LATE


class _Reach:
    """Bits for how the kernel's loops come to a value."""

    EXACTLY = 0  # to each element once
    PARTLY = 1
    REPEATEDLY = 2
    CONDITIONALLY = 4
    AS_OPERAND = 8


@dataclass(frozen=True)
class Region:
    form: Node  # the root, as this region computes it
    outputs: tuple[Node, ...]  # the root's value, its siblings, and interior values that are stored
    inputs: tuple[Node, ...]
    members: tuple[Node, ...]  # latest first


def is_product(node: Node) -> bool:
    """Whether a contraction reuses both operands, as matrices do and a row of dots does not."""
    return node.op is Op.CONTRACT and all(node.size > _span(node, side) for side in node.attr)


def _span(node: Node, labels: tuple[int, ...]) -> int:
    size = 1
    for label in labels:
        size *= node.shape[label] if label >= 0 else 1
    return size


def regions(
    values: Values, value: Node, form: Node, most_arguments: int
) -> Iterator[tuple[Region, bool]]:
    """Each region that computes `value` as `form`, and whether it is the greedy one."""
    grown: list[tuple[int, int, Region]] = []  # the liberties allowed, those taken, and the result

    def region_with(allowed: int) -> Region:
        # Liberties that a growth never took make no difference to it.
        for wider, taken, region in grown:
            if not (taken & ~allowed or allowed & ~wider):
                return region
        growth = _Growth(values, value, form, allowed, most_arguments)
        region = growth.region()
        grown.append((allowed, growth.taken, region))
        for liberty in Liberty.EACH:
            if liberty & growth.taken:
                region_with(allowed & ~liberty)
        return region

    region_with(sum(Liberty.EACH))
    greedy = region_with(Liberty.SINGLE_USE)
    for region in dict.fromkeys(region for _, _, region in grown):
        yield region, region == greedy


class _Growth:
    """Takes in producers from the latest back, so each is judged after all its users."""

    def __init__(
        self, values: Values, value: Node, form: Node, allowed: int, most_arguments: int
    ) -> None:
        self.taken = 0
        self._values = values
        self._value, self._form = value, form
        self._allowed = allowed
        self._frame = Frame(form, values.layouts[value])
        self._has_product = False
        self._reads: dict[Node, dict[Position, int]] = {}
        self._readers: dict[Node, list[Node]] = {}
        siblings = values.siblings.get(value, []) if form is value else []
        is_few = sum(1 + len(root.inputs) for root in (form, *siblings)) <= most_arguments
        self._siblings = siblings if allowed & Liberty.EARLY and is_few else []
        self.taken |= Liberty.EARLY if self._siblings else 0
        self._depths = dict.fromkeys([form, *self._siblings], 0)
        self._waiting: list[tuple[int, Node]] = []
        # For members: where the value is first needed outside, unless this kernel stores it.
        self._outside = dict.fromkeys([value, *self._siblings], _INSIDE)
        self._stored: dict[Node, Position] = {}
        self._operations = self._read_count = 0
        # Less the outputs, the inputs, and the values that may yet become inputs.
        self._spare_arguments = most_arguments - 1 - len(self._siblings)

    def region(self) -> Region:
        members, inputs = [*reversed(self._siblings), self._form], list[Node]()
        for root in members:
            self._reads[root], self._readers[root] = {}, []
        for root in members:
            self._read_operands(root, self._frame.root, _Reach.EXACTLY)
        while self._waiting:
            _, node = heapq.heappop(self._waiting)
            is_taken = self._fits(node) and self._take(node)
            self._spare_arguments += is_taken and self._is_argument(node)
            (members if is_taken else inputs).append(node)
        levels = {*self._frame.kept}, {*self._frame.kept, *self._frame.reduced}
        stored = [node for node, at in self._stored.items() if variables_of(at) in levels]
        outputs = (self._value, *self._siblings, *stored)
        return Region(self._form, outputs, tuple(reversed(inputs)), tuple(members))

    def _is_argument(self, node: Node) -> bool:
        """Whether `node` would have to be passed in, if the region stopped growing here."""
        return bool(node.inputs) or node not in self._values.free

    def _fits(self, node: Node, stores: bool = False) -> bool:
        """Whether the device can still pass the kernel its arguments, with `node` taken in.

        Only a concatenation starts out with too many. It is later split between its parts.
        """
        if not node.inputs or (node.op in VIEWS and node.op is not Op.CONCAT):
            return True
        added = sum(self._is_argument(each) for each in {*node.inputs} if each not in self._reads)
        # A reduction may need a workspace for its partial results.
        has_workspace = self._frame.has_reduction or node.op in (Op.REDUCE, Op.CONTRACT)
        return added + stores + has_workspace - 1 <= self._spare_arguments

    def _take(self, node: Node) -> bool:
        values, reads = self._values, self._reads[node]
        outside = values.first_use(node, self._outside)
        is_free = node in values.free and (not node.inputs or self._has_room(node))
        # A product must see its operands narrow, and what is stored for it should be so too.
        is_free |= is_widening(node) and any(each.op is Op.CONTRACT for each in self._readers[node])
        if not is_free and not (self._may_fuse(node) and self._takes_view(node, outside)):
            return (
                self._may_fuse(node)
                and node.op not in VIEWS
                and self._take_operation(node, outside)
            )
        self._outside[node] = _INSIDE if outside is None else outside
        for position, reach in reads.items():
            self._read_operands(node, position, reach)
        return True

    def _has_room(self, node: Node) -> bool:
        return self._depths[node] < _DEEPEST and self._read_count < _MOST_READS

    def _may_fuse(self, node: Node) -> bool:
        values = self._values
        if node.op in (Op.INPUT, Op.CALL, Op.SCAN, Op.SCATTER) or not self._has_room(node):
            return False
        is_work = node.op not in VIEWS or node.op in (Op.PAD, Op.CONCAT)
        if is_work and node in values.steady and self._value not in values.steady:
            return False
        readers = (self._value if each is self._form else each for each in self._readers[node])
        return all((node, reader) in values.fusible for reader in readers)

    def _takes_view(self, node: Node, outside: int | None) -> bool:
        """Most views cost nothing. One that branches may be better stored."""
        if node.op not in (Op.PAD, Op.CONCAT):
            return node.op in VIEWS
        is_operand = any(reach & _Reach.AS_OPERAND for reach in self._reads[node].values())
        needs = Liberty.STAGE if is_operand else 0
        if outside is not None and node.op is Op.CONCAT:
            needs |= Liberty.RECOMPUTE
        if needs & ~self._allowed:
            return False
        self.taken |= needs
        return True

    def _take_operation(self, node: Node, outside: int | None) -> bool:
        (position, reach), *elsewhere = self._reads[node].items()
        if elsewhere or self._operations >= _MOST_OPERATIONS:
            return False
        is_row = reach == _Reach.REPEATEDLY and self._frame.is_row(node, position)
        reach = _Reach.EXACTLY if is_row else reach
        needs = Liberty.STAGE if reach & _Reach.AS_OPERAND else 0
        needs |= Liberty.LATE if node in self._values.later_siblings else 0
        if node.op in (Op.REDUCE, Op.CONTRACT):
            if reach & ~_Reach.PARTLY or self._has_product:
                return False
            if is_product(node) and (is_row or self._frame.has_reduction):
                return False
            needs |= Liberty.PRODUCT if is_product(node) else Liberty.REDUCTION
        if outside is not None:
            is_scalar = is_row and node.size == 1
            if self._allowed & Liberty.RECOMPUTE and not is_row and self._is_cheap(node):
                needs |= Liberty.RECOMPUTE
            elif not reach and not is_scalar and outside > self._value.serial:
                needs |= Liberty.STORE
            else:
                return False
        if reach & _Reach.REPEATEDLY or needs & ~self._allowed:
            return False
        if not self._fits(node, stores=bool(needs & Liberty.STORE)):
            return False
        if not self._read_operands(node, position, reach):
            return False
        self.taken |= needs
        self._operations += 1
        self._outside[node] = outside if outside and needs & Liberty.RECOMPUTE else _INSIDE
        if needs & Liberty.STORE:
            self._stored[node] = position
            self._spare_arguments -= 1
        return True

    def _is_cheap(self, node: Node) -> bool:
        """Whether computing `node` again costs less than loading it: it brings one load at most."""
        if node.op not in ELEMENTWISE or node.op in _COSTLY:
            return False
        loaded = {
            source
            for source in node.inputs
            if source.op is not Op.EXPAND and source not in self._values.free
        }
        return len(loaded - self._reads.keys()) <= 1

    def _read_operands(self, node: Node, position: Position, reach: int) -> bool:
        reads = self._operand_reads(node, position)
        if reads is None:
            return False
        self._has_product |= is_product(node)
        for source, (at, added) in zip(node.inputs, reads, strict=True):
            if source not in self._reads:
                self._reads[source], self._readers[source] = {}, []
                heapq.heappush(self._waiting, (-source.serial, source))
                self._spare_arguments -= self._is_argument(source)
            known = self._reads[source]
            self._read_count += at not in known
            known[at] = known.get(at, _Reach.EXACTLY) | reach | added
            self._readers[source].append(node)
            self._depths[source] = max(self._depths.get(source, 0), self._depths[node] + 1)
        return True

    def _operand_reads(self, node: Node, position: Position) -> list[tuple[Position, int]] | None:
        op = node.op
        if op in VIEWS:
            return [(at, _reach_through(node)) for at, _ in through_view(node, position)]
        if op in (Op.REDUCE, Op.CONTRACT):
            positions = self._frame.reduction(node, position)
            if positions is None:
                return None
            if op is Op.REDUCE or is_product(node):
                reach = _Reach.AS_OPERAND if op is Op.CONTRACT else _Reach.EXACTLY
                return [(at, reach) for at in positions]
            shared = _Reach.REPEATEDLY | _Reach.PARTLY
            return [
                (at, shared if _span(node, labels) < node.size else _Reach.EXACTLY)
                for at, labels in zip(positions, node.attr, strict=True)
            ]
        if op is Op.GATHER:
            looked_up = moved(
                position, node.attr, Variable("at", node.inputs[0].shape[node.attr]).index
            )
            return [(looked_up, _Reach.REPEATEDLY | _Reach.PARTLY), (position, _Reach.EXACTLY)]
        if op is Op.SCATTER:
            updates = Frame(node.inputs[1], self._values.layouts[self._value]).root
            return [(at, _Reach.CONDITIONALLY) for at in (position, updates, updates)]
        return [
            (position, _Reach.CONDITIONALLY if op is Op.SCAN else _Reach.EXACTLY)
            for _ in node.inputs
        ]


def _reach_through(view: Node) -> int:
    if view.op is Op.EXPAND:
        return _Reach.REPEATEDLY
    if view.op in (Op.PAD, Op.CONCAT):
        return _Reach.CONDITIONALLY
    if view.op is Op.WINDOW:
        axis, step, dilation = view.attr
        overlaps = view.shape[axis] > 1 and step <= (view.shape[-1] - 1) * dilation
        if overlaps:
            return _Reach.REPEATEDLY | _Reach.PARTLY
    return _Reach.EXACTLY if view.size == view.inputs[0].size else _Reach.PARTLY
