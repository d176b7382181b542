"""Nodes of a graph, traced and frozen for one form of their arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from zyxc.graph.dtypes import Array
from zyxc.graph.node import Shape
from zyxc.graph.program import Program
from zyxc.kernel.index import strides_of
from zyxc.plan.layout import choose_layouts
from zyxc.pytorch.freezing import Weight
from zyxc.pytorch.lowering import lowered, placeholder
from zyxc.pytorch.nodes import FROZEN, ORDER, example_of, order_of
from zyxc.pytorch.sharing import to_array, to_torch
from zyxc.pytorch.strides import inverse, span_of, strided
from zyxc.tensor import eager
from zyxc.tensor.handle import node_of
from zyxc.tensor.tape import Tape
from zyxc.tensor.tensor import Tensor


class Subgraph(NamedTuple):
    inputs: list[fx.Node]
    body: list[fx.Node]
    outputs: list[fx.Node]


class _Number(NamedTuple):
    value: Any
    text: str  # tells 0.0 from -0.0, and 1 from True


def form_of(argument: Any) -> tuple[Any, ...]:
    """All that a plan assumes about an argument."""
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.dtype
    return _Number(argument, repr(argument))


class _Memory:
    """What a plan reads for one tensor: that tensor if it is row-major, else a vector under it."""

    def __init__(self, at: int, shape: Shape, strides: Sequence[int], dtype: torch.dtype) -> None:
        axes = zip(shape, strides, strides_of(shape), strict=True)
        is_row_major = all(size == 1 or stride == usual for size, stride, usual in axes)
        self.at = at
        self._form = shape, strides
        self._vector = None if is_row_major else (span_of(shape, strides),)
        self.tensor = placeholder(self._vector or tuple(shape), dtype)

    def viewed(self) -> Tensor:
        return strided(self.tensor, *self._form) if self._vector else self.tensor

    def array(self, argument: torch.Tensor) -> Array:
        return to_array(argument.as_strided(self._vector, (1,)) if self._vector else argument)


class Specialization:
    def __init__(self, subgraph: Subgraph, forms: Sequence[Any], options: dict[str, Any]) -> None:
        given = list(zip(subgraph.inputs, forms, strict=True))
        values = {node: form.value for node, form in given if isinstance(form, _Number)}
        memories = {
            node: _Memory(at, *form) for at, (node, form) in enumerate(given) if node not in values
        }
        self._inputs = [memory for node, memory in memories.items() if FROZEN not in node.meta]
        self._weights = [
            (memory.at, Weight(memory.tensor, memory.array))
            for node, memory in memories.items()
            if FROZEN in node.meta
        ]
        with Tape() as tape:
            values |= {node: memory.viewed() for node, memory in memories.items()}
            for node in subgraph.body:
                values[node] = lowered(node, values.__getitem__)
            results = {node: values[node] for node in subgraph.outputs}
            orders = _orders([memory.tensor for memory in memories.values()], results)
            stored = list(map(Tensor.permute, results.values(), orders))
            self._frozen = tape.freeze(stored, [each.tensor for each in self._inputs], **options)
        self._dtypes = [result.dtype for result in stored]
        self._axes = list(map(inverse, orders))

    def run(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        for at, weight in self._weights:
            weight.follow(arguments[at])
        results = self._frozen.replay([each.array(arguments[each.at]) for each in self._inputs])
        arrays = eager.arrays_of(list(map(node_of, results)))
        return [
            to_torch(array.transpose(axes), dtype)
            for array, axes, dtype in zip(arrays, self._axes, self._dtypes, strict=True)
        ]


def _orders(inputs: Sequence[Tensor], results: dict[fx.Node, Tensor]) -> list[tuple[int, ...]]:
    """How each result lies in memory: as PyTorch expects, or else as its kernels prefer."""
    program = Program.capture(list(map(node_of, inputs)), map(node_of, results.values()))
    values = program.nodes()
    layouts = choose_layouts(values, row_major=(), pinned={})
    wanted = (node.meta.get(ORDER, order_of(example_of(node))) for node in results)
    return [
        layouts[values[at]] if order is None else order
        for at, order in zip(program.outputs, wanted, strict=True)
    ]
