"""Functions that a loop calls on every step, traced once and then recorded as single nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from zyxc.graph import build
from zyxc.graph.gradients import gradients, with_gradient
from zyxc.graph.node import Node, ancestors, substitute
from zyxc.graph.ops import Op
from zyxc.graph.program import Inline, Program
from zyxc.tensor.handle import node_of, view_of, wrap
from zyxc.tensor.recording import Recording, thread

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


class Subroutine:
    """The traces of one function, which may read no tensor but its arguments and assign none."""

    def __init__(self) -> None:
        self._results: dict[tuple[Any, ...], list[_Result]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Subroutine, ()

    def call(self, function: Callable[..., Sequence[Tensor]], *arguments: Tensor) -> list[Tensor]:
        """`function(*arguments)`. Python runs it only once for each form of the arguments."""
        nodes = list(map(node_of, arguments))
        forms = tuple([(node.shape, node.dtype) for node in nodes])
        if (results := self._results.get(forms)) is None:
            results = self._results[forms] = _traced(function, nodes)
        return [wrap(result.of(nodes)) for result in results]


def _traced(function: Callable[..., Sequence[Tensor]], models: list[Node]) -> list[_Result]:
    outer, thread.open = thread.open, []
    recording = Recording()
    try:
        inputs = [build.placeholder(at, node.shape, node.dtype) for at, node in enumerate(models)]
        return [_Result(node_of(tensor)) for tensor in function(*map(view_of, inputs))]
    finally:
        recording.stop()
        thread.open = outer


class _Result:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._inputs = [source for source in ancestors([node]) if source.op is Op.INPUT]
        self._body = Inline(Program.capture(self._inputs, [node]))

    def of(self, arguments: list[Node]) -> Node:
        operands = tuple([arguments[source.attr] for source in self._inputs])
        value = Node(Op.CALL, operands, self._node.shape, self._node.dtype, self._body)
        return with_gradient(value, operands, self._gradients)

    def _gradients(self, gradient: Node, _: Node, *operands: Node) -> list[Node]:
        sources = list(map(build.alias, operands))
        (value,) = substitute([self._node], dict(zip(self._inputs, sources, strict=True)))
        ends = {gradient, *sources}
        target = value * gradient
        history = [node for node in ancestors([target], ends.__contains__) if node not in ends]
        return gradients(target, sources, history)
