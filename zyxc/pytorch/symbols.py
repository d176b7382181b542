"""Integers that PyTorch traced as symbols, since they may differ from call to call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from zyxc.pytorch.nodes import calls, example_of, insert, is_planned
from zyxc.pytorch.ops.table import aten

_SIZES_REMEMBERED = 256
_ARITHMETIC = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.remainder.Scalar),
    *(op.Scalar for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)),
)


def derive_sizes(graph: fx.Graph) -> None:
    """Compute each size from the graph's inputs, so that it waits for no tensor."""
    inputs = {
        example.node.expr: node
        for node in graph.find_nodes(op="placeholder")
        if _is_symbol(example := example_of(node))
    }
    queries = aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default
    for node in calls(graph, *queries, aten.sym_storage_offset.default):
        size = example_of(node)
        if not _is_symbol(size):
            node.target, node.args = int, (size,)
        elif inputs.keys() >= (symbols := size.node.expr.free_symbols):
            node.target = _formula(size.node.expr, list(symbols))
            node.args = tuple(inputs[symbol] for symbol in symbols)


def pass_counters_as_tensors(graph: fx.Graph) -> None:
    """An integer that is only an operand, such as a step's number, needs no plan for each value."""
    examples = map(example_of, graph.find_nodes(op="placeholder"))
    sizes = free_symbols([each for each in examples if isinstance(each, torch.Tensor)])
    for node in filter(is_planned, calls(graph, *_ARITHMETIC)):
        x, number = (example_of(each) if isinstance(each, fx.Node) else each for each in node.args)
        is_counter = _is_symbol(number) and not free_symbols(number) <= sizes
        if is_counter and isinstance(x, torch.Tensor) and _promotes_alike(x):
            like = {"dtype": torch.int64, "device": x.device}
            node.update_arg(1, insert(node, None, aten.scalar_tensor.default, node.args[1], **like))


def _promotes_alike(x: torch.Tensor) -> bool:
    """Whether a Python integer and a 64-bit one without axes give the same dtype with `x`."""
    return bool(x.ndim or x.is_floating_point() or x.dtype is torch.int64)


def _is_symbol(value: Any) -> bool:
    return isinstance(value, torch.SymInt)


def _formula(expression: Any, symbols: list[Any]) -> Callable[..., int]:
    @functools.lru_cache(_SIZES_REMEMBERED)
    def size(*values: int) -> int:
        return int(expression.subs(dict(zip(symbols, values, strict=True))))

    return size
