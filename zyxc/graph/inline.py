"""Small graphs that are traced once, and that a single node then stands for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op

_CALL = Op.CALL


class Inline:
    """The attribute of a CALL node that stands for `result`, a graph over placeholders.

    It has no checks. `Program.capture` and `spelled_out` put the graph in the node's place.
    """

    def __init__(self, parameters: Sequence[Node], result: Node) -> None:
        nodes = ancestors([result])
        self.result = result
        self.steps = [node for node in nodes if node.op is not Op.INPUT]
        self._used = [at for at, parameter in enumerate(parameters) if parameter in nodes]
        self.inputs = [parameters[at] for at in self._used]
        assert len(self.inputs) + len(self.steps) == len(nodes)
        assert not any(step.op in (Op.CHECK, Op.DATA) for step in self.steps)

    def of(self, arguments: Sequence[Node]) -> Node:
        """The node for one call. It depends only on the arguments that the graph reads."""
        operands = tuple([arguments[at] for at in self._used])
        return Node(_CALL, operands, self.result.shape, self.result.dtype, self)


class Spelling(NamedTuple):
    copies: dict[Node, Node]
    parts: list[tuple[Node, Node]]  # each new node, and the original that it is part of


def spelled_out(nodes: Iterable[Node], replacements: Mapping[Node, Node]) -> Spelling:
    """Copies of `nodes`, oldest first, over `replacements` and with no Inline left."""
    copies, parts = dict(replacements), []
    # A gradient's graph repeats the steps of the call that it reads.
    shared: dict[tuple[Node, tuple[Node, ...]], Node] = {}

    def copy_of(model: Node, inputs: tuple[Node, ...], original: Node) -> Node:
        if not isinstance(inline := model.attr, Inline):
            parts.append((copy := model.over(inputs), original))
            return copy
        inner = dict(zip(inline.inputs, inputs, strict=True))
        for step in inline.steps:
            key = step, tuple(inner[source] for source in step.inputs)
            if key not in shared:
                shared[key] = copy_of(*key, original)
            inner[step] = shared[key]
        return inner[inline.result]

    for node in nodes:
        copies[node] = copy_of(node, tuple(copies[source] for source in node.inputs), node)
    return Spelling(copies, parts)
