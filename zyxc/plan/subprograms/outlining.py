"""Cutting a program into parts that are planned apart: each repeated block, and the rest.

A layer's forward pass and its gradient lie far apart, and other parts run in between. Each part
sees that as an "external" CONTROL instruction, which reads what the part has exported so far and
whose results are its next imports. So no kernel of it can close a cycle through another part.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from zyxc.graph import build, control
from zyxc.graph.node import Node, Shape, ancestors
from zyxc.graph.ops import OPAQUE, Op
from zyxc.graph.program import Control, Instruction, Program
from zyxc.graph.sizes.masks import Limits
from zyxc.kernel.lower.indexing import Layout
from zyxc.kernel.lower.layout import choose_layouts
from zyxc.kernel.lower.liveness import Masks, results_of
from zyxc.plan.subprograms.repeats import Block, Copies, Graph, find_blocks
from zyxc.rewrites.rules.graph import Graph as RuleGraph
from zyxc.rewrites.rules.products.select_first import partly_needed

EXTERNAL = Control("external", ())


class Part(NamedTuple):
    program: Program
    # For each instruction, the position in the whole program that it stands for in each copy.
    positions: Sequence[Copies]
    # Its instructions that hold a value for other parts, and those that hold a result of the whole.
    exports: Sequence[int] = ()
    results: Sequence[int] = ()
    # Slices that other parts read in place: by position, what each is of, and its offset in bytes.
    slices: Mapping[int, tuple[int, int]] = {}

    @classmethod
    def whole(cls, program: Program) -> Part:
        return cls(program, [(at,) for at in range(len(program.instructions))])

    @property
    def copy_count(self) -> int:
        return len(self.positions[0]) if self.positions else 1


def outline(program: Program, has_views: bool) -> list[Part]:
    """What is not repeated, and then each repeated block."""
    graph = Graph(program)
    if not (blocks := find_blocks(graph, _partly_needed(program))):
        return [Part.whole(program)]
    cuts = {at for block in blocks for at in _imports(program, graph, block)}
    sliced = cuts & graph.cloned.keys()
    rest = graph.users.keys() - {at for block in blocks for copies in block for at in copies}
    cuts |= _imports(program, graph, [(at,) for at in rest | sliced])
    layouts = _layouts(program, cuts | {graph.steps[at].operands[0] for at in sliced})
    slices = dict(_contiguous(graph, sliced, layouts)) if has_views else {}
    cuts.update(source for source, _ in slices.values())
    remainder: Block = [(at,) for at in sorted(rest | (sliced - slices.keys()))]
    live = _live(program)
    first, *others = (
        _PartBuilder(program, graph, cuts, layouts, live).part(block)
        for block in (remainder, *blocks)
    )
    return [first._replace(slices=slices), *others]


def _partly_needed(program: Program) -> set[int]:
    """A slice could not move into a block, such as the last token's into the last layer."""
    nodes = program.nodes()
    roots = {nodes[at] for at in program.results}
    partial = partly_needed(RuleGraph(ancestors(roots), roots))
    return {at for at, node in enumerate(nodes) if node in partial}


def _live(program: Program) -> dict[int, Limits]:
    nodes = program.nodes() if program.sizes else []
    needed = ancestors(nodes[at] for at in program.results if nodes)
    found = Masks.of(program, nodes).live(needed, results_of(program, nodes))
    return {
        at: tuple(limit._replace(size=limit.size.attr) for limit in found[node])
        for at, node in enumerate(nodes)
        if node in found
    }


def _imports(program: Program, graph: Graph, block: Block) -> set[int]:
    sources = {x for copies in block for x in graph.sources(copies)}.difference(block)
    return {at for copies in sources if not _are_inputs(program, copies) for at in copies}


def _contiguous(
    graph: Graph, sliced: set[int], layouts: Mapping[Shape, Layout]
) -> Iterator[tuple[int, tuple[int, int]]]:
    for at in sliced:
        _, (source,), shape, dtype, (axis, start, step) = graph.steps[at]
        orders = layouts[shape], layouts[graph.steps[source].shape]
        is_row_major = all(list(order) == sorted(order) for order in orders)
        if is_row_major and step == math.prod(shape[:axis]) == 1 and source not in graph.cloned:
            yield at, (source, start * math.prod(shape[axis + 1 :]) * dtype.itemsize)


def _are_inputs(program: Program, copies: Copies) -> bool:
    return max(copies) < program.input_count


def _layouts(program: Program, cuts: set[int]) -> dict[Shape, Layout]:
    """One for each shape, so that all sides of a cut agree: the usual one in the flat program."""
    nodes = program.nodes()
    row_major = {nodes[at] for at in program.results}
    row_major.update(source for node in nodes if node.op in OPAQUE for source in node.inputs)
    flat = choose_layouts(nodes, row_major, {})
    votes = collections.Counter((nodes[at].shape, flat[nodes[at]]) for at in sorted(cuts))
    return dict(choice for choice, _ in reversed(votes.most_common()))


class _PartBuilder:
    def __init__(
        self,
        whole: Program,
        graph: Graph,
        cuts: set[int],
        layouts: Mapping[Shape, Layout],
        live: Mapping[int, Limits],
    ) -> None:
        self._live = live
        self._whole, self._graph, self._cuts, self._layouts = whole, graph, cuts, layouts
        self._nodes: dict[Copies, Node] = {}
        self._positions: dict[Node, Copies] = {}
        self._external: Node | None = None
        self._unsent: list[Node] = []  # exports since the last external instruction
        self._now: Copies = ()

    def part(self, block: Block) -> Part:
        whole = self._whole
        every_result = set(whole.results)
        # Only these may be views that share a buffer, since nothing else reads them.
        only_returned = set(whole.outputs) - set(whole.results[len(whole.outputs) :]) - self._cuts
        exports, results, outputs, stored = [], [], list[Node](), list[Node]()
        live: dict[Node, Limits] = {}
        for copies in block:
            self._now = copies
            node = self._node(copies, is_own=True)
            if not self._cuts.isdisjoint(copies):
                exports.append(self._add(build.permute(node, self._layouts[node.shape]), copies))
                self._unsent.append(exports[-1])
                live[exports[-1]] = self._limits(copies, self._layouts[node.shape])
            if not every_result.isdisjoint(copies):
                live[node] = self._limits(copies, range(len(node.shape)))
                results.append(node)
                (outputs if only_returned.issuperset(copies) else stored).append(node)
        self._unsent += stored  # Only now, so that they can fuse with work after an import.
        outputs.append(self._external_work())
        nodes = sorted(self._positions, key=lambda node: node.op is not Op.INPUT)
        numbers = {node: at for at, node in enumerate(nodes)}
        inputs = [node for node in nodes if node.op is Op.INPUT]
        invariant = set(whole.invariant)
        program = Program(
            tuple(
                Instruction(x.op, tuple(map(numbers.__getitem__, x.inputs)), x.shape, x.dtype, attr)
                for x in nodes
                for attr in [numbers[x] if x.op is Op.INPUT else x.attr]
            ),
            len(inputs),
            tuple(numbers[node] for node in outputs),
            invariant=tuple(numbers[x] for x in inputs if invariant.issuperset(self._positions[x])),
        )
        if bounds := dict(whole.sizes):
            sizes = ((numbers[x], bounds.get(self._positions[x][0])) for x in inputs)
            program = replace(
                program,
                sizes=tuple((slot, bound) for slot, bound in sizes if bound is not None),
                live=tuple(
                    (numbers[node], tuple(x._replace(size=numbers[x.size]) for x in limits))
                    for node, limits in live.items()
                ),
            )
        positions = [self._positions[node] for node in nodes]
        return Part(
            program, positions, [numbers[x] for x in exports], [numbers[x] for x in results]
        )

    def _limits(self, copies: Copies, order: Sequence[int]) -> Limits:
        """Those that hold in every copy, with the axes in `order`."""
        first, *others = (self._live.get(at, ()) for at in copies)
        return tuple(
            limit._replace(
                axis=order.index(limit.axis), size=self._node((limit.size,) * len(copies))
            )
            for limit in first
            if all(limit in each for each in others)
        )

    def _add(self, node: Node, copies: Copies) -> Node:
        self._positions.setdefault(node, copies)
        return node

    def _node(self, copies: Copies, is_own: bool = False) -> Node:
        if copies not in self._nodes:
            op, _, shape, dtype, attr = self._graph.steps[copies[0]]
            is_cloned = copies[0] in self._graph.cloned and self._graph.are_equal(copies)
            if is_own or is_cloned or _are_inputs(self._whole, copies):
                inputs = tuple(self._node(each) for each in self._graph.operands(copies))
                self._nodes[copies] = self._add(Node(op, inputs, shape, dtype, attr), copies)
            else:
                self._nodes[copies] = self._import(copies)
        return self._nodes[copies]

    def _import(self, copies: Copies) -> Node:
        _, _, shape, dtype, _ = self._graph.steps[copies[0]]
        layout, external = self._layouts[shape], self._external_work()
        stored = tuple(shape[axis] for axis in layout)
        node = self._add(Node(Op.RESULT, (external,), stored, dtype, len(self._nodes)), copies)
        return self._add(build.permute(node, map(layout.index, range(len(layout)))), copies)

    def _external_work(self) -> Node:
        if self._unsent or not self._external:
            operands = [*self._unsent, *filter(None, [self._external])]
            self._external = self._add(control.control(EXTERNAL, operands), self._now)
            self._unsent = []
        return self._external
