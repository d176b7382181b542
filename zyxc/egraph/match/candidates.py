"""Finding candidates: values to bind to a pattern's inputs, and those that may be its outputs.

This is cut enumeration, as in technology mapping. A cut is kept if it has the signature of a part
of the reference. Signatures ignore views, sizes and constants, so most near misses are candidates
too; proving.py rejects them. Inputs are bound a few at a time, starting at the reference's rarer
ops, because the number of cuts grows exponentially with the number of unknown inputs.
"""

from __future__ import annotations

import heapq
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from zyxc.egraph.match.normal_forms import ARITHMETIC, COMMUTATIVE, is_negation, whole_exponent
from zyxc.graph.dtypes import to_bits
from zyxc.graph.editing import descendants, strip_views
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.graph.program import Program

MOVING = frozenset({Op.RESHAPE, Op.EXPAND, Op.PERMUTE})
_MAX_CUTS = 512
_UNORDERED = COMMUTATIVE | {Op.MAX, Op.MIN, Op.WHERE}
# Equal forms may have these kinds of op in different places and numbers.
_FLEXIBLE = frozenset({"view", "slice", "cast", "arithmetic", "sum", "matmul"})


class Signature(NamedTuple):
    """The least and greatest degree of a polynomial's terms, each input having a random degree.

    Any other op counts as a new input, and sets a bit in `marks`. The lowest bit is for sums.
    """

    low: int = 0
    high: int = 0
    marks: int = 0


Binding: TypeAlias = tuple[Node | None, ...]  # for each input of the reference
_Cuts: TypeAlias = dict[tuple[Binding, Signature], int]  # with the height of each


def _kind(node: Node) -> str:
    op = node.op
    if op in MOVING or is_negation(node):
        return "view"
    if op in ARITHMETIC or whole_exponent(node):
        return "arithmetic"
    if op is Op.CONTRACT:
        return "matmul" if any(node.attr.free) else "sum"
    if op is Op.REDUCE:
        return "sum" if node.attr.combine is Op.ADD else f"reduce {node.attr.combine.name}"
    return {Op.WINDOW: "slice", Op.TANH: "exp"}.get(op) or op.name.lower()


def _random(*key: object) -> int:
    return zlib.crc32(repr(key).encode()) - 2**31


def _signature(node: Node, kind: str, operands: Sequence[Signature]) -> Signature:
    op, (a, b, _), (c, d, _) = node.op, operands[0], operands[-1]
    marks = int(kind in ("sum", "matmul"))
    for each in operands:
        marks |= each.marks
    if kind not in _FLEXIBLE:
        value = _random(kind, sorted(operands) if op in _UNORDERED else list(operands))
        # 1 + tanh(u) has to be like 1 / (1 + exp(u)).
        degree = 0 if kind == "exp" else value
        return Signature(degree, degree, marks & 1 | 2 << value % 61)
    if op in (Op.ADD, Op.SUB):
        return Signature(min(a, c), max(b, d), marks)
    if op in (Op.MUL, Op.CONTRACT):
        return Signature(a + c, b + d, marks)
    if op is Op.DIV:
        return Signature(a - c, b - d, marks)
    exponent = whole_exponent(node) or 1
    return Signature(a * exponent, b * exponent, marks)


def _input_signature(slot: int) -> Signature:
    return Signature(_random(slot), _random(slot))


class _Part(NamedTuple):
    """A value of the reference."""

    node: Node
    slots: frozenset[int]  # the inputs that it depends on
    signature: Signature
    height: int


class Sketch:
    """What the search needs to know about a reference. It is the same at any sizes."""

    def __init__(self, program: Program) -> None:
        nodes = program.nodes()
        self.inputs = nodes[: program.input_count]
        parts = {
            node: _Part(node, frozenset([slot]), _input_signature(slot), 0)
            for slot, node in enumerate(self.inputs)
        }
        kinds: dict[Node, str] = {}
        for node in ancestors(nodes[at] for at in program.outputs):
            operands = [parts[source] for source in node.inputs]
            if slots := frozenset[int]().union(*(each.slots for each in operands)):
                kind = kinds[node] = _kind(node)
                signature = _signature(node, kind, [each.signature for each in operands])
                height = max(each.height for each in operands) + (kind != "view")
                parts[node] = _Part(node, slots, signature, height)
            parts.setdefault(node, _Part(node, slots, Signature(), 0))
        self.outputs = [parts[nodes[at]] for at in program.outputs]
        self.required = set(kinds.values()) - _FLEXIBLE
        self.kinds = {"view", *kinds.values()}
        if any(node.dtype.is_half for node in nodes):
            self.kinds.add("cast")
        if "matmul" in self.kinds and "arithmetic" in self.kinds:
            self.kinds.add("sum")
        if any(kind == "sum" and _is_outer_product(node) for node, kind in kinds.items()):
            self.kinds.add("matmul")
        anchors = [parts[node] for node, kind in kinds.items() if kind in self.required]
        self.anchors = {each.signature for each in anchors}
        self.stages = list(_stages([*anchors, *self.outputs]))

    @property
    def has_sum_as_output(self) -> bool:
        return any(each.signature.low != each.signature.high for each in self.outputs)


def _is_outer_product(total: Node) -> bool:
    terms = total.inputs[0]
    return terms.op is Op.MUL and any(source.op is Op.EXPAND for source in terms.inputs)


def _stages(parts: list[_Part]) -> Iterator[tuple[_Part, frozenset[int]]]:
    """Parts to find in turn, each with the inputs that it binds: as few as possible."""
    bound = frozenset[int]()
    while parts := [part for part in parts if part.slots - bound]:
        part = min(parts, key=lambda each: (bound.isdisjoint(each.slots), len(each.slots - bound)))
        yield part, part.slots - bound
        bound |= part.slots


class Graph:
    """The nodes to search, in topological order."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.kinds = {node: _kind(node) for node in nodes}
        self.variable = descendants((node for node in nodes if node.op is Op.INPUT), nodes)
        self.users: dict[Node, list[Node]] = {node: [] for node in nodes}
        self.by_kind: dict[str, list[Node]] = {}
        for node, kind in self.kinds.items():
            if node.inputs and node in self.variable:
                self.by_kind.setdefault(kind, []).append(node)
            for source in node.inputs:
                self.users[source].append(node)
        self.truncated = False

    def candidates(self, sketch: Sketch) -> Iterator[tuple[list[Node], list[list[Node]]]]:
        """A node for each input, and for each output the nodes that may be it."""
        bindings: Iterable[Binding] = [(None,) * len(sketch.inputs)]
        if not sketch.required <= self.by_kind.keys():
            return
        for part, slots in sketch.stages:
            search = _Search(self, sketch, slots, part.height)
            bindings = {new: None for old in bindings for new in search.extended(old, part)}
        search = _Search(self, sketch, frozenset(), max(each.height for each in sketch.outputs))
        for binding in bindings:
            inputs, cuts = [node for node in binding if node], search.above(binding)
            outputs = [[node for node, _ in search.fitting(cuts, part)] for part in sketch.outputs]
            if len(inputs) == len(binding) and all(outputs):
                yield inputs, [list(dict.fromkeys(each)) for each in outputs]


class _Search:
    """Enumerates the cuts whose leaves are inputs that are already bound, or those in `slots`."""

    def __init__(self, graph: Graph, sketch: Sketch, slots: frozenset[int], height: int) -> None:
        self._graph, self._sketch, self._slots = graph, sketch, sorted(slots)
        self._max_height = 2 * height + 4  # Another spelling may take more ops.
        self._unbound: Binding = (None,) * len(sketch.inputs)
        self._free: dict[Node, _Cuts] = {}

    def extended(self, binding: Binding, part: _Part) -> Iterator[Binding]:
        if any(binding[slot] for slot in part.slots):
            cuts = self.above(binding)
        else:
            kind = self._root_kind(part)
            kinds = self._sketch.kinds if kind in _FLEXIBLE else [kind]
            roots = (node for each in sorted(kinds) for node in self._graph.by_kind.get(each, ()))
            cuts = {node: self._free_cuts(node) for node in roots if self._may_be(node, part)}
        for _, found in self.fitting(cuts, part):
            yield tuple([old or new for old, new in zip(binding, found, strict=True)])

    def fitting(self, cuts: dict[Node, _Cuts], part: _Part) -> Iterator[tuple[Node, Binding]]:
        for node, own in cuts.items():
            for binding, signature in own if self._may_be(node, part) else ():
                is_complete = signature == part.signature and all(binding[x] for x in part.slots)
                if is_complete and node not in binding:
                    yield node, binding

    def _root_kind(self, part: _Part) -> str:
        return _kind(strip_views(part.node, MOVING)[0])

    def _may_be(self, node: Node, part: _Part) -> bool:
        if node.op in MOVING:
            wanted = strip_views(part.node, [Op.RESHAPE])[0].op
            # A lone product can have its operands transposed instead.
            is_transposed = wanted is Op.CONTRACT and len(self._sketch.outputs) > 1
            return node.op is wanted or (is_transposed and node.op is Op.PERMUTE)
        return node.dtype is part.node.dtype or part not in self._sketch.outputs

    def above(self, binding: Binding) -> dict[Node, _Cuts]:
        """The cuts that have a bound input among their leaves."""
        cuts: dict[Node, _Cuts] = {}
        bound = [slot for slot, node in enumerate(binding) if node]
        for slot, node in enumerate(binding):
            if node:
                cuts.setdefault(node, {})[self._leaf(slot, node)] = 0
        waiting, seen = sorted((node.serial, node) for node in cuts), set(cuts)
        while waiting:
            _, node = heapq.heappop(waiting)
            if node.inputs and self._graph.kinds[node] in self._sketch.kinds:
                operands = [self._free_cuts(x) | cuts.get(x, {}) for x in node.inputs]
                for cut, height in self._merged(node, operands).items():
                    if any(cut[0][slot] for slot in bound):
                        cuts.setdefault(node, {})[cut] = height
            for user in self._graph.users[node] if node in cuts else ():
                if user not in seen:
                    seen.add(user)
                    heapq.heappush(waiting, (user.serial, user))
        return cuts

    def _leaf(self, slot: int, node: Node) -> tuple[Binding, Signature]:
        return (*self._unbound[:slot], node, *self._unbound[slot + 1 :]), _input_signature(slot)

    def _is_leaf(self, node: Node) -> bool:
        return not (self._slots and node.inputs and self._graph.kinds[node] in self._sketch.kinds)

    def _free_cuts(self, root: Node) -> _Cuts:
        """The cuts that have no bound input."""
        free = self._free
        if root in free:
            return free[root]
        for node in ancestors([root], lambda x: x in free or self._is_leaf(x)):
            if node in free:
                continue
            cuts = free[node] = {}
            if not self._is_leaf(node):
                cuts |= self._merged(node, [free[source] for source in node.inputs])
            if node not in self._graph.variable:
                cuts[self._unbound, Signature()] = 0
            for slot in self._slots if node.op not in MOVING else ():
                if node.dtype is self._sketch.inputs[slot].dtype:
                    cuts[self._leaf(slot, node)] = 0
        return free[root]

    def _merged(self, node: Node, operands: list[_Cuts]) -> _Cuts:
        kind, first = self._graph.kinds[node], node.inputs[0]
        if node.op in MOVING:
            return {cut: height for cut, height in operands[0].items() if any(cut[0])}
        if node.op is Op.DIV and first.op is Op.CONSTANT and first.attr == to_bits(1, first.dtype):
            operands[0] = {(self._unbound, Signature()): 0}  # The 1 of a reciprocal is no input.
        partial: list[tuple[Binding, tuple[Signature, ...], int]] = [(self._unbound, (), 0)]
        for cuts in operands:
            pairs = (
                (both, (*signatures, signature), max(height, own))
                for binding, signatures, height in partial
                for (other, signature), own in cuts.items()
                if (both := _union(binding, other))
            )
            partial = list(itertools.islice(pairs, _MAX_CUTS**2))
        merged: _Cuts = {}
        for binding, signatures, height in sorted(partial, key=lambda each: each[2]):
            if height < self._max_height and any(binding):
                if len(merged) == _MAX_CUTS:
                    self._graph.truncated = True
                    break
                signature = _signature(node, kind, signatures)
                if kind in _FLEXIBLE or signature in self._sketch.anchors:
                    merged.setdefault((binding, signature), height + 1)
        return merged


def _union(these: Binding, those: Binding) -> Binding | None:
    both = []
    for this, that in zip(these, those, strict=True):
        if this and that and this is not that:
            return None
        both.append(this or that)
    return tuple(both)
