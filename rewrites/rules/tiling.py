"""Tiling: a large intermediate need not be stored, if all work on it is parallel along its rows.

This derives attention, a linear layer with its loss, and chains of matmuls that stay in cache. A
gradient that cannot run with its forward pass computes the intermediate again.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from zyxc.graph.editing import strip_views
from zyxc.graph.narrow import is_widening
from zyxc.graph.node import Node, ancestors, topological_order
from zyxc.graph.ops import ELEMENTWISE, LEAVES, OPAQUE, VIEWS, Op
from zyxc.kernel.tiled.axes import STAGE_OPS, core_of, divisions

NAME = "tile-rows"
# The hand-written kernels that this rule replaced. Their names still disable what they covered.
_ATTENTION = {
    "plain": ("", "/flat"),
    "causal": ("/causal", "/flat/causal"),
    "masked": ("/masked", "/where", "/filled", "/flat/filled"),
    "biased": ("/biased", "/added"),
}
ALIASES = frozenset(
    f"attention{suffix}{direction}"
    for suffixes in _ATTENTION.values()
    for suffix in suffixes
    for direction in ("", "/backward")
)

_MIN_BYTES = 1 << 14  # of a batch of scores, for which tiling also saves barriers and copies
_MIN_EXPANDED_BYTES, _EXPANSION = 1 << 19, 8
_UNCACHED_BYTES = 1 << 22
_MAX_MEMBERS = 400
_MAX_PASSES = 4  # over one intermediate, each of which computes it again
_MAX_STATISTIC_OPS = 16
_LOCAL = ELEMENTWISE | VIEWS


class TiledRegion(NamedTuple):
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


def tiled_regions(
    nodes: Sequence[Node], roots: Collection[Node], disable: frozenset[str]
) -> Iterator[TiledRegion]:
    """Subgraphs of `nodes` that could each be one tiled kernel."""
    seeds = [x for x in nodes if _is_large(x) or _may_be_scores(x)] if NAME not in disable else []
    users: dict[Node, list[Node]] = {node: [] for node in nodes} if seeds else {}
    for node in users:
        for source in dict.fromkeys(node.inputs):
            users[source].append(node)
    seen: set[Node] = set()
    for seed in seeds:
        if seed not in seen:
            single = _Component(seed, users, roots)
            if not (_is_large(seed) or any(node.op is Op.EXP for node in single.large)):
                continue
            chained = _Component(seed, users, roots, is_chained=True)
            seen |= single.large
            regions = single.regions(_MAX_PASSES)
            if not regions or not all(regions):  # as with statistics along both axes
                regions = _Component(seed, users, roots, has_statistics=False).regions(_MAX_PASSES)
            regions += chained.regions(1) if chained.large > single.large else ()
            yield from (each for each in regions if each and disable.isdisjoint(_aliases(each)))


def _may_be_scores(node: Node) -> bool:
    is_batched = node.op is Op.CONTRACT and node.attr.batch and node.nbytes >= _MIN_BYTES
    return bool(is_batched) and 2 * node.size >= max(operand.size for operand in node.inputs)


def _is_large(node: Node) -> bool:
    if node.op not in STAGE_OPS or node.nbytes < _MIN_EXPANDED_BYTES:
        return False
    read = [min(x.size, sum(each.size for each in _stored_behind(x))) for x in node.inputs]
    expands = node.size >= _EXPANSION * max(read)
    is_uncached = node.nbytes >= _UNCACHED_BYTES and node.size >= min(read)
    return is_uncached or expands


def _stored_behind(operand: Node) -> list[Node]:
    """What `operand` is a view of, or is broadcast from."""

    def is_stored(node: Node) -> bool:
        return node.op not in VIEWS and (node.op not in ELEMENTWISE or node.size < operand.size)

    found: list[Node] = []
    for node in (waiting := [operand]):
        if is_stored(node) or len(waiting) > _MAX_STATISTIC_OPS:
            found.append(node)
        else:
            waiting += (each for each in node.inputs if each not in waiting)
    return [node for node in found if node.op not in (Op.CONSTANT, Op.IOTA)]


class _Component:
    """A large value, all that is computed from it element by element, and what reduces those.

    If `is_chained`, it goes on through matmuls whose results are as large. Without
    `has_statistics`, what reads one of its reductions is left to a later pass.
    """

    def __init__(
        self,
        seed: Node,
        users: dict[Node, list[Node]],
        roots: Collection[Node],
        *,
        is_chained: bool = False,
        has_statistics: bool = True,
    ) -> None:
        self._seed, self._users, self._roots = seed, users, roots
        self._has_statistics = has_statistics
        self.large, self._sinks = {seed}, set[Node]()
        # With their rows' statistics, and the formulas that they read, such as masks.
        self._members = {seed}
        waiting = [seed]
        while waiting and len(self._members) < _MAX_MEMBERS:
            for node in waiting:
                for user in users[node]:
                    goes_on = is_chained and user.op is Op.CONTRACT and user.size >= seed.size
                    goes_on |= user.op in STAGE_OPS - {Op.CONTRACT} and user.size >= node.size
                    if user.op in _LOCAL or goes_on:
                        waiting += [] if user in self.large else [user]
                        self.large.add(user)
                    elif user.op not in OPAQUE:
                        self._sinks.add(user)
                if len(waiting) > _MAX_MEMBERS:
                    break
            self._members |= self.large | self._sinks
            elementwise = (node for node in waiting if node.op in _LOCAL)
            sources = [
                x for node in elementwise for each in node.inputs for x in self._absorb(each)
            ]
            waiting = [each for each in dict.fromkeys(sources) if each not in self.large]
            self.large.update(waiting)
        self._is_bounded = len(self._members) < _MAX_MEMBERS

    def _absorb(self, operand: Node) -> Iterator[Node]:
        """Take in what lies behind an elementwise operand. Yields other large matmuls there."""
        for node, is_broadcast in (waiting := [(operand, False)]):
            if node in self._members or len(self._members) > _MAX_MEMBERS:
                continue
            if node.op in STAGE_OPS and not is_broadcast:
                yield node
            elif node.op in VIEWS or self._is_formula(node):
                self._members.add(node)
                waiting += ((x, is_broadcast or x.size < node.size) for x in node.inputs)
            elif self._has_statistics:
                self._members |= self._statistic(node)

    def _is_formula(self, node: Node) -> bool:
        """Whether storing `node` would take memory that grows as the seed's does."""
        seed = self._seed
        sides = seed.attr.free_sizes(seed.shape) if seed.op is Op.CONTRACT else seed.shape[-2:]
        is_square = node.size >= min(sides) ** 2 and sum(size > 1 for size in node.shape) > 1
        return (node.op in ELEMENTWISE or node.op is Op.GATHER) and (
            is_square or node.size >= math.prod(sides)
        )

    def _statistic(self, node: Node) -> set[Node]:
        """The nodes by which `node` follows from this component's reductions, if it does."""
        behind = [node]
        for each in behind:
            if each.op in _LOCAL and each not in self._members and len(behind) < _MAX_STATISTIC_OPS:
                behind += (source for source in each.inputs if source not in behind)
        found = {each for each in behind if each in self._members and not _is_matmul(each)}
        for each in topological_order(behind):
            if each.op in _LOCAL and not found.isdisjoint(each.inputs):
                found.add(each)
        return found

    def regions(self, most: int) -> list[TiledRegion | None]:
        """One for each pass: the outputs that can be computed at one time."""
        passes: list[list[Node]] = []
        for output in self._outputs() if self._is_bounded else ():
            if passes and not _depends(self._inputs([output]), passes[-1]):
                passes[-1].append(output)
            elif len(passes) == most:
                return []
            else:
                passes.append([output])
        return list(map(self._region, passes))

    def _outputs(self) -> list[Node]:
        computed = core_of(topological_order(self._members))
        leaving = (
            strip_views(node, VIEWS - {Op.CONCAT})[0]
            for node in computed
            if node in self._roots
            or not self._members.issuperset(self._users[node])
            or (node in self._sinks and not self._has_statistics)
        )
        return topological_order(set(leaving))

    def _region(self, outputs: list[Node]) -> TiledRegion | None:
        if all(each in self.large for each in outputs):
            return None
        options = [outputs]
        if len(outputs) == 1 and (epilogue := self._epilogue(*outputs)):
            options.insert(0, epilogue)
        for members in options:
            ends = members[-1:] if members is not outputs else outputs
            inputs = self._inputs(ends, members)
            core = core_of([x for x in ancestors(ends, inputs.__contains__) if x not in inputs])
            stages = sum(node.op in STAGE_OPS for node in core)
            if stages > 1 and core.keys() >= set(ends) and divisions(core):
                return TiledRegion(tuple(inputs), tuple(ends))
        return None

    def _epilogue(self, sink: Node) -> list[Node]:
        """It and its elementwise users, as far as only the last value is needed."""
        members, length, waiting = [sink], 0, set(self._users[sink])
        while waiting and members[-1] not in self._roots and len(members) < _MAX_STATISTIC_OPS:
            waiting.remove(user := min(waiting, key=lambda each: each.serial))
            is_closed = not waiting
            if user.op not in ELEMENTWISE and not (is_closed and user.op is Op.RESHAPE):
                break
            members.append(user)
            waiting.update(self._users[user])
            length = len(members) if is_closed and user.op in ELEMENTWISE else length
        return members[:length]

    def _inputs(self, ends: Sequence[Node], also: Collection[Node] = ()) -> dict[Node, None]:
        """In the order of first use, so that equal layers give equal kernels."""
        inputs: dict[Node, None] = {}
        seen: set[Node] = set()
        waiting = [(node, 0) for node in reversed(ends)]
        while waiting:
            node, least = waiting.pop()
            if node in seen:
                continue
            seen.add(node)
            is_free = (
                node.op in VIEWS - {Op.PAD} or is_widening(node) or node.op in LEAVES - {Op.INPUT}
            )
            # A reduction of a broadcast, as in pairwise distances, never stores its operand.
            is_free |= node.op in ELEMENTWISE and 0 < least <= node.size
            is_own = node in self._members and (
                node in ends or self._has_statistics or node not in self._sinks
            )
            if is_free or is_own or node in also:
                least = (
                    node.inputs[0].size if node.op in STAGE_OPS and not _is_matmul(node) else least
                )
                waiting += ((source, least) for source in reversed(node.inputs))
            else:
                inputs[node] = None
        return inputs


def _is_matmul(node: Node) -> bool:
    return node.op is Op.CONTRACT and any(node.attr.free)


def _depends(nodes: Iterable[Node], on: Collection[Node]) -> bool:
    first = min(each.serial for each in on)
    seen, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) in on:
            return True
        if node.serial > first and node not in seen:
            seen.add(node)
            waiting += node.inputs
    return False


def _aliases(region: TiledRegion) -> set[str]:
    members = ancestors(region.outputs, region.inputs.__contains__)
    ops = {node.op for node in members if node not in region.inputs}
    if Op.EXP not in ops or not any(_is_matmul(x) and x.attr.batch for x in members):
        return set()
    kind = "biased" if Op.ADD in ops else "causal" if Op.IOTA in ops else "plain"
    kind = "masked" if any(not node.dtype.is_float for node in region.inputs) else kind
    direction = "/backward" if sum(map(_is_matmul, set(members) - {*region.inputs})) > 2 else ""
    return {"attention", *(f"attention{suffix}{direction}" for suffix in _ATTENTION[kind])}
