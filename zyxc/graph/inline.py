"""Subgraphs that are traced once and called as a single node, and their inlining."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import Op

if TYPE_CHECKING:
    from zyxc.graph.program import Instruction

_CALL = Op.CALL
_Value = TypeVar("_Value")


class Inline:
    """The attribute of a CALL node whose body is `result`, a graph over placeholders.

    The body has no checks. `Program.capture` and `inline_all` replace the node with it.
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


def inlined(
    step: Node | Instruction,
    operands: tuple[_Value, ...],
    emit: Callable[[Node | Instruction, tuple[_Value, ...]], _Value],
) -> _Value:
    """Call `emit` on `step`, or on each primitive of its body if it is an Inline."""
    if not isinstance(inline := step.attr, Inline):
        return emit(step, operands)
    values = dict(zip(inline.inputs, operands, strict=True))
    for node in inline.steps:
        values[node] = inlined(node, tuple([values[source] for source in node.inputs]), emit)
    return values[inline.result]


def inline_all(
    nodes: Iterable[Node], replacements: Mapping[Node, Node]
) -> tuple[dict[Node, Node], list[tuple[Node, Node]]]:
    """Copy topologically sorted `nodes` onto `replacements`, inlining every Inline.

    Returns the copies, and each new node paired with the original that it came from.
    """
    copies, parts = dict(replacements), []

    @functools.cache  # A gradient's graph repeats the steps of the call that it reads.
    def copy_of(step: Node, inputs: tuple[Node, ...]) -> Node:
        parts.append((copy := step.with_inputs(inputs), original))
        return copy

    for original in nodes:
        copies[original] = inlined(original, tuple([copies[x] for x in original.inputs]), copy_of)
    return copies, parts
