"""Fusion regions: the subgraphs that could each run as one kernel, including epilogue fusion."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator
from dataclasses import dataclass

from zyxc.graph.narrow import is_widening
from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, OPAQUE, SLOW_OPS, VIEWS, Op
from zyxc.kernel.ir.index import Variable
from zyxc.kernel.lower.indexing import LoopNest, Position, set_axis, through_view, variables_of
from zyxc.plan.fusion.values import Values

_MAX_OPERATIONS = 96
_MAX_READS = 4096
_MAX_DEPTH = 64
_NEVER_FUSED = OPAQUE | {Op.INPUT, Op.SCAN, Op.SCATTER}
_CUT_HEIGHTS = 16  # A cut through a chain is this thick, so that it spares short side branches.
_INSIDE = -1  # in place of the position of a use, when the user is part of the region


class FusionOption:
    """Fusions that do not always pay. A region is grown with and without each that applies.

    These are bits of a plain int, since the operators of enum flags would dominate planning.
    """

    EPILOGUE = 1  # epilogue fusion: apply a matmul's consumers to its register tile
    REDUCTION = 2  # fuse a reduction into its consumer
    STORE = 4  # multi-output fusion: fuse a shared producer, and store it for its other users
    RECOMPUTE = 8  # fuse a cheap shared producer, which its other users compute again
    PACKING = 16  # prologue fusion: compute or pad a matmul's operand while packing it
    HORIZONTAL = 32  # horizontal fusion: also compute and store the root's followers
    INLINE_FOLLOWER = 64  # fuse a producer that a horizontal or tiled kernel could have stored
    PREFERRED = 128  # fuse a producer by its preferred e-node, although its e-class has others

    ALL = (EPILOGUE, REDUCTION, STORE, RECOMPUTE, PACKING, HORIZONTAL, INLINE_FOLLOWER, PREFERRED)
    GREEDY = EPILOGUE | REDUCTION | PACKING | INLINE_FOLLOWER | PREFERRED


class _Access:
    """Flags for how the kernel's loops access a value."""

    ONCE = 0  # each element exactly once
    PARTLY = 1
    REPEATEDLY = 2
    CONDITIONALLY = 4
    AS_OPERAND = 8  # of a matmul


@dataclass(frozen=True)
class Region:
    enode: Node  # the e-node by which this region computes its root
    outputs: tuple[Node, ...]  # the root, its horizontal followers, and stored interior values
    inputs: tuple[Node, ...]
    members: tuple[Node, ...]  # latest first


def is_matmul(node: Node) -> bool:
    """Whether a contraction reuses both operands: a matmul or convolution, not a batch of dots."""
    return node.op is Op.CONTRACT and min(node.attr.free_sizes(node.shape)) > 1


def regions(
    values: Values, value: Node, enode: Node, max_arguments: int
) -> Iterator[tuple[Region, bool]]:
    """Each region that computes `value` by `enode`, and whether it is the greedy one."""
    grown: list[tuple[int, int, Region]] = []  # the options allowed, those used, and the result

    def region_with(allowed: int) -> Region:
        # Forbidding an option that a region did not use gives the same region.
        for wider, used, region in grown:
            if not (used & ~allowed or allowed & ~wider):
                return region
        builder = _RegionBuilder(values, value, enode, allowed, max_arguments)
        region = builder.region()
        if cut := _aligned_cut(builder.limited_at, values.heights[value]):
            builder = _RegionBuilder(values, value, enode, allowed, max_arguments, cut)
            region = builder.region()
        grown.append((allowed, builder.used, region))
        for option in FusionOption.ALL:
            if option & builder.used:
                region_with(allowed & ~option)
        return region

    region_with(sum(FusionOption.ALL))
    greedy = region_with(FusionOption.GREEDY)
    for region in dict.fromkeys(region for _, _, region in grown):
        yield region, region == greedy


def _aligned_cut(limited_at: int, root: int) -> range | None:
    """The heights at which to cut a chain that is too long for one kernel.

    Where a limit stops a region depends on its root, and each such place is the root of more
    regions, until every op is. Cuts at round heights are shared by all the regions nearby.
    """
    if not 2 * _CUT_HEIGHTS <= limited_at < root:
        return None
    near_limit = range(limited_at + 1, limited_at + 2 + (root - limited_at) // 3)
    roundest = max(near_limit, key=lambda height: height & -height)
    return range(roundest - _CUT_HEIGHTS, roundest)


class _RegionBuilder:
    """Fuses producers in reverse topological order, so each is decided after all its users."""

    def __init__(
        self,
        values: Values,
        value: Node,
        enode: Node,
        allowed: int,
        max_arguments: int,
        cut: Container[int] = (),
    ) -> None:
        self.used = 0
        self.limited_at = 0  # the greatest height of a value that a limit on size kept out
        self._cut = cut
        self._values = values
        self._value, self._enode = value, enode
        self._allowed = allowed
        self._loops = LoopNest(enode, values.layouts[value])
        self._has_matmul = False
        self._reads: dict[Node, dict[Position, int]] = {}
        self._readers: dict[Node, list[Node]] = {}
        followers = values.horizontal_groups.get(value, []) if enode is value else []
        arguments_fit = sum(1 + len(root.inputs) for root in (enode, *followers)) <= max_arguments
        self._followers = followers if allowed & FusionOption.HORIZONTAL and arguments_fit else []
        self.used |= FusionOption.HORIZONTAL if self._followers else 0
        self._depths = dict.fromkeys([enode, *self._followers], 0)
        self._worklist: list[tuple[int, Node]] = []
        # For members: where the value is first needed outside, unless this kernel stores it.
        self._outside = dict.fromkeys([value, *self._followers], _INSIDE)
        self._stored: dict[Node, Position] = {}
        self._operations = self._read_count = 0
        # What is left after the outputs, the inputs, and the values that may yet become inputs.
        self._spare_arguments = max_arguments - 1 - len(self._followers)

    def region(self) -> Region:
        members, inputs = [*reversed(self._followers), self._enode], list[Node]()
        for root in members:
            self._reads[root], self._readers[root] = {}, []
        for root in members:
            self._read_operands(root, self._loops.root, _Access.ONCE)
        while self._worklist:
            _, node = heapq.heappop(self._worklist)
            needs = FusionOption.PREFERRED if node in self._values.other_enodes else 0
            is_fused = not needs & ~self._allowed and self._arguments_fit(node)
            is_fused = is_fused and self._try_fuse(node)
            self.used |= needs if is_fused else 0
            self._spare_arguments += is_fused and self._is_argument(node)
            (members if is_fused else inputs).append(node)
            is_full = self._operations >= _MAX_OPERATIONS or not self._within_limits(node)
            if is_full and not is_fused:
                self.limited_at = max(self.limited_at, self._values.heights[node])
        levels = (
            {*self._loops.parallel_axes},
            {*self._loops.parallel_axes, *self._loops.reduction_axes},
        )
        stored = [node for node, at in self._stored.items() if variables_of(at) in levels]
        outputs = (self._value, *self._followers, *stored)
        return Region(self._enode, outputs, tuple(reversed(inputs)), tuple(members))

    def _is_argument(self, node: Node) -> bool:
        """Whether `node` would have to be passed in, if the region stopped growing here."""
        return bool(node.inputs) or node not in self._values.free

    def _arguments_fit(self, node: Node, stores: bool = False) -> bool:
        """Whether the kernel stays within the device's limit on arguments if `node` is fused.

        Only a concatenation starts out with too many. It is later split between its parts.
        """
        if not node.inputs or (node.op in VIEWS and node.op is not Op.CONCAT):
            return True
        added = sum(self._is_argument(each) for each in {*node.inputs} if each not in self._reads)
        # A reduction may need a workspace for its partial results.
        has_workspace = self._loops.has_reduction or node.op in (Op.REDUCE, Op.CONTRACT)
        return added + stores + has_workspace - 1 <= self._spare_arguments

    def _try_fuse(self, node: Node) -> bool:
        values, reads = self._values, self._reads[node]
        outside = values.first_use(node, self._outside)
        is_free = node in values.free and (not node.inputs or self._within_limits(node))
        # Always fuse a widening cast into a contraction, so that its operand is stored narrow.
        is_free |= is_widening(node) and any(each.op is Op.CONTRACT for each in self._readers[node])
        is_free |= node in values.inlined and self._arguments_fit(node)
        is_free |= node in values.masks.limit  # It becomes the end of a loop.
        if not is_free and not (self._may_fuse(node) and self._try_fuse_view(node, outside)):
            return (
                self._may_fuse(node)
                and node.op not in VIEWS
                and self._try_fuse_operation(node, outside)
            )
        self._outside[node] = _INSIDE if outside is None else outside
        for position, access in reads.items():
            self._read_operands(node, position, access)
        return True

    def _within_limits(self, node: Node) -> bool:
        return self._depths[node] < _MAX_DEPTH and self._read_count < _MAX_READS

    def _may_fuse(self, node: Node) -> bool:
        values = self._values
        if node.op in _NEVER_FUSED or not self._within_limits(node):
            return False
        if values.heights[node] in self._cut:
            return False
        is_work = node.op not in VIEWS or node.op in (Op.PAD, Op.CONCAT)
        if is_work and node in values.invariant and self._value not in values.invariant:
            return False
        readers = (self._value if each is self._enode else each for each in self._readers[node])
        return all((node, reader) in values.fusible for reader in readers)

    def _try_fuse_view(self, node: Node, outside: int | None) -> bool:
        """Most views cost nothing. Padding and concatenation branch, so may be better stored."""
        if node.op not in (Op.PAD, Op.CONCAT):
            return node.op in VIEWS
        is_operand = any(access & _Access.AS_OPERAND for access in self._reads[node].values())
        needs = FusionOption.PACKING if is_operand else 0
        if outside is not None and node.op is Op.CONCAT:
            needs |= FusionOption.RECOMPUTE
        if needs & ~self._allowed:
            return False
        self.used |= needs
        return True

    def _try_fuse_operation(self, node: Node, outside: int | None) -> bool:
        (position, access), *elsewhere = self._reads[node].items()
        if elsewhere or self._operations >= _MAX_OPERATIONS:
            return False
        is_row = access == _Access.REPEATEDLY and self._loops.is_row(node, position)
        access = _Access.ONCE if is_row else access
        needs = FusionOption.PACKING if access & _Access.AS_OPERAND else 0
        needs |= FusionOption.INLINE_FOLLOWER if node in self._values.by_products else 0
        if node.op in (Op.REDUCE, Op.CONTRACT):
            if access & ~_Access.PARTLY or self._has_matmul:
                return False
            if is_matmul(node) and (is_row or self._loops.has_reduction):
                return False
            needs |= FusionOption.EPILOGUE if is_matmul(node) else FusionOption.REDUCTION
        if outside is not None:
            is_scalar = is_row and node.size == 1
            if self._allowed & FusionOption.RECOMPUTE and not is_row and self._is_cheap(node):
                needs |= FusionOption.RECOMPUTE
            elif not access and not is_scalar and outside > self._value.serial:
                needs |= FusionOption.STORE
            else:
                return False
        if access & _Access.REPEATEDLY or needs & ~self._allowed:
            return False
        if not self._arguments_fit(node, stores=bool(needs & FusionOption.STORE)):
            return False
        if not self._read_operands(node, position, access):
            return False
        self.used |= needs
        self._operations += 1
        self._outside[node] = outside if outside and needs & FusionOption.RECOMPUTE else _INSIDE
        if needs & FusionOption.STORE:
            self._stored[node] = position
            self._spare_arguments -= 1
        return True

    def _is_cheap(self, node: Node) -> bool:
        """Whether recomputing `node` is cheaper than loading it: it adds at most one load."""
        if node.op not in ELEMENTWISE or node.op in SLOW_OPS:
            return False
        loaded = {
            source
            for source in node.inputs
            if source.op is not Op.EXPAND and source not in self._values.free
        }
        return len(loaded - self._reads.keys()) <= 1

    def _read_operands(self, node: Node, position: Position, access: int) -> bool:
        reads = self._operand_reads(node, position)
        if reads is None:
            return False
        self._has_matmul |= is_matmul(node)
        for source, (at, added) in zip(node.inputs, reads, strict=True):
            if source not in self._reads:
                self._reads[source], self._readers[source] = {}, []
                heapq.heappush(self._worklist, (-source.serial, source))
                self._spare_arguments -= self._is_argument(source)
            known = self._reads[source]
            self._read_count += at not in known
            known[at] = known.get(at, _Access.ONCE) | access | added
            self._readers[source].append(node)
            self._depths[source] = max(self._depths.get(source, 0), self._depths[node] + 1)
        return True

    def _operand_reads(self, node: Node, position: Position) -> list[tuple[Position, int]] | None:
        op = node.op
        if op in VIEWS:
            return [(at, _access_through(node)) for at, _ in through_view(node, position)]
        if op in (Op.REDUCE, Op.CONTRACT):
            positions = self._loops.reduction(node, position)
            if positions is None:
                return None
            if op is Op.REDUCE or is_matmul(node):
                access = _Access.AS_OPERAND if op is Op.CONTRACT else _Access.ONCE
                return [(at, access) for at in positions]
            shared = _Access.REPEATEDLY | _Access.PARTLY
            # An operand's element is read once for each row or column of the other.
            uses = zip(positions, reversed(node.attr.free_sizes(node.shape)), strict=True)
            return [(at, shared if count > 1 else _Access.ONCE) for at, count in uses]
        if op is Op.GATHER:
            looked_up = set_axis(
                position, node.attr, Variable("at", node.inputs[0].shape[node.attr]).index
            )
            is_sparse = node.size < node.inputs[0].size
            access = _Access.CONDITIONALLY if is_sparse else _Access.REPEATEDLY
            return [(looked_up, access | _Access.PARTLY), (position, _Access.ONCE)]
        if op is Op.SCATTER:
            updates = LoopNest(node.inputs[1], self._values.layouts[self._value]).root
            return [(at, _Access.CONDITIONALLY) for at in (position, updates, updates)]
        return [
            (position, _Access.CONDITIONALLY if op is Op.SCAN else _Access.ONCE)
            for _ in node.inputs
        ]


def _access_through(view: Node) -> int:
    if view.op is Op.EXPAND:
        return _Access.REPEATEDLY
    if view.op in (Op.PAD, Op.CONCAT):
        return _Access.CONDITIONALLY
    if view.op is Op.WINDOW:
        axis, step, dilation = view.attr
        overlaps = view.shape[axis] > 1 and step <= (view.shape[-1] - 1) * dilation
        if overlaps:
            return _Access.REPEATEDLY | _Access.PARTLY
    return _Access.ONCE if view.size == view.inputs[0].size else _Access.PARTLY
