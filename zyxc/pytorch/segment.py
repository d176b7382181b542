"""A part of a graph that runs as one plan, specialized to each form of its inputs."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from zyxc.graph.dtypes import DType
from zyxc.graph.program import Program
from zyxc.kernel.index import strides_of
from zyxc.plan.layout import choose_layouts
from zyxc.pytorch.lowering import lowered, placeholder
from zyxc.pytorch.nodes import ORDER, example_of, order_of
from zyxc.pytorch.options import CompileOptions
from zyxc.pytorch.sharing import to_array, to_torch
from zyxc.pytorch.strides import inverse, span_of, strided
from zyxc.pytorch.threads import on_pytorchs_threads
from zyxc.tensor import eager
from zyxc.tensor.frozen import FrozenTape
from zyxc.tensor.handle import node_of
from zyxc.tensor.tape import Tape
from zyxc.tensor.tensor import Tensor

# Each holds memory for its intermediate values. One that was dropped comes back from the cache.
_PLANS_KEPT = 8


class _Plan(NamedTuple):
    frozen: FrozenTape
    # Each tensor among the arguments, and the length of its memory unless it is row-major.
    inputs: list[tuple[int, int | None]]
    # Each output's dtype, and the permutation that gives it from the row-major array of the plan.
    outputs: list[tuple[DType, tuple[int, ...] | None]]


class Segment:
    def __init__(
        self,
        inputs: list[fx.Node],
        body: list[fx.Node],
        outputs: list[fx.Node],
        options: CompileOptions,
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._body = body
        self._options = options
        self._first_forms: Hashable = None
        self._plan_for = functools.lru_cache(_PLANS_KEPT)(self._plan)

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        frozen, inputs, outputs = self._plan_for(tuple(map(_form, arguments)), torch.get_num_threads())
        arrays = [
            to_array(arguments[at] if span is None else arguments[at].as_strided((span,), (1,)))
            for at, span in inputs
        ]
        results = eager.arrays_of(list(map(node_of, frozen.replay(arrays))))
        return [
            to_torch(array, dtype) if order is None else to_torch(array.transpose(order), dtype)
            for array, (dtype, order) in zip(results, outputs, strict=True)
        ]

    def _plan(self, forms: tuple[Any, ...], threads: int) -> _Plan:
        tensors = {at: form for at, form in enumerate(forms) if not isinstance(form, _Number)}
        spans = {at: _span_unless_row_major(*form) for at, form in tensors.items()}
        memories = {
            at: placeholder(
                tuple(tensors[at][0]) if span is None else (span,),
                example_of(self.inputs[at]).dtype,
            )
            for at, span in spans.items()
        }
        with Tape() as tape, on_pytorchs_threads(threads):
            values: dict[fx.Node, Any] = {}
            for at, (node, form) in enumerate(zip(self.inputs, forms, strict=True)):
                if at not in tensors:
                    values[node] = form.value
                else:
                    values[node] = (
                        memories[at] if spans[at] is None else strided(memories[at], *form)
                    )
            for node in self._body:
                values[node] = lowered(node, values.__getitem__)
            results = [values[node] for node in self.outputs]
            orders = self._orders(list(memories.values()), results)
            stored = [each.permute(order) for each, order in zip(results, orders, strict=True)]
            frozen = tape.freeze(stored, list(memories.values()), **self._freeze_options(forms))
        outputs = [
            (result.dtype, None if list(order) == sorted(order) else inverse(order))
            for result, order in zip(results, orders, strict=True)
        ]
        return _Plan(frozen, list(spans.items()), outputs)

    def _orders(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[tuple[int, ...]]:
        """How each result lies in memory: as PyTorch expects, or else as its kernels prefer."""
        program = Program.capture(list(map(node_of, inputs)), map(node_of, results))
        values = program.nodes()
        layouts = choose_layouts(values, row_major=(), pinned={})
        orders = [node.meta.get(ORDER, order_of(example_of(node))) for node in self.outputs]
        return [
            layouts[values[at]] if order is None else order
            for at, order in zip(program.outputs, orders, strict=True)
        ]

    def _freeze_options(self, forms: Hashable) -> dict[str, Any]:
        """Shapes that vary may each be seen only once, so by default only the first is searched."""
        if self._first_forms is None:
            self._first_forms = forms
        options = vars(self._options)
        is_searched = forms == self._first_forms or self._options.tune is not None
        return options if is_searched else options | {"tune": 0}


class _Number(NamedTuple):
    value: Any
    text: str  # tells 0.0 from -0.0, and 1 from True


def _form(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride()
    return _Number(argument, repr(argument))


def _span_unless_row_major(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    axes = zip(shape, strides, strides_of(shape), strict=True)
    is_row_major = all(size == 1 or stride == usual for size, stride, usual in axes)
    return None if is_row_major else span_of(shape, strides)
