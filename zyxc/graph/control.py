"""Loops and branches while tracing: one CONTROL node, and a RESULT node for each value it gives.

A body is a graph over its `parameters`, which stand for the CONTROL node's operands in order.
Any node of a loop's body can be stacked into a result later, which is how a gradient gets its
residuals without running the loop again. `Program.capture` keeps only what is used.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import Size


@dataclass(frozen=True, eq=False)
class Body:
    parameters: tuple[Node, ...]

    def history(self, roots: Iterable[Node]) -> list[Node]:
        """The nodes that compute `roots` from the parameters, in topological order."""
        parameters = set(self.parameters)
        nodes = ancestors(roots, parameters.__contains__)
        return [node for node in nodes if node not in parameters]


@dataclass(frozen=True, eq=False)
class Loop(Body):
    """The parameters are the carries, then an element of each sequence, then the constants."""

    updates: tuple[Node, ...]  # the next value of each carry
    sequence_count: int
    length: int | None  # None: it runs while the first carry, a Bool scalar, is true
    reverse: bool

    @property
    def carries(self) -> tuple[Node, ...]:
        return self.parameters[: len(self.updates)]

    @property
    def elements(self) -> tuple[Node, ...]:
        return self.parameters[len(self.updates) :][: self.sequence_count]

    @property
    def constants(self) -> tuple[Node, ...]:
        return self.parameters[len(self.updates) + self.sequence_count :]

    def copied(self, copies: Mapping[Node, Node]) -> Loop:
        parameters, updates = (_copied(x, copies) for x in (self.parameters, self.updates))
        return replace(self, parameters=parameters, updates=updates)


@dataclass(frozen=True, eq=False)
class Cond(Body):
    """The first operand is the predicate."""

    branches: tuple[tuple[Node, ...], ...]  # the results if it is true, and if it is false

    def copied(self, copies: Mapping[Node, Node]) -> Cond:
        branches = tuple(_copied(branch, copies) for branch in self.branches)
        return Cond(_copied(self.parameters, copies), branches)


def _copied(nodes: Iterable[Node], copies: Mapping[Node, Node]) -> tuple[Node, ...]:
    return tuple(copies[node] for node in nodes)


class Carry(NamedTuple):
    parameter: Node
    first: Node
    update: Node


def loop(
    carries: Sequence[Carry],
    sequences: Mapping[Node, Node],
    constants: Mapping[Node, Node],
    length: int | None,
    reverse: bool = False,
) -> Node:
    """`sequences` and `constants` give the operand for each of those parameters."""
    parameters = (*(each.parameter for each in carries), *sequences, *constants)
    operands = (*(each.first for each in carries), *sequences.values(), *constants.values())
    updates = tuple(_shaped(each.update, each.parameter.shape) for each in carries)
    shapes = [(length, *x.shape) if x in sequences else x.shape for x in parameters]
    body = Loop(parameters, updates, len(sequences), length, reverse)
    return control(body, list(map(_shaped, operands, shapes)))


def _shaped(node: Node, shape: tuple[Any, ...]) -> Node:
    """Sizes that are equal only by a guard have different bounds, and so other layouts."""
    return build.reshape(node, shape) if Size.is_in_use else node


def cond(
    predicate: Node, constants: Mapping[Node, Node], branches: Iterable[Sequence[Node]]
) -> list[Node]:
    then, otherwise = map(tuple, branches)
    otherwise = tuple(map(_shaped, otherwise, (x.shape for x in then)))
    body = Cond((parameter_like(predicate), *constants), (then, otherwise))
    node = control(body, (predicate, *(_shaped(x, each.shape) for each, x in constants.items())))
    return [result(node, at) for at in range(len(body.branches[0]))]


def control(attr: object, operands: Sequence[Node]) -> Node:
    return Node(Op.CONTROL, tuple(operands), (), DType.Bool, attr)


def result(node: Node, position: int) -> Node:
    """The last value of a loop's carry, or a result of the branch that ran."""
    body = node.attr
    like = (body.updates if isinstance(body, Loop) else body.branches[0])[position]
    return Node(Op.RESULT, (node,), like.shape, like.dtype, position)


def stacked(node: Node, value: Node) -> Node:
    """What `value`, a node of the loop's body, was in each iteration, along a new first axis."""
    body: Loop = node.attr
    assert body.length is not None
    shape = (body.length, *value.shape)
    if value in body.parameters and value not in body.carries:
        return build.expand(node.inputs[body.parameters.index(value)], shape)
    return Node(Op.RESULT, (node,), shape, value.dtype, value)


def parameter_like(node: Node) -> Node:
    parameter = build.placeholder(0, node.shape, node.dtype)
    parameter.device = node.device
    return parameter


def results_by_control(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    found: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op is Op.RESULT:
            found.setdefault(node.inputs[0], []).append(node)
    return found


def stacked_values(results: Iterable[Node]) -> list[Node]:
    """The nodes of a loop's body that its RESULT nodes stack."""
    return list(dict.fromkeys(each.attr for each in results if isinstance(each.attr, Node)))
