"""Gradients of loops and branches.

A scan's is a scan in the other direction, over residuals that the first one stacks. A weight's
gradient is one product after that loop, not one in each iteration. A branch's gradient computes
the branch again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from zyxc.errors import TapeError
from zyxc.graph import build, control
from zyxc.graph.control import Carry, Cond, Loop
from zyxc.graph.editing import descendants, reachable, strip_views
from zyxc.graph.node import Node, ancestors, topological_order
from zyxc.graph.ops import ELEMENTWISE, MARKERS, SLOW_OPS, VIEWS, Op
from zyxc.graph.transforms.batching import Batcher, summed_over_batch
from zyxc.graph.transforms.gradients import backpropagate, differentiable_inputs, influenced_by

_UNARY_VIEWS = (VIEWS - {Op.CONCAT}) | {Op.ALIAS}
_LINEAR = {Op.ADD, Op.ALIAS, Op.RESHAPE, Op.PERMUTE}
_CHEAP = VIEWS | MARKERS | (ELEMENTWISE - SLOW_OPS.keys())


def control_gradients(
    node: Node, seeds: Mapping[Any, Node], sources: Sequence[Node]
) -> dict[Node, Node]:
    """The gradients for the operands of those parameters that are `sources`, by parameter.

    `seeds` has the gradients of the results, by the attribute of their RESULT nodes.
    """
    rule = _loop if isinstance(node.attr, Loop) else _cond
    return rule(node, seeds, sources)


def _cond(node: Node, seeds: Mapping[int, Node], sources: Sequence[Node]) -> dict[Node, Node]:
    body: Cond = node.attr
    cotangents = {at: control.parameter_like(seed) for at, seed in seeds.items()}
    totals = [
        backpropagate(
            [(branch[at], cotangent) for at, cotangent in cotangents.items()],
            sources,
            body.history(branch[at] for at in seeds),
        )
        for branch in body.branches
    ]
    reached = [x for x in sources if any(x in each for each in totals)]
    constants = dict(zip(body.parameters[1:], node.inputs[1:], strict=True))
    constants |= {cotangents[at]: seed for at, seed in seeds.items()}
    branches = ([each.get(x) or x.like(0) for x in reached] for each in totals)
    return dict(zip(reached, control.cond(node.inputs[0], constants, branches), strict=True))


def active_parameters(body: Loop, sources: Collection[Node], history: Sequence[Node]) -> set[Node]:
    """`sources`, and the carries that come to depend on them after some iterations."""
    active = set(sources)
    while True:
        influenced = influenced_by(active, history)
        more = {x for x, y in zip(body.carries, body.updates, strict=True) if y in influenced}
        if more <= active:
            return active
        active |= more


def _loop(node: Node, seeds: Mapping[Any, Node], sources: Sequence[Node]) -> dict[Node, Node]:
    body: Loop = node.attr
    outputs = [key for key in seeds if isinstance(key, Node)]
    history = body.history([*body.updates, *outputs])
    active = active_parameters(body, sources, history)
    influenced = influenced_by(active, history)
    updates = dict(zip(body.carries, body.updates, strict=True))
    parameters = set(body.parameters)

    def behind(value: Node) -> Iterator[Node]:
        if value in updates:
            yield updates[value]
        elif value in influenced and value not in parameters:
            yield from differentiable_inputs(value)

    finals = {body.carries[key]: seed for key, seed in seeds.items() if isinstance(key, int)}
    useful = reachable([*finals, *outputs], behind) & active
    if useful.isdisjoint(sources):
        return {}
    if body.length is None:
        raise TapeError(
            "a while_loop has no reverse-mode gradient, since it does not keep its iterations; "
            "use scan, which runs a fixed number, or take a forward-mode one with jvp"
        )

    carried = {x: control.parameter_like(x) for x in body.carries if x in useful}
    streamed = {value: control.parameter_like(value) for value in outputs}
    given = [*((updates[x], cotangent) for x, cotangent in carried.items()), *streamed.items()]
    totals = backpropagate(given, active, history)
    carries = [
        Carry(cotangent, finals.get(x) or x.like(0), totals.get(x) or x.like(0))
        for x, cotangent in carried.items()
    ]
    per_element = {x: totals[x] for x in body.elements if x in totals and x in active}
    nodes, forward = body.history(totals.values()), {*parameters, *history}
    # What a checkpoint computes again is not stacked, and neither is anything made from it.
    recomputed = descendants((x for x in nodes if x.op is Op.BARRIER and x not in forward), nodes)
    sums = _Sums(
        {x: totals[x] for x in body.constants if x in totals and x in active}, forward, recomputed
    )
    roots = [*(each.update for each in (*carries, *sums.accumulators)), *per_element.values()]
    cotangents = [*carried.values(), *streamed.values()]
    residuals = _residuals(body, history, [*roots, *sums.stacked], [*cotangents, *recomputed])
    sequences = {streamed[value]: seeds[value] for value in outputs}
    sequences |= {value: control.stacked(node, value) for value in residuals}
    constants = dict(zip(reversed(body.constants), reversed(node.inputs), strict=False))
    backward = control.loop(
        [*carries, *sums.accumulators], sequences, constants, body.length, not body.reverse
    )
    found = {x: control.result(backward, at) for at, x in enumerate(carried) if x in sources}
    found |= {x: control.stacked(backward, part) for x, part in per_element.items()}
    return found | sums.totals(backward)


def _residuals(
    body: Loop, history: Sequence[Node], roots: Sequence[Node], cotangents: Sequence[Node]
) -> list[Node]:
    """The values that the forward loop must keep, for `roots` to be computed from `cotangents`.

    Views and the gradient's own cheap steps are done again instead, and so is invariant work.
    """
    nodes, changing = body.history(roots), {*body.carries, *body.elements}
    varying = descendants(changing, nodes) - descendants(cotangents, nodes)
    forward = {node for node in history if node.op not in VIEWS and node.op is not Op.ALIAS}
    kept = {x for x in varying if x in changing or x in forward or x.op not in _CHEAP}
    stops = kept.union(body.constants)
    return [node for node in ancestors(roots, stops.__contains__) if node in kept]


class _Sums:
    """The gradients of a loop's constants: for each, the sum of one node over the iterations.

    Products, and sums of their operands, run once on stacked values. The rest is accumulated.
    """

    def __init__(
        self, gradients: Mapping[Node, Node], forward: set[Node], recomputed: set[Node]
    ) -> None:
        self._gradients, self._forward = gradients, forward
        terms = [x for root in gradients.values() for x in self._terms(root) if x not in recomputed]
        products = [term for term in terms if term.op is Op.CONTRACT]
        self.stacked = dict.fromkeys(self._source(x) for term in products for x in term.inputs)
        self._hoisted = {
            term
            for term in terms
            if term.op is Op.CONTRACT
            or (term.op is Op.REDUCE and self._source(term.inputs[0]) in self.stacked)
        }
        self._carries: dict[Node, Carry] = {}
        for root in gradients.values():
            self._add_accumulators(root)
        self.accumulators = list(self._carries.values())

    def _source(self, operand: Node) -> Node:
        return strip_views(operand, _UNARY_VIEWS)[0]

    def _terms(self, root: Node) -> list[Node]:
        nodes = ancestors([root], lambda node: not self._is_linear(node))
        return [node for node in nodes if not self._is_linear(node)]

    def _is_linear(self, node: Node) -> bool:
        return node.op in _LINEAR and node not in self._forward

    def _add_accumulators(self, root: Node) -> None:
        """One for each largest part of `root` that has no hoisted term."""
        nodes = ancestors([root], lambda node: not self._is_linear(node))
        outside = descendants(self._hoisted, filter(self._is_linear, nodes))
        parts = [x for node in nodes if node in outside - self._hoisted for x in node.inputs]
        for part in (root, *parts):
            if part not in outside and part not in self._carries:
                wide = build.cast(part, part.dtype.accumulator)
                total = control.parameter_like(wide)
                self._carries[part] = Carry(total, wide.like(0), total + wide)

    def totals(self, backward: Node) -> dict[Node, Node]:
        body: Loop = backward.attr
        assert body.length is not None
        stacks = {value: control.stacked(backward, value) for value in self.stacked}
        hoisted = topological_order(self._hoisted)
        batch = Batcher(body.length, stacks).run(ancestors(hoisted, stacks.__contains__))
        sums = {term: summed_over_batch(batch.full(term)) for term in hoisted}
        for part, carry in self._carries.items():
            total = control.result(backward, body.carries.index(carry.parameter))
            sums[part] = build.cast(total, part.dtype)
        for node in ancestors(self._gradients.values(), sums.__contains__):
            if node not in sums:
                sums[node] = node.with_inputs(tuple(sums[x] for x in node.inputs))
        return {constant: sums[root] for constant, root in self._gradients.items()}
