"""Forward-mode differentiation (`jvp`): a rule for each primitive."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from zyxc.graph import build, control
from zyxc.graph.control import Carry, Cond, Loop
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Op
from zyxc.graph.transforms.adjoints import ADJOINTS
from zyxc.graph.transforms.control_gradients import active_parameters
from zyxc.graph.transforms.gradients import PASS_FIRST, backpropagate, differentiable_inputs

Tangents: TypeAlias = Mapping[Node, Node]


def push_forward(seeds: Tangents, history: Sequence[Node]) -> dict[Node, Node]:
    """The tangent of each node of `history` that has one, given those of some nodes."""
    tangents, results = dict(seeds), control.results_by_control(history)
    for node in history:
        if node in seeds or tangents.keys().isdisjoint(differentiable_inputs(node)):
            continue
        if node.op is Op.CONTROL:
            if not isinstance(node.attr, Loop | Cond):
                continue  # It is from a loaded tape, whose outputs refuse any derivative.
            floats = [each for each in results.get(node, ()) if each.dtype.is_float]
            rule = _loop if isinstance(node.attr, Loop) else _cond
            tangents |= rule(node, floats, tangents)
        elif node.dtype.is_float and (found := TANGENT_RULES[node.op](node, tangents)):
            tangents[node] = found
    return tangents


def _sum(parts: Iterable[Node | None]) -> Node | None:
    total = None
    for part in filter(None, parts):
        total = total + part if total else part
    return total


def _elementwise(node: Node, tangents: Tangents) -> Node | None:
    """Its Jacobian is diagonal, so it is its own transpose."""
    adjoint = ADJOINTS[node.op]
    return _sum(adjoint(tangents[x], node, at) for at, x in enumerate(node.inputs) if x in tangents)


def _linear(node: Node, tangents: Tangents) -> Node:
    inputs = [tangents.get(x) or x.like(0) if x.dtype.is_float else x for x in node.inputs]
    attr = node.attr._replace(fill=0) if node.op is Op.PAD else node.attr
    return Node(node.op, tuple(inputs), node.shape, node.dtype, attr)


def _contract(node: Node, tangents: Tangents) -> Node | None:
    left, right = node.inputs
    pairs = (tangents.get(left), right), (left, tangents.get(right))
    return _sum(node.with_inputs((a, b)) for a, b in pairs if a and b)


def _combining(node: Node, tangents: Tangents) -> Node | None:
    is_linear = node.attr.combine in (Op.ADD, None)
    return _linear(node, tangents) if is_linear else _transposed(node, tangents)


def _transposed(node: Node, tangents: Tangents) -> Node | None:
    """By the gradient of its gradient, which is linear in the cotangent."""
    cotangent = build.alias(node.like(0))
    sources = [x for x in dict.fromkeys(differentiable_inputs(node)) if x in tangents]
    totals = backpropagate([(node, cotangent)], sources, [node])
    seeds = [(totals[x], tangents[x]) for x in sources if x in totals]
    nodes = ancestors((x for x, _ in seeds), lambda x: x.serial <= cotangent.serial)
    return backpropagate(seeds, [cotangent], nodes).get(cotangent)


def _loop(node: Node, results: Sequence[Node], tangents: Tangents) -> dict[Node, Node]:
    """The same loop, with a tangent beside each parameter that has one."""
    body: Loop = node.attr
    history = body.history([*body.updates, *control.stacked_values(results)])
    operands = dict(zip(body.parameters, node.inputs, strict=True))
    active = active_parameters(body, [x for x in operands if operands[x] in tangents], history)
    duals = {x: control.parameter_like(x) for x in operands if x in active}
    inner = push_forward(duals, history)
    operands |= {dual: tangents.get(operands[x]) or x.like(0) for x, dual in duals.items()}
    pairs = list(zip(body.carries, body.updates, strict=True))
    pairs += [(duals[x], inner.get(update) or x.like(0)) for x, update in pairs if x in duals]
    sequences, constants = (
        {x: operands[x] for x in (*group, *(duals[x] for x in group if x in duals))}
        for group in (body.elements, body.constants)
    )
    carries = [Carry(x, operands[x], update) for x, update in pairs]
    both = control.loop(carries, sequences, constants, body.length, body.reverse)
    found = {}
    for each in results:
        if isinstance(each.attr, Node):
            if each.attr in inner:
                found[each] = control.stacked(both, inner[each.attr])
        elif dual := duals.get(body.carries[each.attr]):
            found[each] = control.result(both, both.attr.carries.index(dual))
    return found


def _cond(node: Node, results: Sequence[Node], tangents: Tangents) -> dict[Node, Node]:
    body: Cond = node.attr
    operands = dict(zip(body.parameters[1:], node.inputs[1:], strict=True))
    duals = {x: control.parameter_like(x) for x in operands if operands[x] in tangents}
    operands |= {dual: tangents[operands[x]] for x, dual in duals.items()}
    branches = [[branch[each.attr] for each in results] for branch in body.branches]
    inner = push_forward(duals, body.history(x for branch in branches for x in branch))
    derived = ([inner.get(x) or x.like(0) for x in branch] for branch in branches)
    return dict(zip(results, control.cond(node.inputs[0], operands, derived), strict=True))


TANGENT_RULES: dict[Op, Callable[[Node, Tangents], Node | None]] = {
    **dict.fromkeys(ELEMENTWISE & ADJOINTS.keys(), _elementwise),
    **dict.fromkeys([*VIEWS, Op.GATHER, Op.ALIAS], _linear),
    **dict.fromkeys([Op.REDUCE, Op.SCAN, Op.SCATTER], _combining),
    **dict.fromkeys([Op.CUSTOM_GRADIENT, Op.CALL], _transposed),
    Op.CAST: lambda node, tangents: build.cast(tangents[node.inputs[0]], node.dtype),
    **dict.fromkeys(PASS_FIRST, lambda node, tangents: tangents[node.inputs[0]]),
    Op.CONTRACT: _contract,
}
