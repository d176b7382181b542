"""Nodes of a graph, traced and frozen for one signature of their arguments."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import fx

from zyxc.backends.gpu.memory import DeviceArray
from zyxc.graph.dtypes import Array
from zyxc.graph.node import Shape, ancestors, next_serial
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.graph.sizes.binding import guards_since, specialized
from zyxc.graph.sizes.symbols import Guard, most, symbols_in
from zyxc.kernel.ir.index import strides_of
from zyxc.kernel.lower.layout import choose_layouts
from zyxc.locks import fork_safe_lock
from zyxc.plan.varying import Uncropped
from zyxc.pytorch import gpus
from zyxc.pytorch.freezing import Weight
from zyxc.pytorch.lowering import lowered, placeholder
from zyxc.pytorch.nodes import (
    FROZEN,
    ORDER,
    example_of,
    hinted_strides,
    order_of,
    origin_of,
    shape_of,
)
from zyxc.pytorch.sharing import to_array, to_torch, unowned
from zyxc.pytorch.sizes import Expression, evaluated, expression_of
from zyxc.tensor.handle import from_array, node_of
from zyxc.tensor.strides import dense_strides, memory_order, span_of, stride_order, strided
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.tape import Tape

if TYPE_CHECKING:
    from zyxc.backends.cuda.interop import SharedGpu


class Subgraph(NamedTuple):
    inputs: list[fx.Node]
    body: list[fx.Node]
    outputs: list[fx.Node]

    @property
    def gpus(self) -> list[SharedGpu]:
        return gpus.gpus_of(map(example_of, (*self.inputs, *self.outputs)))


class FixedSize(Exception):
    """An op has read the value of a size that was to vary."""

    def __init__(self, node: fx.Node, guards: Sequence[Guard]) -> None:
        place = f" at {origin.place}" if (origin := origin_of(node)) else ""
        super().__init__(f"{node.target}{place} needs a size's value")
        self.guards = guards


class _Varying(NamedTuple):
    """A tensor whose sizes or strides may change."""

    shape: Shape
    strides: Sequence[int]  # those of this call, which only suggest an order for its axes
    dtype: torch.dtype


class _Number(NamedTuple):
    value: Any
    text: str  # tells 0.0 from -0.0, and 1 from True


def signature_of(argument: Any) -> tuple[Any, ...]:
    """All that a plan assumes about an argument."""
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.dtype
    return _Number(argument, repr(argument))


def general_signature(argument: Any, example: Any, known: Mapping[Expression, Any]) -> Any:
    """Like `signature_of`, in terms of sizes that vary."""
    if not isinstance(argument, torch.Tensor):
        return _Number(evaluated(expression_of(example), known), "")
    shape = tuple(evaluated(expression_of(size), known) for size in example.shape)
    return _Varying(shape, argument.stride(), argument.dtype)


class _Memory:
    """What a plan reads for one tensor: that tensor if it is row-major, else a vector under it."""

    def __init__(self, at: int, shape: Shape, strides: Sequence[int], dtype: torch.dtype) -> None:
        axes = zip(shape, strides, strides_of(shape), strict=True)
        is_row_major = all(size == 1 or stride == usual for size, stride, usual in axes)
        self.at = at
        self._geometry = shape, strides
        self._vector = None if is_row_major else (span_of(shape, strides),)
        self.tensor = placeholder(self._vector or tuple(shape), dtype)
        self._last: tuple[int, Tensor | None] = 0, None

    def viewed(self) -> Tensor:
        return strided(self.tensor, *self._geometry) if self._vector else self.tensor

    def array(self, argument: torch.Tensor) -> Array:
        return to_array(argument.as_strided(self._vector, (1,)) if self._vector else argument)

    def input(self, argument: torch.Tensor) -> Array | Tensor:
        """A replay copies an array at an odd address, as in a mapped file, but never a Tensor."""
        if type(argument) is not torch.nn.Parameter or argument.is_neg() or not argument.numel():
            array = self.array(argument)
            return array if array.flags.aligned else from_array(array)
        # A weight keeps its address, so its view can be kept too.
        address, view = self._last
        if view is None or address != argument.data_ptr():
            view = from_array(unowned(self.array(argument)))
            self._last = argument.data_ptr(), view
        return view


class _GpuMemory(_Memory):
    def __init__(self, gpu: SharedGpu, at: int, *signature: Any) -> None:
        super().__init__(at, *signature)
        self._gpu = gpu

    def input(self, argument: torch.Tensor) -> Tensor:
        return from_array(gpus.borrowed(self._gpu, argument, self.tensor.shape))


class _VaryingMemory:
    """What a plan reads for a `_Varying` tensor, which is copied unless it lies as if padded."""

    def __init__(self, at: int, shape: Shape, strides: Sequence[int], dtype: torch.dtype) -> None:
        bounds = list(map(most, shape))
        self.at, self._order = at, memory_order(bounds, strides)
        self._is_permuted = list(self._order) != sorted(self._order)
        self.tensor = placeholder(tuple(shape[axis] for axis in self._order), dtype)
        self._bounds = [bounds[axis] for axis in self._order]
        self._padded_strides = tuple(strides_of(self._bounds)) if symbols_in(shape) else None
        self._padded_bytes = math.prod(bounds) * dtype.itemsize

    def viewed(self) -> Tensor:
        return self.tensor.permute(_inverse(self._order))

    def input(self, argument: torch.Tensor) -> Array | Tensor:
        x = argument.permute(self._order) if self._is_permuted else argument
        if x.stride() == self._padded_strides:
            room = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
            if room >= self._padded_bytes:
                whole = to_array(x.as_strided(self._bounds, x.stride()))
                return from_array(Uncropped(whole, tuple(x.shape)))
        return to_array(x)


class _Result:
    """How a result that is stored with its axes in `order` becomes a tensor of PyTorch's."""

    def __init__(self, node: fx.Node, stored: Tensor, order: Sequence[int]) -> None:
        example = example_of(node)
        self._dtype, self._order, self._inverse = stored.dtype, order, _inverse(order)
        self._gpu, self._device = gpus.gpu_of(example), example.device
        self._traced_order = stride_order(shape_of(example), hinted_strides(example))
        self._fixed = None if symbols_in(stored.shape) else self._geometry(stored.shape)

    def _geometry(self, stored: Shape) -> tuple[list[int], list[int]]:
        """A shape and strides. An axis of size 1 lies where it was traced."""
        shape = [stored[axis] for axis in self._inverse]
        traced, own = dense_strides(shape, self._traced_order), dense_strides(shape, self._order)
        return shape, [a if size == 1 else b for size, a, b in zip(shape, traced, own, strict=True)]

    def tensor(self, result: Tensor) -> torch.Tensor:
        if isinstance(value := node_of(result).value, Uncropped):
            whole = to_torch(value.whole, self._dtype)
            return whole.as_strided_(value.shape, whole.stride()).permute(self._inverse)
        if self._gpu and isinstance(value, DeviceArray) and self._gpu.holds(value) and value.nbytes:
            stored = gpus.lent(self._gpu, value)
        else:
            stored = to_torch(np.asarray(value), self._dtype)
            stored = stored.to(self._device) if self._gpu else stored
        return stored.as_strided_(*self._fixed or self._geometry(tuple(stored.shape)))


class Specialization:
    awaits_search = False  # It has had none, and no budget was given.
    seconds_run = 0.0

    def __init__(
        self,
        subgraph: Subgraph,
        signatures: Sequence[Any],
        variables: Sequence[Any],
        options: dict[str, Any],
    ) -> None:
        """`variables` are the sizes that the signatures are in terms of, if any of them vary."""
        given = list(zip(subgraph.inputs, signatures, strict=True))
        values = {node: each.value for node, each in given if isinstance(each, _Number)}
        memories: dict[fx.Node, _Memory | _VaryingMemory] = {
            node: _memory_for(node, at, each)
            for at, (node, each) in enumerate(given)
            if node not in values
        }
        held = {x: m for x, m in memories.items() if FROZEN in x.meta and type(m) is _Memory}
        self._inputs = [memory for node, memory in memories.items() if node not in held]
        self._gpus = subgraph.gpus
        self._on_gpus = [each for each in self._inputs if isinstance(each, _GpuMemory)]
        self._weights = [(each.at, Weight(each.tensor, each.array)) for each in held.values()]
        self._symbols = {
            symbol: at for at, size in enumerate(variables) for symbol in symbols_in(size)
        }
        # A plan takes its sizes from its inputs' axes, so any other size gets an empty input.
        axes = {size for each in self._inputs for size in each.tensor.shape}
        self._carried = [at for at in self._symbols.values() if variables[at] not in axes]
        carriers = [placeholder((variables[at], 0), torch.uint8) for at in self._carried]
        tensors = [*(memory.tensor for memory in memories.values()), *carriers]
        with Tape(tensors) as tape:
            values |= {node: memory.viewed() for node, memory in memories.items()}
            for node in subgraph.body:
                began = next_serial()
                values[node] = self._lowered(node, values)
                if origin := origin_of(node):
                    tape._recording.lines.note_origin(began, origin)
            results = {node: values[node] for node in subgraph.outputs}
            orders = _orders(tensors, results)
            stored = list(map(Tensor.permute, results.values(), orders))
            inputs = [*(each.tensor for each in self._inputs), *carriers]
            self._frozen = tape.freeze(stored, inputs, **options)
        self._guards = self._frozen._trace.guards
        self.retained_bytes = self._frozen._plan.retained_bytes
        self._results = list(map(_Result, results, stored, orders))
        self._frozen._leave_uncropped(
            [at for at, node in enumerate(results) if node.meta.get(ORDER, ()) is None]
        )
        # Instances of one class share a plan, which holds the weights of one at a time.
        self._lock = fork_safe_lock() if self._weights else contextlib.nullcontext()

    def _lowered(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        try:
            return lowered(node, values.__getitem__)
        finally:  # A value that was read is also the likely cause of an error.
            if fixed := [x for x in guards_since(self._symbols, 0) if x.test == "fixed"]:
                raise FixedSize(node, fixed)

    def accepts(self, variables: Sequence[int]) -> bool:
        values = {symbol: variables[at] for symbol, at in self._symbols.items()}
        return all(guard.holds(values) for guard in self._guards)

    def run(self, arguments: Sequence[Any], variables: Sequence[int]) -> list[torch.Tensor]:
        if not self._gpus:
            return self._replayed(arguments, variables)
        given = list(arguments)
        for each in self._on_gpus:
            given[each.at] = gpus.readable(given[each.at], each.tensor.numel())
        with gpus.in_stream_order(self._gpus):
            return self._replayed(given, variables)

    def _replayed(self, arguments: Sequence[Any], variables: Sequence[int]) -> list[torch.Tensor]:
        inputs = [each.input(arguments[each.at]) for each in self._inputs]
        inputs += [np.empty((variables[at], 0), np.uint8) for at in self._carried]
        with self._lock:
            for at, weight in self._weights:
                weight.follow(arguments[at])
            results = self._frozen.replay(inputs)
        return list(map(_Result.tensor, self._results, results))


def _memory_for(node: fx.Node, at: int, signature: Any) -> _Memory | _VaryingMemory:
    if gpu := gpus.gpu_of(example_of(node)):
        return _GpuMemory(gpu, at, *signature)
    return (_VaryingMemory if isinstance(signature, _Varying) else _Memory)(at, *signature)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _orders(inputs: Sequence[Tensor], results: dict[fx.Node, Tensor]) -> list[tuple[int, ...]]:
    """How each result lies in memory: as PyTorch expects, or else as its kernels prefer."""
    roots = list(map(node_of, results.values()))
    constants = [node for node in ancestors(roots) if node.op is Op.DATA]  # those of subgraphs
    program = Program.capture([*map(node_of, inputs), *constants], roots)
    values = specialized(program).nodes()
    layouts = choose_layouts(values, row_major=(), pinned={})
    wanted = (node.meta.get(ORDER, order_of(example_of(node))) for node in results)
    return [
        layouts[values[at]] if order is None else order
        for at, order in zip(program.outputs, wanted, strict=True)
    ]
