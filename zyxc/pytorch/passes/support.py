"""Deciding which nodes of a graph zyxc compiles, and reporting the others."""

import operator
import warnings
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map

from zyxc.errors import ZyxcWarning
from zyxc.pytorch import gpus, nodes
from zyxc.pytorch.lowering import lowered, placeholder
from zyxc.pytorch.nodes import PLANNED, example_of, hinted, shape_of
from zyxc.pytorch.ops import lowering_of
from zyxc.pytorch.ops.table import aten
from zyxc.pytorch.passes import rewriting
from zyxc.pytorch.random import draws
from zyxc.pytorch.sharing import DTYPES
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.tape import Tape

_ALLOCATIONS = {aten.empty, aten.empty_strided, aten.empty_permuted}
_ASSERTIONS = {aten._assert_async, aten._assert_scalar, aten.sym_constrain_range_for_size}
_BY_STRIDES = {aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy}


def mark_planned_nodes(graph: fx.Graph) -> dict[str, str]:
    """Mark each node that zyxc compiles. Returns the unsupported ops, each with any reason."""
    unsupported: dict[str, str] = {}

    def refuse(node: fx.Node, reason: str) -> None:
        node.meta.pop(PLANNED, None)
        unsupported.setdefault(_name(node.target), reason)

    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem or _is_no_fallback(node):
            continue
        if _packet(node) in _BY_STRIDES and not _has_plain_memory(node):
            for each in _makers_of_memory(node):
                refuse(each, "it depends on how memory is laid out")
        elif rewriting.has_foreign_operands(node):
            refuse(node, "it is given the results of another call")
        elif (reason := _obstacle(node)) is not None:
            refuse(node, reason)
        else:
            node.meta[PLANNED] = True
    return unsupported


def report(unsupported: dict[str, str]) -> None:
    if unsupported:
        listed = (f"{name} ({why})" if why else name for name, why in sorted(unsupported.items()))
        warnings.warn(
            f"zyxc cannot compile these ops, so they run in PyTorch: {', '.join(listed)}. "
            "The rest of the graph is compiled around them.",
            ZyxcWarning,
            stacklevel=2,
        )


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _name(target: Any) -> str:
    return str(target) if hasattr(target, "overloadpacket") else str(target.__name__)


def _is_no_fallback(node: fx.Node) -> bool:
    """Work that is PyTorch's by design: draws from its generator, and what computes no tensor."""
    packet = _packet(node)
    if packet in _ALLOCATIONS or packet in _ASSERTIONS or draws.needs_no_data(node):
        return True
    if packet is aten._local_scalar_dense:
        return bool(node.args[0].op == "placeholder")
    return nodes.is_number(node)


def _has_plain_memory(node: fx.Node) -> bool:
    """Whether strides can address the operand: it is row-major and is all of its memory."""
    example = example_of(node.args[0])
    is_row_major = nodes.order_of(example) == tuple(range(example.ndim))
    # An input may begin at any offset in a later call.
    is_input = nodes.base_of(node.args[0]).op != "call_function"
    return is_row_major and nodes.is_whole(example) and not is_input


def _makers_of_memory(node: fx.Node) -> list[fx.Node]:
    """`node`, and the ops before it whose results keep memory that their elements do not show."""
    makers = [node]
    while (base := nodes.base_of(makers[-1].args[0])).op == "call_function":
        if nodes.is_whole(example_of(base)) or not isinstance(base.args[0], fx.Node):
            break
        makers.append(base)
    return makers


def _obstacle(node: fx.Node) -> str | None:
    """Why `node` cannot be compiled, found by tracing it alone. Empty if zyxc lacks the op."""
    if lowering_of(node.target) is None:
        return ""
    subgraphs = list(filter(nodes.is_subgraph, node.all_input_nodes))
    if subgraphs and (reason := _obstacle_within(node, subgraphs)):
        return reason
    examples = tree_leaves([example_of(each) for each in (*node.all_input_nodes, node)])
    for example in examples:
        if isinstance(example, torch.Tensor):
            if reason := gpus.device_obstacle(example):
                return reason
            if example.dtype not in DTYPES or example.layout is not torch.strided:
                return f"for {example.layout if example.dtype in DTYPES else example.dtype}"
    try:
        with Tape():
            result = lowered(node, _stand_ins)
    except Exception as error:  # Whatever the cause, PyTorch can still run it.
        return str(error).partition(";")[0] or type(error).__name__
    pairs = zip(_as_list(result), _as_list(example_of(node)), strict=True)
    for found, example in pairs:
        if found is not None and found.shape != shape_of(example):
            return f"it would give the shape {found.shape} instead of {shape_of(example)}"
    return None


def _obstacle_within(node: fx.Node, subgraphs: list[fx.Node]) -> str | None:
    """A loop or a branch is compiled whole or not at all."""
    for graph in (nodes.attribute_of(each).graph for each in subgraphs):
        rewriting.drop_static_assertions(graph)
        mark_planned_nodes(graph)
        for inner in graph.nodes:
            is_compiled = nodes.is_planned(inner) or nodes.is_number(inner)
            if inner.op == "call_function" and not is_compiled:
                return f"it holds {_name(inner.target)}"
    given = free_unbacked_symbols(_symbolic(node.all_input_nodes))
    if not free_unbacked_symbols(_symbolic([node])) <= given:
        return "a size or a number that it returns depends on data"
    return None


def _symbolic(values: list[fx.Node]) -> list[Any]:
    examples = tree_leaves(list(map(example_of, values)))
    return [each for each in examples if isinstance(each, (torch.Tensor, *nodes.SYMBOLIC))]


def _stand_ins(node: fx.Node) -> Any:
    if nodes.is_subgraph(node):
        return lowered(node, _stand_ins)
    return tree_map(_stand_in, example_of(node))


def _stand_in(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return placeholder(shape_of(example), example.dtype)
    return hinted(example)


def _as_list(result: Any) -> list[Any]:
    return [result] if isinstance(result, (Tensor, torch.Tensor)) else list(result)
