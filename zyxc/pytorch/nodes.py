"""What AOTAutograd recorded about a node of its graph, and what zyxc notes there."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from zyxc.pytorch.strides import memory_order, span_of

# Keys of `node.meta`, which the forward and the backward graph inherit from the joint one.
PLANNED = "zyxc_planned"  # present if zyxc compiles the node; PyTorch runs the others
ORDER = "zyxc_order"  # how a result's axes lie in memory, if not as traced; None for any way
FROZEN = "zyxc_frozen"  # present for an input that seldom changes

_ABOUT_PARTITION = "partitioner_tag", "recompute", "ac_graph_id"

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def example_of(node: fx.Node) -> Any:
    """A tensor without data, a number, or a sequence of those. Sizes may be symbols."""
    return node.meta.get("val")


def hinted(number: Any) -> Any:
    """The value that a symbol had while PyTorch traced, or a guess if it depends on data."""
    if isinstance(number, torch.SymInt):
        return optimization_hint(number, fallback=2)
    if isinstance(number, SYMBOLIC):
        hint = number.node.hint
        return number.node.pytype(1) if hint is None else hint
    return number


def shape_of(example: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(hinted, example.shape))


def order_of(example: torch.Tensor) -> tuple[int, ...]:
    return memory_order(shape_of(example), list(map(hinted, example.stride())))


def is_whole(example: torch.Tensor) -> bool:
    """Whether the elements fill their memory, each once, in some order of the axes."""
    shape, strides = shape_of(example), list(map(hinted, example.stride()))
    stored = hinted(example.untyped_storage().size()) // example.element_size()
    return bool(stored == span_of(shape, strides) == hinted(example.numel()))


def is_planned(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_planned(node.args[0])
    return node.op == "call_function" and PLANNED in node.meta


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns the memory of `node`."""
    while is_view(node):
        node = node.args[0]
    return node


def calls(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in targets]


def insert(before: fx.Node, example: Any, target: Any, *arguments: Any, **options: Any) -> fx.Node:
    """A new node, on the same side of the partition as the one that it comes `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments, options)
    node.meta = {key: before.meta[key] for key in _ABOUT_PARTITION if key in before.meta}
    node.meta["val"] = example
    return node


def insert_planned(before: fx.Node, example: Any, target: Any, *arguments: Any) -> fx.Node:
    node = insert(before, example, target, *arguments)
    node.meta[PLANNED] = True
    return node


def results_of(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])
